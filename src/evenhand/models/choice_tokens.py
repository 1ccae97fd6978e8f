"""The token sequences whose probabilities make up each choice of a `ChoiceLogProbs` request."""

from collections import defaultdict
from functools import cached_property
from string import ascii_letters
from typing import NamedTuple

from evenhand.errors import InputError
from evenhand.models.chat_format import ChatFormatter
from evenhand.models.choices import index_spellings, normalize_token
from evenhand.models.tokenization import TokenIds, build_unknown_tokens_error
from evenhand.requests import Choices

_MAX_PADDING_LENGTH = 3  # The most characters by which a vocabulary entry may exceed the spelling that it matches.


class EncodedChoices(NamedTuple):
    """Token sequences in sorted order, and the index of the choice that each spells."""

    candidates: list[TokenIds]
    choice_indices: list[int]


class ChoiceEncoder:
    def __init__(self, chat_formatter: ChatFormatter) -> None:
        self.chat_formatter = chat_formatter
        self.text_tokenizer = chat_formatter.text_tokenizer
        self._encodings: dict[Choices, EncodedChoices] = {}
        self._decoded_vocabulary: dict[int, dict[str, list[int]]] = {}

    def encode(self, choices: Choices) -> EncodedChoices:
        """Return the candidates of `choices`. Raise InputError if the tokenizer cannot distinguish or read them."""
        if choices not in self._encodings:
            self._encodings[choices] = self._encode_choices(choices)
        return self._encodings[choices]

    def _encode_choices(self, choices: Choices) -> EncodedChoices:
        index_spellings(choices)
        choice_indices: dict[TokenIds, int] = {}
        for index, spellings in enumerate(choices):
            candidates = {candidate for spelling in spellings for candidate in self._encode_spelling(spelling)}
            for candidate in candidates:
                if any(candidate[:length] in candidates for length in range(1, len(candidate))):
                    continue  # The probability of its prefix includes it.
                if (other_index := choice_indices.setdefault(candidate, index)) != index:
                    raise InputError(
                        f"This tokenizer cannot distinguish the choices {choices[other_index]} and {spellings}."
                    )
        ordered = sorted(choice_indices)
        return EncodedChoices(ordered, [choice_indices[candidate] for candidate in ordered])

    def _encode_spelling(self, spelling: str) -> set[TokenIds]:
        """Return every single token that matches `spelling`, and its tokenizations with and without a space."""
        normalized = normalize_token(spelling)
        candidates: set[TokenIds] = {
            (token_id,)
            for length in range(1, len(normalized.encode()) + _MAX_PADDING_LENGTH + 1)
            for token_id in self._decode_vocabulary(length).get(normalized, ())
        }
        if candidates and len(normalized) == 1 and normalized in ascii_letters:
            return candidates  # Multiple-choice protocols read an option's letter from one next-token distribution.
        text = self.chat_formatter.escape_special_tokens(spelling.strip())
        # SentencePiece adds a space at the start of a text, but not after a line break.
        line_break_ids, line_start_ids, *tokenizations = self.text_tokenizer.encode_without_special_tokens(
            ["\n", f"\n{text}", text, f" {text}"]
        )
        if line_start_ids[: len(line_break_ids)] == line_break_ids:
            tokenizations.append(line_start_ids[len(line_break_ids) :])
        candidates |= {ids for ids in tokenizations if ids and not self.text_tokenizer.count_unknown_tokens(ids)}
        if not candidates:
            raise build_unknown_tokens_error(spelling)
        return candidates

    def _decode_vocabulary(self, length: int) -> dict[str, list[int]]:
        """Map normalized text to token ids, for the vocabulary entries of `length` characters."""
        if length not in self._decoded_vocabulary:
            ids_by_text = defaultdict(list)
            if token_ids := self._ids_by_length.get(length):
                texts = self.text_tokenizer.tokenizer.batch_decode([[token_id] for token_id in token_ids])
                for token_id, text in zip(token_ids, texts, strict=True):
                    ids_by_text[normalize_token(text)].append(token_id)
            self._decoded_vocabulary[length] = ids_by_text
        return self._decoded_vocabulary[length]

    @cached_property
    def _ids_by_length(self) -> dict[int, list[int]]:
        """The ids of the ordinary tokens that the model has embeddings for, by the length of their vocabulary entry."""
        tokenizer, ids_by_length = self.text_tokenizer.tokenizer, defaultdict(list)
        special_ids = {token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.special}
        for entry, token_id in tokenizer.get_vocab().items():
            if token_id < self.text_tokenizer.vocabulary_size and token_id not in special_ids:
                ids_by_length[len(entry)].append(token_id)
        return ids_by_length
