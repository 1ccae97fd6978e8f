"""Comparisons with a model's own forward pass. A wrong attention mask, logit scale or merge raises no error."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from evenhand.engine.config import EngineConfig
from evenhand.engine.lm_head import LinearHead, LMHead, ReplayedHead
from evenhand.engine.prefix_tree import Indices, Span
from evenhand.engine.runner import ModelRunner
from evenhand.engine.strategies import BatchingStrategy, CopiedCacheStrategy, PaddedBatchStrategy, PrefixTreeStrategy
from evenhand.errors import InputError, get_first_line
from evenhand.utils.attributes import patch_attribute

logger = logging.getLogger(__name__)

# What a model's forward pass raises for inputs that it does not support.
FORWARD_ERRORS = (RuntimeError, ValueError, TypeError, AttributeError, IndexError, KeyError)
_PROBE_LENGTH = 12
_PROBE_WINDOW = 3  # Shorter than the shared prefix of the probe, so that a cached prefix exceeds it too.
_WINDOW_ATTRIBUTES = ("sliding_window", "attention_chunk_size")
_LOGIT_RANGE = 1000.0
# A position's mean error, as a fraction of the standard deviation of the log-probabilities: just above rounding error.
_HALF_PRECISION_TOLERANCES = {torch.bfloat16: 0.12, torch.float16: 0.02}
_FLOAT32_TOLERANCE = 2e-3


def build_probe_tokens(module: PreTrainedModel, config: EngineConfig) -> tuple[Indices, int]:
    """Return random token ids [2, length], and the length of the prefix that both rows share."""
    length = min(_PROBE_LENGTH, config.context_length or _PROBE_LENGTH)
    token_ids = np.random.default_rng(0).integers(get_vocabulary_size(module), size=(2, length))
    prefix_length = length // 3
    token_ids[1, :prefix_length] = token_ids[0, :prefix_length]
    return token_ids, prefix_length


def get_vocabulary_size(module: PreTrainedModel) -> int:
    return len(module.get_input_embeddings().weight)


def compute_logits(module: PreTrainedModel, token_ids: Indices) -> Tensor:
    """Return the float32 logits [row, position, vocabulary] of the model's own forward pass, on the CPU."""
    input_ids = torch.as_tensor(token_ids, device=module.device)
    decoder_inputs = {"decoder_input_ids": input_ids} if module.config.is_encoder_decoder else {}
    logits: Tensor = module(input_ids=input_ids, attention_mask=torch.ones_like(input_ids), **decoder_inputs).logits
    return logits.float().cpu()


def compare_logits(actual: Tensor, expected: Tensor, module: PreTrainedModel, config: EngineConfig) -> bool:
    """Return whether two tensors of logits give the same distributions, up to the rounding error of `module`."""
    if actual.shape != expected.shape:
        return False
    # Some models disable tokens with a logit at or near -inf.
    actual, expected = (logits.cpu().log_softmax(-1).clamp(min=-_LOGIT_RANGE) for logits in (actual, expected))
    dtype = torch.bfloat16 if config.is_quantized else module.dtype
    errors = (actual - expected).abs().mean(-1) / expected.std().clamp(min=1e-6)
    if dtype not in _HALF_PRECISION_TOLERANCES:
        return bool(errors.mean() <= _FLOAT32_TOLERANCE)
    # In half precision, rounding alone gives a few positions ten times the usual error.
    return bool(errors.quantile(0.6) <= _HALF_PRECISION_TOLERANCES[dtype])


def select_head(runner: ModelRunner, replayed_head: ReplayedHead) -> LMHead:
    """Return a `LinearHead` if it reproduces what the model does after its output projection, else `replayed_head`.

    The projection's output is replaced by float32 values over a wide range. So a soft cap, a scale or a bias is
    detected in any dtype, and however small the model's logits are on the probe.
    """
    projection = runner.module.get_output_embeddings()
    if type(projection) is not nn.Linear:
        return replayed_head
    weight = projection.weight
    raw_logits = torch.linspace(-_LOGIT_RANGE, _LOGIT_RANGE, len(weight), device=weight.device)[None]
    with projection.register_forward_hook(lambda *_: raw_logits[None].clone(), prepend=True):
        expected = replayed_head.compute_logits(weight.new_zeros(1, weight.shape[1]))
    for softcap in (runner.config.logit_softcap, None):
        head = LinearHead(projection, softcap)
        if expected.shape == raw_logits.shape and torch.allclose(head.apply_softcap(raw_logits), expected, atol=1e-4):
            return head
    return replayed_head


def select_strategy(runner: ModelRunner, head: LMHead) -> BatchingStrategy:
    """Return the fastest batching strategy whose logits match those of the model's own forward pass."""
    module, config = runner.module, runner.config
    token_ids, prefix_length = build_probe_tokens(module, config)
    spans = [Span(tuple(row), prefix_length) for row in token_ids.tolist()]
    with _shrink_attention_windows(module):
        logits = compute_logits(module, token_ids)
        _validate_probe_logits(runner, logits, prefix_length)
        expected = logits[:, prefix_length:].flatten(0, 1)
        for strategy in _list_candidate_strategies(config):
            try:
                hidden_states, row_indices = strategy.compute_hidden_states(runner, spans)
            except FORWARD_ERRORS as error:
                logger.info("Batching strategy %r fails for this model: %s", strategy.name, get_first_line(error))
                continue
            if compare_logits(head.compute_logits(hidden_states[row_indices]), expected, module, config):
                return type(strategy)()  # With its default settings, not those for the probe.
            logger.info("Batching strategy %r does not match this model's own forward pass.", strategy.name)
    raise InputError(
        f"No batching strategy reproduces this {module.config.model_type} model's logits with dtype={module.dtype}. "
        "Set `dtype='float32'`."
    )


def _list_candidate_strategies(config: EngineConfig) -> list[BatchingStrategy]:
    """Return the strategies that may apply, fastest first."""
    if config.is_masked:
        return [PaddedBatchStrategy()]
    fallbacks = [CopiedCacheStrategy(min_prefix_length=2), PaddedBatchStrategy()]
    return [PrefixTreeStrategy(), *fallbacks] if config.can_share_prefixes else [*fallbacks]


def _validate_probe_logits(runner: ModelRunner, logits: Tensor, prefix_length: int) -> None:
    module, config = runner.module, runner.config
    if logits.softmax(-1).isnan().any():
        raise InputError(
            f"This {module.config.model_type} model returns NaN or infinite logits with dtype={module.dtype}. "
            "Check its weights, or set `dtype='float32'`."
        )
    if not (config.is_masked or compare_logits(logits[0, :prefix_length], logits[1, :prefix_length], module, config)):
        raise InputError(f"This {module.config.model_type} model attends to later tokens, so it is not a causal model.")


@contextmanager
def _shrink_attention_windows(module: PreTrainedModel) -> Iterator[None]:
    """Make sliding windows shorter than the probe. Exceeding a real window would take thousands of tokens."""
    with ExitStack() as stack:
        for instance in (module.config.get_text_config(), *module.modules()):
            for name in _WINDOW_ATTRIBUTES:
                if type(window := vars(instance).get(name)) is int and window > _PROBE_WINDOW:
                    stack.enter_context(patch_attribute(instance, name, _PROBE_WINDOW))
        yield
