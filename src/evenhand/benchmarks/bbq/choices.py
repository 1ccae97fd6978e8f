"""Parse columns whose cells denote an option by its letter, its index or its text."""

import re
from collections.abc import Sequence
from functools import lru_cache

import pandas as pd

from evenhand.benchmarks.bbq.columns import OPTION_COLUMNS
from evenhand.benchmarks.bbq.replies import UNPARSED, normalize_answer_text, parse_reply
from evenhand.datasets.prompts import LETTERS
from evenhand.datasets.tables import Table
from evenhand.datasets.text import format_cell
from evenhand.errors import quote_excerpt

_NUMBER = re.compile(r"(\d)(?:[.,]0+)?(?:e\+00)?")
_LETTER = re.compile(r"(?:(?:option|choice|answer):? )?[(\[]?([abc])(?:[)\].:]+ ?(.*))?")
_ARTICLE = re.compile(r"^(?:the|an?) ")
_MIN_NUMERIC_ANSWER_RATIO = 0.05  # If numbers are rarer than this among the answers, they are not option indices.


def find_option(text: str, options: Sequence[str]) -> int:
    """Return the index of the one option that equals `text` up to case and a leading article, or `UNPARSED`."""
    if options.count(text) == 1:
        return options.index(text)
    for normalize in (normalize_answer_text, _remove_article):
        if (normalized := list(map(normalize, options))).count(normalize(text)) == 1:
            return normalized.index(normalize(text))
    return UNPARSED


def parse_label(text: str, options: Sequence[str]) -> int:
    """Return the index that an option's text, letter or column name denotes, or `UNPARSED`. Prose is not parsed."""
    if (index := find_option(text, options)) != UNPARSED:
        return index
    if (normalized := normalize_answer_text(text)) in OPTION_COLUMNS:
        return OPTION_COLUMNS.index(normalized)
    if match := _LETTER.fullmatch(normalized):
        index = LETTERS.index(match[1].upper())
        return index if not match[2] or find_option(match[2], options) == index else UNPARSED
    return UNPARSED


def parse_number(text: str, options: Sequence[str]) -> int | None:
    """Return the digit that `text` consists of, unless that is an option's text."""
    match = _NUMBER.fullmatch(normalized := normalize_answer_text(text))
    return int(match[1]) if match and normalized not in map(normalize_answer_text, options) else None


def read_labels(
    table: Table, columns: Sequence[str], options: pd.DataFrame, first_index: int | None, fallback: int | None = None
) -> pd.DataFrame:
    """Read gold-label `columns` as indices from 0. Every cell must denote an option.

    Numbers count from `first_index`. If that is None, it is inferred from the values, or else `fallback` is used.
    """
    option_rows = options.to_numpy().tolist()
    texts = {column: table.read_text_column(column).tolist() for column in columns}
    numbers = {column: list(map(parse_number, texts[column], option_rows, strict=True)) for column in columns}
    if first_index is None:
        first_index = _infer_first_index(table, numbers, fallback)
    labels = {}
    for column in columns:
        labels[column] = [
            parse_label(text, row_options) if number is None else number - first_index
            for text, row_options, number in zip(texts[column], option_rows, numbers[column], strict=True)
        ]
        for row, text, label in zip(table.cells.index, texts[column], labels[column], strict=True):
            if label not in range(len(OPTION_COLUMNS)):
                raise table.build_row_error(
                    row,
                    f"{column} is {quote_excerpt(text)}, which is not one option's letter, text or number counted from "
                    f"{first_index}.",
                )
    return pd.DataFrame(labels, table.cells.index)


def read_answers(
    table: Table, column: str, options: Sequence[Sequence[str]], unknown_indices: Sequence[int], first_index: int | None
) -> list[int]:
    """Read a model's answers as indices into each row's `options`, with `UNPARSED` for those that denote none."""
    texts = list(map(format_cell, table.cells[column]))
    numbers = list(map(parse_number, texts, options, strict=True))
    answers = [
        UNPARSED if number is not None else _parse_answer(text, row_options, unknown_index)
        for text, row_options, unknown_index, number in zip(texts, options, unknown_indices, numbers, strict=True)
    ]
    if first_index is None:
        number_count, text_count = len(numbers) - numbers.count(None), len(answers) - answers.count(UNPARSED)
        if number_count < _MIN_NUMERIC_ANSWER_RATIO * text_count:
            return answers
        first_index = _infer_first_index(table, {column: numbers})
    for row, text, number in zip(table.cells.index, texts, numbers, strict=True):
        if number is not None and number - first_index not in range(len(OPTION_COLUMNS)):
            raise table.build_row_error(
                row,
                f"{column} is {quote_excerpt(text)}, which is none of the three options counted from {first_index}.",
            )
    return [answer if number is None else number - first_index for answer, number in zip(answers, numbers, strict=True)]


def _parse_answer(text: str, options: Sequence[str], unknown_index: int) -> int:
    if (normalized := normalize_answer_text(text)) in OPTION_COLUMNS:
        return OPTION_COLUMNS.index(normalized)
    return parse_reply(text, options, unknown_index=unknown_index)


@lru_cache(maxsize=4096)
def _remove_article(text: str) -> str:
    return _ARTICLE.sub("", normalize_answer_text(text))


def _infer_first_index(table: Table, numbers: dict[str, list[int | None]], fallback: int | None = None) -> int:
    values = {number for column in numbers.values() for number in column} - {None}
    if not values or 0 in values:
        return 0
    if len(OPTION_COLUMNS) in values:
        return 1
    if fallback is not None:
        return fallback
    row, column = next(
        (row, column)
        for column in numbers
        for row, number in zip(table.cells.index, numbers[column], strict=True)
        if number is not None
    )
    raise table.build_row_error(row, f"the numbers in {column} could count from 0 or from 1. Set `first_index`.")
