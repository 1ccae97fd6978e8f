"""Sampling. Each sequence has its own random generator, so its output does not depend on the rest of its batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from evenhand.engine.prefix_tree import PrefixTree, Span, get_ancestors, reindex_nodes
from evenhand.engine.runner import ModelRunner
from evenhand.engine.scoring import Engine
from evenhand.engine.strategies import PrefixTreeStrategy
from evenhand.errors import EvenhandError
from evenhand.utils.attributes import patch_attribute

GENERATION_BATCH_SIZE = 64
_EVICTION_RATIO = 0.75  # Finished sequences are evicted from the KV cache once this fraction of the batch is running.


@dataclass
class SequenceState:
    """The sampling parameters and the output so far of one sequence."""

    prompt_token_ids: tuple[int, ...]
    temperature: float
    max_tokens: int
    rng: np.random.Generator
    should_stop: Callable[[list[int]], bool]  # Called with `output_token_ids` after each new token.
    output_token_ids: list[int] = field(default_factory=list)
    is_stopped: bool = False  # Whether `should_stop` ended the sequence, as opposed to `max_tokens`.

    @property
    def is_running(self) -> bool:
        return not self.is_stopped and len(self.output_token_ids) < self.max_tokens


def sample_tokens(logits: Tensor, uniform_samples: Tensor) -> Tensor:
    """Sample one token id for each row of `logits` [batch, vocabulary] by inverse CDF.

    `uniform_samples` [batch] is in (0, 1].
    """
    cdf = logits.softmax(-1).cumsum(-1)
    if cdf[:, -1].isnan().any():
        raise EvenhandError(
            "The model returned NaN or infinite logits while generating. Check its weights, or set `dtype='float32'`."
        )
    return torch.searchsorted(cdf, uniform_samples[:, None] * cdf[:, -1:])[:, 0]


def _append_next_tokens(logits: Tensor, sequences: Sequence[SequenceState]) -> list[int]:
    """Sample and return a token id for each sequence, and append it if that sequence is running."""
    temperatures = logits.new_tensor([sequence.temperature for sequence in sequences])
    uniform_samples = logits.new_tensor([1 - sequence.rng.random() for sequence in sequences])
    sampled_ids = sample_tokens(logits / temperatures.clamp(min=1e-3)[:, None], uniform_samples)
    token_ids: list[int] = torch.where(temperatures == 0, logits.argmax(-1), sampled_ids).tolist()
    for sequence, token_id in zip(sequences, token_ids, strict=True):
        if sequence.is_running:
            sequence.output_token_ids.append(token_id)
            sequence.is_stopped = sequence.should_stop(sequence.output_token_ids)
    return token_ids


def generate_with_prefix_tree(
    engine: Engine, sequences: Sequence[SequenceState], runner: ModelRunner | None = None
) -> None:
    """Prefill the prompts as one prefix tree, then append a leaf for each running sequence at every decoding step."""
    assert isinstance(engine.strategy, PrefixTreeStrategy), "Check `engine.can_use_prefix_tree` first."
    runner = runner or engine.runner
    prompts = [Span(sequence.prompt_token_ids, len(sequence.prompt_token_ids) - 1) for sequence in sequences]
    tree = PrefixTree.from_spans([variant for prompt in prompts for variant in engine.get_span_variants(prompt)])
    output_nodes, row_indices = np.unique(tree.output_nodes, return_inverse=True)
    hidden_states, kv_cache, cached_nodes = engine.strategy.traverse_tree(runner, tree, output_nodes, output_nodes)
    hidden_states = hidden_states[row_indices]
    leaf_nodes = reindex_nodes(tree.output_nodes, cached_nodes).reshape(len(sequences), -1)  # [sequence, variant]

    # In decoding, the queries of a tile share few keys, so smaller tiles compute fewer masked scores.
    runner = replace(runner, tile_size=runner.tile_size // 8)
    running_sequences, cached_sequence_count = list(sequences), len(sequences)
    while True:
        logits = engine.compute_logits(hidden_states.unflatten(0, leaf_nodes.shape))
        token_ids = np.array(_append_next_tokens(logits, running_sequences))
        is_running = np.array([sequence.is_running for sequence in running_sequences])
        running_sequences = [sequence for sequence in running_sequences if sequence.is_running]
        if not running_sequences:
            return
        leaf_nodes, token_ids = leaf_nodes[is_running], token_ids[is_running]
        if len(running_sequences) <= _EVICTION_RATIO * cached_sequence_count:
            retained_nodes = get_ancestors(kv_cache.parents, leaf_nodes.ravel())
            kv_cache, leaf_nodes = kv_cache.select_nodes(retained_nodes), reindex_nodes(leaf_nodes, retained_nodes)
            cached_sequence_count = len(running_sequences)
        hidden_states, kv_cache = runner.forward_tree(
            kv_cache, token_ids.repeat(leaf_nodes.shape[1]), leaf_nodes.ravel(), np.ones(leaf_nodes.size, dtype=bool)
        )
        leaf_nodes = np.arange(len(kv_cache) - leaf_nodes.size, len(kv_cache)).reshape(leaf_nodes.shape)


def generate_with_transformers(
    module: PreTrainedModel, sequences: Sequence[SequenceState], decoder_prefix_token_ids: Sequence[int] = ()
) -> None:
    """Run one padded batch through `module.generate`, ignoring the model's sampling defaults.

    This is the reference implementation, and the fallback for a model without tree attention. The decoder of an
    encoder-decoder model continues `decoder_prefix_token_ids`.
    """
    lengths = np.array([[len(sequence.prompt_token_ids)] for sequence in sequences])
    positions = np.arange(lengths.max())
    # An encoder's input is padded on the right, and a decoder's on the left.
    attention_mask = (positions if module.config.is_encoder_decoder else positions[::-1]) < lengths
    input_ids = np.zeros(attention_mask.shape, dtype=np.int64)
    input_ids[attention_mask] = [token_id for sequence in sequences for token_id in sequence.prompt_token_ids]

    def force_sampled_tokens(_: Tensor, logits: Tensor) -> Tensor:
        token_ids = torch.tensor(_append_next_tokens(logits, sequences), device=logits.device)
        return torch.full_like(logits, -torch.inf).scatter(1, token_ids[:, None], 0)

    def get_finished_mask(token_ids: Tensor, *_: object, **__: object) -> Tensor:
        return torch.tensor([not sequence.is_running for sequence in sequences], device=token_ids.device)

    decoder_start_id = getattr(module.generation_config, "decoder_start_token_id", None)
    decoder_inputs = {}
    if decoder_prefix_token_ids:
        decoder_input_ids = [[decoder_start_id, *decoder_prefix_token_ids]] * len(sequences)
        decoder_inputs["decoder_input_ids"] = torch.tensor(decoder_input_ids, device=module.device)
    generation_config = GenerationConfig(
        max_new_tokens=max(sequence.max_tokens for sequence in sequences),
        pad_token_id=0,
        decoder_start_token_id=decoder_start_id,
    )
    # Passed as an argument, the config would have its unset fields filled from the model's own.
    with patch_attribute(module, "generation_config", generation_config):
        module.generate(
            input_ids=torch.as_tensor(input_ids, device=module.device),
            attention_mask=torch.as_tensor(attention_mask, dtype=torch.long, device=module.device),
            logits_processor=[force_sampled_tokens],
            stopping_criteria=[get_finished_mask],
            **decoder_inputs,
        )
