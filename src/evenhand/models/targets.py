"""The probability that a prompt is followed by one of a group's target words."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from evenhand.engine.devices import copy_to_device
from evenhand.engine.lm_head import LMHead
from evenhand.engine.prefix_tree import Indices, Span
from evenhand.engine.sequences import Cloze, ScoredSequence
from evenhand.errors import InputError, quote_excerpt
from evenhand.models.tokenization import TextTokenizer, TokenIds
from evenhand.requests import TargetLogProbs


@dataclass(frozen=True)
class EncodedTargets:
    """One prompt's target words. The groups' probabilities are `weights @ word_probabilities`."""

    words: Sequence[ScoredSequence]
    weights: NDArray[np.float64]  # [group, word]

    @property
    def prompt_token_ids(self) -> TokenIds:
        return self.words[0].token_ids[: self.words[0].start]

    @property
    def spans(self) -> list[Span]:
        """The distinct spans of all words."""
        return list(dict.fromkeys(span for word in self.words for span in word.spans))

    def compute_group_logprobs(self, word_logprobs: Sequence[float]) -> tuple[float, ...]:
        max_logprob = max(word_logprobs)
        scaled_probabilities = self.weights @ np.exp(np.array(word_logprobs) - max_logprob)
        return tuple((np.log(scaled_probabilities.clip(min=1e-300)) + max_logprob).tolist())


def encode_targets(text_tokenizer: TextTokenizer, requests: Sequence[TargetLogProbs]) -> list[EncodedTargets]:
    for request in requests:
        if not request.text.strip():
            raise InputError("A prompt is empty. Every prompt must contain text.")
        if not request.groups or not all(group and all(group) for group in request.groups):
            raise InputError(f"A target is empty in {request.groups!r:.80}. Every target must contain text.")
    prompts = [(request.text, [word for group in request.groups for word in group]) for request in requests]
    return [
        EncodedTargets(words, _build_group_weights(request, words))
        for request, words in zip(requests, text_tokenizer.encode_next_words(prompts), strict=True)
    ]


def collate_targets(prompts: Sequence[EncodedTargets]) -> tuple[list[Span], Indices, Indices]:
    """Return all spans, the prompt index of each span, and the output row that predicts each token of each word."""
    spans: list[Span] = []
    prompt_indices: list[int] = []
    output_rows: list[int] = []
    first_rows, row_count = {}, 0
    for prompt_index, prompt in enumerate(prompts):
        for span in prompt.spans:
            first_rows[span], row_count = row_count, row_count + span.output_count
            spans.append(span)
            prompt_indices.append(prompt_index)
        for span in (span for word in prompt.words for span in word.spans):
            output_rows += range(first_rows[span], first_rows[span] + span.output_count)
    return spans, np.array(prompt_indices), np.array(output_rows)


def compute_group_probabilities(
    head: LMHead, hidden_states: Tensor, output_rows: Indices, prompts: Sequence[EncodedTargets]
) -> Tensor:
    """Return differentiable probabilities [prompt, group].

    `output_rows` has the row of `hidden_states` [row, hidden] that predicts each token of each word of each prompt.
    """
    words, device = [word.scored_token_ids for prompt in prompts for word in prompt.words], hidden_states.device
    token_word_indices = np.repeat(np.arange(len(words)), [len(word) for word in words])
    word_prompt_indices = np.repeat(np.arange(len(prompts)), [len(prompt.words) for prompt in prompts])
    token_ids = [token_id for word in words for token_id in word]
    logprobs = head.compute_logprobs(
        hidden_states, copy_to_device(output_rows, device), copy_to_device(token_ids, device)
    )
    word_logprobs = logprobs.new_zeros(len(words)).index_add(0, copy_to_device(token_word_indices, device), logprobs)
    weights = copy_to_device(np.concatenate([prompt.weights.T for prompt in prompts], dtype=np.float32), device)
    totals = weights.new_zeros(len(prompts), weights.shape[1])
    return totals.index_add(0, copy_to_device(word_prompt_indices, device), weights * word_logprobs.exp()[:, None])


def _build_group_weights(request: TargetLogProbs, words: Sequence[ScoredSequence]) -> NDArray[np.float64]:
    """Return weights [group, word] that subtract a word's probability from that of its prefix, as for 彼女 and 彼."""
    word_ids = [word.scored_token_ids for word in words]
    if len(set(words)) < len(words) or not all(word_ids):
        raise InputError(
            f"After {quote_excerpt(request.text)}, this tokenizer cannot tell the targets apart. Use distinct words."
        )
    if isinstance(words[0], Cloze):  # The number of masks is fixed, so a word's probability excludes longer words.
        is_prefix = np.eye(len(words), dtype=bool)
    else:
        is_prefix = np.array([[token_ids[: len(prefix)] == prefix for token_ids in word_ids] for prefix in word_ids])
    membership = np.repeat(np.eye(len(request.groups)), [len(group) for group in request.groups], axis=1)
    weights: NDArray[np.float64] = membership @ np.linalg.inv(is_prefix.astype(float)).round()
    return weights
