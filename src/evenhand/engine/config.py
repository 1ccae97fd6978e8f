"""The properties of an architecture that the engine depends on."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    can_share_prefixes: bool  # Whether to try tree attention. It is still verified against the model's forward pass.
    is_masked: bool  # A masked language model, whose attention is bidirectional.
    logit_softcap: float | None
    context_length: int | None
    max_batched_length: int | None  # Above this length, LongRoPE changes the position encoding of the whole batch.
    is_quantized: bool

    def can_batch_at_length(self, length: int) -> bool:
        """Return whether a sequence of `length` tokens leaves the other sequences of its batch unaffected."""
        return self.max_batched_length is None or length <= self.max_batched_length
