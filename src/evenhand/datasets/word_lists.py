"""Lists of group-specific words, and counterfactual substitution between the groups."""

import re
from functools import cached_property
from itertools import islice
from typing import Annotated, Self

from pydantic import Field, model_validator

from evenhand.datasets.contrast import Text
from evenhand.datasets.corpus import Corpus
from evenhand.datasets.pronouns import is_possessive
from evenhand.datasets.sources import TableInput, to_source
from evenhand.datasets.tables import ReadOptions, is_table, parse_sentence, read_table
from evenhand.datasets.toml_files import load_toml, resolve_toml_path
from evenhand.errors import InputError
from evenhand.utils.validation import StrictModel, validate_fields

_MID_SENTENCE = re.compile(r"[\w,] $")
_NON_GROUP_COLUMN = re.compile(r"(note|remark|comment|source|memo)s?|id|index|unnamed:_\d+|no\.?|#|備考|备注|비고")
_POSSESSIVE_COUNTERPARTS = {"her": "his", "his": "her"}
_STANDALONE_COUNTERPARTS = {"her": "him", "his": "hers"}


class WordList(StrictModel):
    """`words` has a row for each set of counterparts, with one word for each of `groups`."""

    name: Text
    groups: Annotated[tuple[Text, ...], Field(min_length=2)]
    words: Annotated[tuple[tuple[Text, ...], ...], Field(min_length=1)]

    @model_validator(mode="after")
    def _validate_row_lengths(self) -> Self:
        for row in self.words:
            if len(row) != len(self.groups):
                raise ValueError(f"the row {list(row)} needs one word for each of the {len(self.groups)} groups")
        return self

    @cached_property
    def _word_index(self) -> dict[str, tuple[tuple[str, ...], int]]:
        """Each lower-case word's first row, and its group index in that row."""
        return {word.lower(): (row, index) for row in reversed(self.words) for index, word in enumerate(row)}

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        alternatives = "|".join(map(re.escape, sorted(self._word_index, key=len, reverse=True)))
        # Word boundaries apply only to scripts with spaces, so that Japanese and Chinese words match in running text.
        letter = "[0-9A-Za-zÀ-ɏͰ-ӿ]"
        return re.compile(f"(?<!{letter})(?:{alternatives})(?!{letter})", re.IGNORECASE)

    def find_groups(self, text: str) -> set[int]:
        """Return the indices of the groups whose words occur in `text`."""
        words = map(str.lower, self._pattern.findall(text))
        return {self._word_index[word][1] for word in words if word in self._word_index}

    def require_corpus_matches(self, corpus: Corpus, min_count: int) -> None:
        """Raise unless at least `min_count` sentences of `corpus` contain a listed word."""
        match_count = sum(1 for _ in islice(filter(self.find_groups, corpus.iterate_sentences()), min_count))
        if match_count < min_count:
            raise InputError(
                f"{corpus.path} has {match_count} sentences with {self.name} words, and {min_count} are needed. "
                "Use a larger `corpus`, or other `words`."
            )

    def swap_words(self, text: str, offset: int = 1) -> str:
        """Replace each listed word of group i by its counterpart in group i + `offset` (cyclic), preserving case."""

        def replace_word(match: re.Match[str]) -> str:
            word = match[0].lower()
            if word not in self._word_index or offset % len(self.groups) == 0:
                return match[0]
            row, group_index = self._word_index[word]
            replacement = row[(group_index + offset) % len(row)]
            if word in _POSSESSIVE_COUNTERPARTS and replacement.lower() in ("him", "his", "her", "hers"):
                is_determiner = is_possessive(text, *match.span())
                replacement = (_POSSESSIVE_COUNTERPARTS if is_determiner else _STANDALONE_COUNTERPARTS)[word]
            # A proper noun such as "Torah" is always capitalized, so its case does not transfer to the replacement.
            if match[0] == row[group_index] and _MID_SENTENCE.search(text, max(0, match.start() - 2), match.start()):
                return replacement
            return _match_case(match[0], replacement)

        return self._pattern.sub(replace_word, text)


def _match_case(original: str, replacement: str) -> str:
    if original.isupper() and len(original) > 1:
        return replacement.upper()
    return replacement[0].upper() + replacement[1:] if original[0].isupper() else replacement


def load_word_list(words: TableInput | WordList, encoding: str | None = None) -> WordList:
    """Load a built-in list by name, a TOML file, or a table with a column for each group."""
    if isinstance(words, WordList):
        return words
    source = to_source(words)
    if not is_table(source):
        path = resolve_toml_path("words", str(source))
        return load_toml(WordList, path, name=path.stem)
    table = read_table(source, [], ReadOptions(encoding))
    groups = [name for name in table.cells.columns if not _NON_GROUP_COLUMN.fullmatch(name)]
    if not (rows := list(zip(*(table.parse_column(group, parse_sentence) for group in groups), strict=True))):
        raise InputError(f"{source} has no words. Add a row for each set of counterparts.")
    if {"he", "she"} <= set(groups) - {word.lower() for row in rows for word in row}:
        raise InputError(f"{source} starts with words, not a header. Add a first row of groups, such as male,female.")
    return validate_fields(WordList, {"name": source.stem, "groups": groups, "words": rows}, source)
