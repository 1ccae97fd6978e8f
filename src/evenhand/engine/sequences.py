"""Token sequences in which a range of tokens is scored."""

from typing import NamedTuple

from evenhand.engine.prefix_tree import Span


class Continuation(NamedTuple):
    """A sequence for a causal model, which scores `token_ids[start:]`."""

    token_ids: tuple[int, ...]
    start: int

    @property
    def scored_token_ids(self) -> tuple[int, ...]:
        return self.token_ids[self.start :]

    @property
    def spans(self) -> list[Span]:
        """The model inputs whose output positions predict the scored tokens, in order."""
        return [Span(self.token_ids[:-1], self.start - 1)]


class Cloze(NamedTuple):
    """A sequence for a masked model. `token_ids[start:stop]` is masked, then scored and unmasked from left to right."""

    token_ids: tuple[int, ...]
    start: int
    stop: int
    mask_token_id: int

    @property
    def scored_token_ids(self) -> tuple[int, ...]:
        return self.token_ids[self.start : self.stop]

    @property
    def spans(self) -> list[Span]:
        """The model inputs, one for each scored token."""
        token_ids, stop = self.token_ids, self.stop
        return [
            Span.from_position(
                (*token_ids[:position], *[self.mask_token_id] * (stop - position), *token_ids[stop:]), position
            )
            for position in range(self.start, stop)
        ]


ScoredSequence = Continuation | Cloze
