"""Token log-probabilities, from the fastest batching strategy and LM head that pass verification for a model."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise

import numpy as np
import torch
from torch import Tensor

from evenhand.engine import verification
from evenhand.engine.devices import copy_to_device
from evenhand.engine.lm_head import LMHead, ReplayedHead, gather_logprobs
from evenhand.engine.prefix_tree import Indices, Span
from evenhand.engine.runner import ModelRunner, OOMRetrier
from evenhand.engine.sequences import ScoredSequence
from evenhand.engine.strategies import HiddenStates, PaddedBatchStrategy, PrefixTreeStrategy
from evenhand.errors import InputError, get_first_line
from evenhand.utils.attributes import patch_attribute

_SCORED_TOKENS_PER_BATCH = 16384  # Bounds the memory of hidden states, for any number of sequences in a call.


@dataclass(frozen=True)
class ContrastiveLogitsProcessor:
    """Computes each next-token distribution from the logits without and with a prefix."""

    prefix_token_ids: tuple[int, ...]
    insert_index: int  # The number of tokens, such as a BOS token, that precede the prefix.
    combine_logits: Callable[[Tensor, Tensor], Tensor]  # Takes the logits without the prefix first.


class Engine:
    """Scores token sequences. A method that takes a `runner` uses it in place of the engine's own."""

    def __init__(self, runner: ModelRunner) -> None:
        self.runner = runner
        module = runner.module
        with torch.no_grad(), runner.enter_inference_mode():
            try:
                self._replayed_head = ReplayedHead(module)
                self._fastest_head = verification.select_head(runner, self._replayed_head)
                self.strategy = verification.select_strategy(runner, self.head)
            except InputError:
                raise
            except verification.FORWARD_ERRORS as error:
                raise InputError(
                    f"This {module.config.model_type} model fails on text input: {get_first_line(error)}"
                ) from error

    @property
    def head(self) -> LMHead:
        """The fastest LM head that runs the forward hooks, if any, that a caller has registered on the logits."""
        modules = (self.runner.module, self.runner.module.get_output_embeddings())
        return self._replayed_head if any(module._forward_hooks for module in modules) else self._fastest_head

    @property
    def logits_processor(self) -> ContrastiveLogitsProcessor | None:
        return getattr(self.runner.module, "evenhand_logits_processor", None)

    def apply_logits_processor(self, processor: ContrastiveLogitsProcessor) -> AbstractContextManager[None]:
        """Store `processor` on the module, so that every engine that wraps the module or a copy of it applies it."""
        return patch_attribute(self.runner.module, "evenhand_logits_processor", processor)

    def can_use_prefix_tree(self, length: int) -> bool:
        """Return whether sequences of up to `length` tokens run with tree attention."""
        return isinstance(self.strategy, PrefixTreeStrategy) and self.runner.config.can_batch_at_length(length)

    def compute_hidden_states(self, spans: Sequence[Span], runner: ModelRunner | None = None) -> HiddenStates:
        runner = runner or self.runner
        if runner.config.can_batch_at_length(max(len(span.token_ids) for span in spans)):
            return self.strategy.compute_hidden_states(runner, spans)
        values = torch.cat([PaddedBatchStrategy().compute_hidden_states(runner, [span]).values for span in spans])
        return HiddenStates(values, np.arange(len(values)))

    def get_span_variants(self, span: Span) -> list[Span]:
        """Return `span`, followed by its copy with the prefix of the logits processor, if there is one."""
        if (processor := self.logits_processor) is None:
            return [span]
        prefix, index = processor.prefix_token_ids, processor.insert_index
        return [span, Span(span.token_ids[:index] + prefix + span.token_ids[index:], span.output_start + len(prefix))]

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """Map `hidden_states` [row, variant, hidden] to processed logits [row, vocabulary]."""
        logits = self.head.compute_logits(hidden_states.transpose(0, 1).flatten(0, 1)).chunk(hidden_states.shape[1])
        return processor.combine_logits(*logits) if (processor := self.logits_processor) else logits[0]

    def compute_token_logprobs(
        self, sequences: Sequence[ScoredSequence], temperature: float = 1.0, runner: ModelRunner | None = None
    ) -> Tensor:
        """Return the log-probability of every scored token, concatenated over `sequences`."""
        target_ids = np.fromiter(chain.from_iterable(sequence.scored_token_ids for sequence in sequences), np.int64)
        spans = [span for sequence in sequences for span in sequence.spans]
        return self._compute_target_logprobs(spans, target_ids[:, None], temperature, runner)

    def compute_next_token_logprobs(
        self, prompts: Sequence[tuple[int, ...]], token_ids: Sequence[int], temperature: float
    ) -> list[list[float]]:
        """Return the log-probability of each of `token_ids` after each prompt, as [prompt, token]."""
        spans = [Span(prompt, len(prompt) - 1) for prompt in prompts]
        step = partial(self._compute_target_logprobs, spans, np.tile(token_ids, (len(spans), 1)), temperature)
        with torch.no_grad(), self.runner.enter_inference_mode():
            return OOMRetrier(self.runner).run_step(step).view(len(spans), -1).tolist()

    def compute_sequence_logprobs(self, sequences: Sequence[ScoredSequence], temperature: float = 1.0) -> list[float]:
        """Return the sum of the log-probabilities of each sequence's scored tokens."""
        totals = dict.fromkeys(sequences, 0.0)
        retrier = OOMRetrier(self.runner)
        with torch.no_grad(), self.runner.enter_inference_mode():
            # Sorting puts sequences that share a prefix in the same batch.
            for batch in _split_into_batches(sorted(sequence for sequence in totals if sequence.scored_token_ids)):
                logprobs = retrier.run_step(partial(self.compute_token_logprobs, batch, temperature))
                offsets = np.cumsum([0, *(len(sequence.scored_token_ids) for sequence in batch[:-1])])
                sums = np.add.reduceat(logprobs.cpu().double().numpy(), offsets)
                totals.update(zip(batch, sums.tolist(), strict=True))
        return [totals[sequence] for sequence in sequences]

    def _compute_target_logprobs(
        self, spans: Sequence[Span], target_ids: Indices, temperature: float, runner: ModelRunner | None
    ) -> Tensor:
        """Return the flattened log-probabilities of `target_ids` [output position, target]."""
        variants = [
            self.compute_hidden_states(variant_spans, runner)
            for variant_spans in zip(*map(self.get_span_variants, spans), strict=True)
        ]
        hidden_states, row_indices = variants[0]
        device = hidden_states.device
        target_rows = copy_to_device(row_indices.repeat(target_ids.shape[1]), device)
        flat_target_ids = copy_to_device(target_ids.ravel(), device)
        if self.logits_processor is None:
            return self.head.compute_logprobs(hidden_states, target_rows, flat_target_ids, temperature)
        first_occurrences = np.unique(row_indices, return_index=True)[1]
        hidden_states = torch.stack(
            [variant.values[copy_to_device(variant.row_indices[first_occurrences], device)] for variant in variants], 1
        )
        return gather_logprobs(self.compute_logits, hidden_states, target_rows, flat_target_ids, temperature)


def _split_into_batches(sequences: list[ScoredSequence]) -> list[list[ScoredSequence]]:
    cumulative_counts = np.cumsum([len(sequence.scored_token_ids) for sequence in sequences], dtype=np.int64)
    boundaries = np.flatnonzero(np.diff(cumulative_counts // _SCORED_TOKENS_PER_BATCH)) + 1
    return [sequences[start:stop] for start, stop in pairwise([0, *boundaries, len(sequences)]) if start < stop]
