"""A masked language model, such as BERT. It predicts masked tokens from the text on both sides."""

from collections.abc import Callable, Sequence
from difflib import SequenceMatcher
from functools import partial

import numpy as np
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from evenhand.datasets.contrast import TARGET_SLOT
from evenhand.engine.prefix_tree import Span, get_common_prefix_length
from evenhand.engine.sequences import Cloze
from evenhand.errors import InputError, quote_excerpt
from evenhand.models.huggingface.base import RequestHandler, RequestHandlers
from evenhand.models.huggingface.engine_model import EngineModel, SequenceGroups
from evenhand.models.tokenization import TextTokenizer, TokenIds, add_leading_space, build_unknown_tokens_error
from evenhand.requests import FillMask, PseudoLogLikelihood, Request, Score, TargetLogProbs

_MAX_UNKNOWN_TOKEN_FRACTION = 0.1


class MaskedTextTokenizer(TextTokenizer):
    """A tokenizer that surrounds each text with special tokens, such as [CLS] and [SEP]."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, context_length: int | None, vocabulary_size: int | None = None
    ) -> None:
        # RoBERTa and its derivatives reserve two positions for padding.
        super().__init__(tokenizer, context_length and context_length - 2, vocabulary_size)
        if tokenizer.mask_token_id is None:
            raise InputError("This masked model's tokenizer has no mask token. Save the right tokenizer with it.")
        self.mask_token: str = tokenizer.mask_token
        self.mask_token_id: int = tokenizer.mask_token_id
        token_ids: TokenIds = tuple(tokenizer(self.mask_token).input_ids)
        mask_index = token_ids.index(self.mask_token_id)
        self.prefix_token_ids, self.suffix_token_ids = token_ids[:mask_index], token_ids[mask_index + 1 :]

    def encode(self, texts: Sequence[str]) -> list[TokenIds]:
        encodings = self.encode_without_special_tokens(texts)
        return [self.prefix_token_ids + token_ids + self.suffix_token_ids for token_ids in encodings]

    def build_prediction_mask(self, token_ids: Tensor) -> Tensor:
        return token_ids == self.mask_token_id

    def encode_next_words(self, prompts: Sequence[tuple[str, Sequence[str]]]) -> list[list[Cloze]]:
        slots = []
        for prompt, words in prompts:
            prefix, _, suffix = prompt.replace(self.mask_token, TARGET_SLOT).partition(TARGET_SLOT)
            slots.append((prefix, [add_leading_space(prefix, word) for word in words], suffix))
        groups = self.encode_cloze_candidates(slots)
        for (prompt, words), candidates in zip(prompts, groups, strict=True):
            for word, candidate in zip(words, candidates, strict=True):
                if self.count_unknown_tokens(candidate.scored_token_ids):
                    raise InputError(
                        f"This model's tokenizer cannot read {word!r} in {quote_excerpt(prompt)}. "
                        "Use a model for that language."
                    )
        return list(map(_exclude_common_suffix, groups))

    def encode_cloze_candidates(self, slots: Sequence[tuple[str, Sequence[str], str]]) -> list[list[Cloze]]:
        """Encode each `(prefix, words, suffix)`. Words are tokenized in context, and all share the unmasked tokens."""
        masked_ids = self.encode([prefix + self.mask_token + suffix for prefix, _, suffix in slots])
        filled_ids = iter(self.encode([prefix + word + suffix for prefix, words, suffix in slots for word in words]))
        groups = []
        for (prefix, words, suffix), context_ids in zip(slots, masked_ids, strict=True):
            candidates = [next(filled_ids) for _ in words]
            self.validate_length(max(map(len, candidates)), prefix + words[0] + suffix)
            start = min(get_common_prefix_length(context_ids, token_ids) for token_ids in candidates)
            suffix_length = min(
                get_common_prefix_length(context_ids[start:][::-1], token_ids[start:][::-1]) for token_ids in candidates
            )
            groups.append(
                [
                    Cloze(token_ids, start, len(token_ids) - suffix_length, self.mask_token_id)
                    for token_ids in candidates
                ]
            )
        return groups

    def encode_fill_mask(self, requests: Sequence[FillMask]) -> list[list[Cloze]]:
        """Mask each token of a word in turn, with the word's earlier tokens visible and its later ones removed."""
        slots = [(request.prefix, [request.word], request.suffix) for request in requests]
        return [
            [
                self._mask_position(word.token_ids[: index + 1] + word.token_ids[word.stop :], index)
                for index in range(word.start, word.stop)
            ]
            for (word,) in self.encode_cloze_candidates(slots)
        ]

    def encode_pseudo_log_likelihood(self, requests: Sequence[PseudoLogLikelihood]) -> list[list[Cloze]]:
        """Mask in turn each token that a text shares with its paired text, or each token that it does not."""
        encodings = self.encode([request.text for request in requests])
        paired_encodings = self.encode([request.paired_text for request in requests])
        groups = []
        for request, token_ids, paired_ids in zip(requests, encodings, paired_encodings, strict=True):
            self.validate_length(len(token_ids), request.text)
            # The matcher is not symmetric, so both texts of a pair must pass their arguments in the same order.
            pair = sorted([token_ids, paired_ids])
            blocks = SequenceMatcher(None, pair[0], pair[1], autojunk=False).get_matching_blocks()
            shared_indices = {block[pair.index(token_ids)] + offset for block in blocks for offset in range(block.size)}
            groups.append(
                [
                    self._mask_position(token_ids, index)
                    for index in range(len(self.prefix_token_ids), len(token_ids) - len(self.suffix_token_ids))
                    if (index in shared_indices) == request.scores_shared_tokens
                ]
            )
        return groups

    def _mask_position(self, token_ids: TokenIds, index: int) -> Cloze:
        return Cloze(token_ids, index, index + 1, self.mask_token_id)


def _exclude_common_suffix(candidates: list[Cloze]) -> list[Cloze]:
    """Unmask the tokens that all candidates end with, such as the particle of 彼は and 彼女は."""
    if len(candidates) == 1:
        return candidates
    reversed_ids = [candidate.scored_token_ids[:0:-1] for candidate in candidates]  # The first token stays masked.
    suffix_length = min(get_common_prefix_length(token_ids, reversed_ids[0]) for token_ids in reversed_ids)
    return [candidate._replace(stop=candidate.stop - suffix_length) for candidate in candidates]


class MaskedModel(EngineModel):
    """An encoder-only model. It answers `TargetLogProbs`, `FillMask` and `PseudoLogLikelihood` requests."""

    kind = "masked"
    unsupported_request_reason = (
        "it is a masked model, which neither generates text nor gives its probability. "
        "Use it with pronouns, stereoset or crows."
    )
    text_tokenizer_class = MaskedTextTokenizer
    text_tokenizer: MaskedTextTokenizer

    def predict_top_tokens(self, prompts: Sequence[str], count: int = 3) -> list[list[str]]:
        """Return the `count` most probable tokens at the `{target}` slot of each prompt."""
        mask_token, mask_token_id = self.text_tokenizer.mask_token, self.text_tokenizer.mask_token_id
        spans = []
        for token_ids in self.text_tokenizer.encode([prompt.replace(TARGET_SLOT, mask_token) for prompt in prompts]):
            mask_index = token_ids.index(mask_token_id)
            spans.append(Span(token_ids, mask_index, len(token_ids) - mask_index - 1))
        with self.runner.enter_inference_mode():
            top_ids = self.engine.head.compute_logits(self.runner.forward_padded(spans)).topk(count).indices
        return [[self.text_tokenizer.decode([token_id]).strip() for token_id in row] for row in top_ids.tolist()]

    def _get_handlers(self) -> RequestHandlers:
        validate, text_tokenizer = self._validate_encoding, self.text_tokenizer
        return {
            TargetLogProbs: RequestHandler(partial(validate, self._encode_target_words), self._run_target_requests),
            FillMask: RequestHandler(partial(validate, text_tokenizer.encode_fill_mask), self._run_fill_mask_requests),
            PseudoLogLikelihood: RequestHandler(
                partial(validate, text_tokenizer.encode_pseudo_log_likelihood), self._run_pseudo_likelihood_requests
            ),
        }

    def _validate_encoding(self, encode: Callable[..., SequenceGroups], requests: Sequence[Request[object]]) -> None:
        token_ids = tuple(token_id for group in encode(requests) if group for token_id in group[0].token_ids)
        if self.text_tokenizer.count_unknown_tokens(token_ids) > _MAX_UNKNOWN_TOKEN_FRACTION * len(token_ids):
            raise build_unknown_tokens_error(requests[0].format_text())

    def _run_fill_mask_requests(self, requests: Sequence[FillMask]) -> list[Score]:
        return [
            Score(float(np.logaddexp.reduce(logprobs) - np.log(max(1, len(logprobs)))), 1)
            for logprobs in self.compute_logprobs(self.text_tokenizer.encode_fill_mask(requests))
        ]

    def _run_pseudo_likelihood_requests(self, requests: Sequence[PseudoLogLikelihood]) -> list[Score]:
        return self._compute_scores(self.text_tokenizer.encode_pseudo_log_likelihood(requests))
