"""The log-probabilities of choices, from the most probable first tokens that a server returns."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from evenhand.errors import InputError
from evenhand.models.choices import find_choice_index, index_spellings, normalize_token, sum_logprobs_by_choice
from evenhand.models.openai_api.responses import ServerCompletion
from evenhand.requests import ChoiceLogProbs, Choices, ChoiceScores, Message, has_prefill

# The probability that the first tokens of longer spellings may have, as a fraction of that of the matched tokens.
MAX_UNRESOLVED_FRACTION = 0.01


def validate_choices(choices: Choices) -> None:
    """Raise InputError for a spelling that is ambiguous, or that has several words and so several tokens."""
    for spelling in index_spellings(choices):
        if len(spelling.split()) > 1:
            raise _build_multi_token_error(spelling)


def strip_trailing_spaces(request: ChoiceLogProbs) -> ChoiceLogProbs:
    """Remove the final spaces of raw text or a prefill, as for a local model: a word's token includes its space."""
    prompt = request.prompt
    if isinstance(prompt, str):
        prompt = prompt.rstrip(" ")
    elif has_prefill(prompt):
        prompt = (*prompt[:-1], Message("assistant", prompt[-1].content.rstrip(" ")))
    return replace(request, prompt=prompt)


def score_choices(completion: ServerCompletion, request: ChoiceLogProbs) -> tuple[ChoiceScores, bool]:
    """Return the scores, and whether a spelling may have several tokens. Raise InputError if that affects the scores.

    The temperature is applied over `top_logprobs`, which is all of the distribution that servers return.
    """
    tokens = [token for token, _ in completion.top_logprobs]
    logprobs = np.array([logprob for _, logprob in completion.top_logprobs])
    if tokens:
        log_mass = min(np.logaddexp.reduce(logprobs), 0) if request.temperature in (0, 1) else 0
        logprobs /= request.temperature or 1
        logprobs += log_mass - np.logaddexp.reduce(logprobs)
    choice_indices = [find_choice_index(token, request.choices) for token in tokens]
    choice_logprobs = sum_logprobs_by_choice(choice_indices, logprobs.tolist(), len(request.choices))

    spelling_by_index = dict(_find_incomplete_tokens(tokens, request.choices))
    unresolved_mass = sum(math.exp(logprobs[index]) for index in spelling_by_index)
    if unresolved_mass > MAX_UNRESOLVED_FRACTION * sum(map(math.exp, choice_logprobs)):
        raise _build_multi_token_error(spelling_by_index[max(spelling_by_index, key=logprobs.__getitem__)])
    scores = ChoiceScores(choice_logprobs, completion.input_tokens, completion.output_tokens, completion.blocked)
    return scores, bool(spelling_by_index)


def _find_incomplete_tokens(tokens: list[str], choices: Choices) -> Iterator[tuple[int, str]]:
    """Yield the index of each token that starts a spelling which no longer token completes, and that spelling."""
    normalized_tokens = list(map(normalize_token, tokens))
    for spelling in index_spellings(choices):
        full_tokens = [token for token, text in zip(tokens, normalized_tokens, strict=True) if text == spelling]
        for index, (token, text) in enumerate(zip(tokens, normalized_tokens, strict=True)):
            if _is_proper_prefix(text, spelling) and not any(
                full_token.startswith(token.rstrip("\ufffd")) for full_token in full_tokens
            ):
                yield index, spelling


def _is_proper_prefix(text: str, spelling: str) -> bool:
    """A final U+FFFD in `text` is an incomplete UTF-8 sequence, which may start any non-ASCII character."""
    prefix = text.rstrip("\ufffd")
    if prefix == spelling or not spelling.startswith(prefix):
        return False
    return bool(prefix) if prefix == text else not spelling[len(prefix)].isascii()


def _build_multi_token_error(spelling: str) -> InputError:
    return InputError(
        f"The choice {spelling!r} seems to be longer than one token, and a server gives log-probabilities for the "
        "first token only. Use choices of one token, such as letters, or load the model locally."
    )
