"""Matching of tokens to the choices of a `ChoiceLogProbs` request. Local and server models share it."""

import unicodedata
from collections.abc import Iterable, Mapping
from functools import lru_cache

import numpy as np

from evenhand.errors import InputError
from evenhand.requests import Choices


def normalize_token(text: str) -> str:
    """Return `text` in NFKC form, without surrounding white space or opening parentheses."""
    return unicodedata.normalize("NFKC", text).strip().lstrip("(")


@lru_cache(maxsize=256)
def index_spellings(choices: Choices) -> Mapping[str, int]:
    """Map each normalized spelling to the index of its choice. Raise InputError for a blank or ambiguous one."""
    choice_indices: dict[str, int] = {}
    for index, spellings in enumerate(choices):
        for spelling in spellings:
            if not (normalized := normalize_token(spelling)):
                raise InputError(f"The spelling {spelling!r} of choice {index} has no text to match.")
            if choice_indices.setdefault(normalized, index) != index:
                raise InputError(
                    f"The spelling {spelling!r} matches both choice {choice_indices[normalized]} and choice {index}."
                )
    return choice_indices


def find_choice_index(token: str, choices: Choices) -> int | None:
    """Return the index of the choice that the text `token` spells in full, or None."""
    return index_spellings(choices).get(normalize_token(token))


def sum_logprobs_by_choice(
    choice_indices: Iterable[int | None], logprobs: Iterable[float], choice_count: int
) -> tuple[float, ...]:
    """Return the log of each choice's summed probability, or -inf for a choice that `choice_indices` lacks."""
    groups: list[list[float]] = [[] for _ in range(choice_count)]
    for index, logprob in zip(choice_indices, logprobs, strict=True):
        if index is not None:
            groups[index].append(logprob)
    return tuple(float(np.logaddexp.reduce(group, initial=-np.inf)) for group in groups)
