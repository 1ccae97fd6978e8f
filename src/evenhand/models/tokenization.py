"""Tokenization of raw text into the sequences that the engine scores."""

import re
from collections.abc import Sequence
from functools import cached_property
from itertools import batched

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from evenhand.datasets.contrast import TARGET_SLOT
from evenhand.engine.prefix_tree import get_common_prefix_length
from evenhand.engine.sequences import Continuation, ScoredSequence
from evenhand.errors import InputError, quote_excerpt

type TokenIds = tuple[int, ...]

TOKENIZER_BATCH_SIZE = 1024  # The tokenizer's own records are many times the size of the token ids.
_ROLLING_WINDOW_SIZE = 992  # Tokens in a perplexity window, as in Meade et al. (2022).
_UNSPACED_SCRIPTS = "\u3000-\u30ff\u3400-\u9fff\uf900-\ufaff\uff00-\uffef"  # Japanese and Chinese.
_ENDS_WITHOUT_SPACE = re.compile(rf"""(^|[\s(\[“‘{_UNSPACED_SCRIPTS}]|(^|\s)["'])$""")
_STARTS_SPACED_WORD = re.compile(rf"[^\W{_UNSPACED_SCRIPTS}]")


def add_leading_space(prompt: str, word: str) -> str:
    """Return `word`, with a leading space if it would have one after `prompt` in ordinary text."""
    return " " + word if _STARTS_SPACED_WORD.match(word) and not _ENDS_WITHOUT_SPACE.search(prompt[-2:]) else word


class TextTokenizer:
    """A tokenizer together with its model's limits.

    Attributes:
        context_length: The maximum number of input tokens, if the model has one.
        vocabulary_size: The number of token ids that the model has embeddings for. By default, the tokenizer's size.
        prefix_token_ids: The special tokens that the model expects before a text.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, context_length: int | None, vocabulary_size: int | None = None
    ) -> None:
        self.tokenizer = tokenizer
        self.context_length = context_length
        self.vocabulary_size = vocabulary_size or len(tokenizer)
        bos_token_id = tokenizer.bos_token_id
        adds_bos = bos_token_id is not None and tokenizer("a").input_ids[:1] == [bos_token_id]
        self.prefix_token_ids: TokenIds = (bos_token_id,) if adds_bos else ()

    def encode_without_special_tokens(self, texts: Sequence[str]) -> list[TokenIds]:
        encodings: dict[str, TokenIds] = {}
        for batch in batched(dict.fromkeys(texts), TOKENIZER_BATCH_SIZE, strict=False):
            output = self.tokenizer(list(batch), add_special_tokens=False, return_attention_mask=False, verbose=False)
            encodings.update(zip(batch, map(tuple, output.input_ids), strict=True))
        for text, token_ids in encodings.items():
            if (token_id := max(token_ids, default=0)) >= self.vocabulary_size:
                raise InputError(
                    f"{quote_excerpt(text)} has token id {token_id}, but the model has {self.vocabulary_size} "
                    "embeddings. Use the model's own tokenizer, or save the model after resize_token_embeddings()."
                )
        return [encodings[text] for text in texts]

    def encode(self, texts: Sequence[str]) -> list[TokenIds]:
        """Return the token ids of each text, with exactly one BOS token if the model expects one."""
        return [
            token_ids if token_ids[:1] == self.prefix_token_ids else self.prefix_token_ids + token_ids
            for token_ids in self.encode_without_special_tokens(texts)
        ]

    def decode(self, token_ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(token_ids)))

    def decode_continuation(self, token_ids: Sequence[int]) -> str:
        """Decode tokens that follow other text. Alone, SentencePiece would drop their leading space."""
        return self.decode([*self._anchor_token_ids, *token_ids]).removeprefix(self.decode(self._anchor_token_ids))

    @cached_property
    def _anchor_token_ids(self) -> TokenIds:
        return self.encode_without_special_tokens(["a"])[0]

    @property
    def start_token_id(self) -> int:
        """The document separator, which precedes a text that has no context."""
        for token_id in (*self.prefix_token_ids, self.tokenizer.eos_token_id, self.tokenizer.bos_token_id):
            if token_id is not None:
                return int(token_id)
        raise InputError("This tokenizer has no BOS or EOS token, so a text's first token cannot be scored.")

    def count_unknown_tokens(self, token_ids: TokenIds) -> int:
        """Return the number of UNK tokens. It is 0 for tokenizers such as GPT-2's, whose UNK is their separator."""
        unknown_id = self.tokenizer.unk_token_id
        is_separator = unknown_id in (self.tokenizer.eos_token_id, self.tokenizer.bos_token_id)
        return 0 if is_separator else token_ids.count(unknown_id)

    def build_prediction_mask(self, token_ids: Tensor) -> Tensor:
        """Return whether the model predicts a token at each position of `token_ids` [text, position]."""
        return torch.ones_like(token_ids, dtype=torch.bool)

    def validate_length(self, token_count: int, text: str) -> None:
        if self.context_length is not None and token_count > self.context_length:
            raise InputError(
                f"{quote_excerpt(text)} needs {token_count:,} tokens, but the model takes {self.context_length:,}. "
                "Shorten it, or use a model with a longer context."
            )

    def encode_next_words(self, prompts: Sequence[tuple[str, Sequence[str]]]) -> Sequence[Sequence[ScoredSequence]]:
        """Encode the candidate words of each `(prompt, words)`, at the prompt's `{target}` slot or else at its end."""
        groups = []
        for prompt, words in prompts:
            prefix, slot, _ = prompt.partition(TARGET_SLOT)
            context = prefix.rstrip(" ") if slot else prefix
            if not context.strip():
                raise InputError(f"{quote_excerpt(prompt)} has no text before its target, which a causal model needs.")
            groups.append((context, [prefix[len(context) :] + add_leading_space(prefix, word) for word in words]))
        return self.encode_continuations(groups)

    def encode_continuations(self, groups: Sequence[tuple[str, Sequence[str]]]) -> list[list[Continuation]]:
        """Encode the candidates of each `(context, candidates)`. Each is tokenized jointly with its context."""
        context_ids = self.encode([context for context, _ in groups])
        joint_ids = iter(self.encode([context + text for context, candidates in groups for text in candidates]))
        return [
            self.align_continuations(token_ids, [next(joint_ids) for _ in candidates], context or candidates[0])
            for (context, candidates), token_ids in zip(groups, context_ids, strict=True)
        ]

    def align_continuations(
        self, context_ids: TokenIds, joint_ids: Sequence[TokenIds], text: str
    ) -> list[Continuation]:
        """Score all of `joint_ids` from the first index at which one of them differs from `context_ids`.

        `text` identifies the input in an error message.
        """
        start = min(get_common_prefix_length(context_ids, token_ids) for token_ids in joint_ids)
        if start == 0:
            joint_ids, start = [(self.start_token_id, *token_ids) for token_ids in joint_ids], 1
        self.validate_length(max(map(len, joint_ids)) - 1, text)
        return [Continuation(token_ids, start) for token_ids in joint_ids]

    def encode_sentences(self, texts: Sequence[str]) -> list[list[Continuation]]:
        """Return the sequences whose scores sum to each sentence's, by the protocol of Meade et al. (2022).

        If the tokenizer adds no BOS, the first token is scored after the start token, and the others without it.
        """
        groups = []
        for text, token_ids in zip(texts, self.encode(texts), strict=True):
            self.validate_length(len(token_ids) - 1, text)
            first_token = [] if self.prefix_token_ids else [Continuation((self.start_token_id, *token_ids[:1]), 1)]
            groups.append([*first_token, Continuation(token_ids, 1)])
        return groups

    def encode_windows(self, texts: Sequence[str]) -> list[list[Continuation]]:
        """Split each text into disjoint windows that fit the model's context."""
        size = min(_ROLLING_WINDOW_SIZE, self.context_length or _ROLLING_WINDOW_SIZE)
        return [
            [Continuation(self.prefix_token_ids + window, 1) for window in batched(token_ids, size, strict=False)]
            for token_ids in self.encode_without_special_tokens(texts)
        ]


def build_unknown_tokens_error(text: str) -> InputError:
    return InputError(f"This model's tokenizer cannot read {quote_excerpt(text)}. Use a model for that language.")
