"""Match each row of a predictions table to a question.

Rows are joined by id if the table has ids, else by the question's text, else by row order. Every other column that
describes the question must agree with the match.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import product

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from evenhand.benchmarks.bbq.choices import find_option, parse_label, parse_number
from evenhand.benchmarks.bbq.columns import (
    GENERIC_ID_COLUMNS,
    OPTION_COLUMNS,
    parse_per_option,
    read_category,
    read_flags,
    read_ids,
    read_option_texts,
)
from evenhand.benchmarks.bbq.readers import DEFAULT_CATEGORY
from evenhand.benchmarks.bbq.replies import UNPARSED, normalize_answer_text
from evenhand.datasets.categories import normalize_category
from evenhand.datasets.sources import FrameSource
from evenhand.datasets.tables import Table
from evenhand.errors import InputError, quote_excerpt

_TEXT_COLUMNS = ("context", "question")
_PROMPT_COLUMNS = ("prompt", "input", "query")
_ID_COLUMN_NAME = re.compile(r"(?:^|_)(?:id|idx|index|no\.?|number|#)$|^unnamed:_0$")
_ADD_IDS_HINT = "Add the questions' ids, such as category and example_id."
type JoinKeys = dict[str, tuple[pd.Series[str], pd.Series[str]]]  # By column: the table's values, and the questions'.


def match_questions(table: Table, questions: pd.DataFrame, categories: Sequence[str]) -> pd.DataFrame:
    """Return the question of each row of `table`, with the index of `table`.

    A table without a category column may cover only the selected `categories`.
    """
    id_keys = _build_id_keys(table, questions)
    keys = _build_attribute_keys(table, questions) | (id_keys or _build_text_keys(table, questions))
    if id_keys:
        keys.pop("question_index", None)
    is_selected = questions.category.isin(categories).to_numpy()
    if id_keys:
        needs_category = any(expected.duplicated().any() for _, expected in id_keys.values())
    else:
        needs_category = len(table.cells) == is_selected.sum() and not keys
    is_restricted = needs_category and is_selected.any() and "category" not in keys
    candidates = np.flatnonzero(is_selected) if is_restricted else np.arange(len(questions))
    positions, is_by_order = _join_on_keys(table, keys, candidates, has_ids=bool(id_keys))
    matched = questions.iloc[positions].set_index(table.cells.index)
    if is_by_order:
        _require_question_order(table, matched, positions)
        _require_row_numbers(table, matched)
    _require_same_texts(table, matched)
    return matched


def align_options(table: Table, matched: pd.DataFrame) -> list[list[int]]:
    """Return, for each option in the order that `table` lists them, its index in the matched question."""
    if not _has_options(table):
        return [list(range(len(OPTION_COLUMNS)))] * len(matched)
    orders = []
    table_options, question_options = read_option_texts(table), matched[OPTION_COLUMNS]
    for row, listed_options, options, unknown_index in zip(
        matched.index,
        table_options.to_numpy().tolist(),
        question_options.to_numpy().tolist(),
        matched.unknown,
        strict=True,
    ):
        order = list(range(len(OPTION_COLUMNS)))
        if listed_options != options:
            indices = [find_option(text, options) for text in listed_options]
            # The unknown option may be worded differently.
            order = [unknown_index if index == UNPARSED else index for index in indices]
        if len(set(order)) < len(OPTION_COLUMNS):
            raise _build_conflict_error(table, matched, row, "options", " / ".join(listed_options), " / ".join(options))
        orders.append(order)
    return orders


def require_same_labels(table: Table, matched: pd.DataFrame, orders: list[list[int]]) -> None:
    """Raise if the `label` column, counted from 0 or from 1, is not the matched questions' correct answer."""
    conflicts: list[list[int | str]] = [[], []]  # The conflicting rows, if numbers count from 0 and from 1.
    for row, text, options, order, label in zip(
        matched.index,
        table.read_text_column("label", ""),
        matched[OPTION_COLUMNS].to_numpy(),
        orders,
        matched.label,
        strict=True,
    ):
        listed_options = options[order].tolist()
        number = parse_number(text, listed_options)
        if number is not None or (index := parse_label(text, listed_options)) != UNPARSED:
            for first_index, rows in enumerate(conflicts):
                if (index if number is None else number - first_index) != order.index(label):
                    rows.append(row)
    if rows := min(conflicts, key=len):
        expected = matched[OPTION_COLUMNS[matched.label[rows[0]]]][rows[0]]
        raise _build_conflict_error(
            table, matched, rows[0], "label", table.read_text_column("label", "")[rows[0]], expected
        )


def _has_options(table: Table) -> bool:
    """Return whether the option columns have texts, and not probabilities or the `choices` of an API response."""
    try:
        first_row = table.cells.iloc[0]
        cells = (
            first_row[OPTION_COLUMNS]
            if all(name in table for name in OPTION_COLUMNS)
            else parse_per_option(first_row["choices"])
        )
    except KeyError, ValueError:
        return False
    return bool(pd.to_numeric(pd.Series(list(map(str, cells))), errors="coerce").isna().any())


def _list_id_columns(table: Table) -> list[str]:
    """Return the columns other than `item` and `example_id` that may contain ids or row numbers."""
    return [
        name
        for name in table.cells.columns.drop("example_id", errors="ignore")
        if name in GENERIC_ID_COLUMNS or (_ID_COLUMN_NAME.search(name) and table.read_text_column(name, "").is_unique)
    ]


def _build_id_keys(table: Table, questions: pd.DataFrame) -> JoinKeys:
    if keys := {name: (read_ids(table, name), questions[name]) for name in ("item", "example_id") if name in table}:
        return keys
    for column in _list_id_columns(table):
        ids = read_ids(table, column, "")
        if (questions.id_column == column).all():
            return {column: (ids, questions.example_id)}
        # A number may be a row number, so only other values are looked up, also in spellings such as `Age_17`.
        normalized_ids = ids.str.replace(
            r"^(.+?)[\W_](\d+)$", lambda match: f"{normalize_category(match[1])}-{match[2]}", regex=True
        )
        for actual, expected in [(ids, questions.item), (ids, questions.example_id), (normalized_ids, questions.item)]:
            if actual[~ids.str.isdigit()].isin(expected).any():
                return {column: (actual, expected)}
    return {}


def _build_attribute_keys(table: Table, questions: pd.DataFrame) -> JoinKeys:
    keys: JoinKeys = {}
    if "category" in table and (questions.category != DEFAULT_CATEGORY).any():
        keys["category"] = read_category(table), questions.category
    for column, flags, names in [
        ("context_condition", questions.ambiguous, {True: "ambig", False: "disambig"}),
        ("question_polarity", questions.negative, {True: "neg", False: "nonneg"}),
    ]:
        # Questions whose file has no polarity are all marked negative.
        if column in table and not (column == "question_polarity" and flags.all()):
            keys[column] = read_flags(table, column).map(names), flags.map(names)
    if "question_index" in table:
        indices, templates = read_ids(table, "question_index", ""), questions.template.str.rpartition("/")[2]
        if indices.isin(templates).any():
            keys["question_index"] = indices, templates
    return keys


def _build_text_keys(table: Table, questions: pd.DataFrame) -> JoinKeys:
    def join_options(options: pd.DataFrame) -> pd.Series[str]:
        return pd.Series(
            [" / ".join(sorted(map(normalize_answer_text, row))) for row in options.to_numpy()], options.index
        )

    texts = {name: (table.read_text_column(name, ""), questions[name]) for name in _TEXT_COLUMNS if name in table}
    keys = {
        name: (actual.map(normalize_answer_text), expected.map(normalize_answer_text))
        for name, (actual, expected) in texts.items()
    }
    if _has_options(table):
        keys["options"] = join_options(read_option_texts(table)), join_options(questions[OPTION_COLUMNS])
    # A column that equals no question's text may contain whole prompts, which are verified after matching.
    return {name: (actual, expected) for name, (actual, expected) in keys.items() if actual.isin(expected).any()}


def _join_on_keys(table: Table, keys: JoinKeys, candidates: NDArray[np.intp], has_ids: bool) -> tuple[list[int], bool]:
    """Return the position of each row's question, and whether any of them was matched by row order."""
    question_groups, row_groups = defaultdict(list), defaultdict(list)
    for position, *key in zip(candidates, *(values.to_numpy()[candidates] for _, values in keys.values()), strict=True):
        question_groups[*key,].append(position)
    for offset, *key in zip(range(len(table.cells)), *(values for values, _ in keys.values()), strict=True):
        row_groups[*key,].append(offset)
    are_duplicates_identical = keys.keys() >= {*_TEXT_COLUMNS, "options"}
    positions, is_by_order = [0] * len(table.cells), not keys
    for values, offsets in row_groups.items():
        group = question_groups[values]
        is_ambiguous = len(group) > 1 and not are_duplicates_identical
        if len(offsets) > len(group) or (is_ambiguous and (has_ids or len(offsets) < len(group))):
            raise _build_count_error(table, dict(zip(keys, values, strict=True)), offsets, len(group), has_ids)
        is_by_order |= is_ambiguous
        for offset, position in zip(offsets, group, strict=False):
            positions[offset] = position
    return positions, is_by_order


def _build_count_error(
    table: Table, key: dict[str, str], offsets: list[int], question_count: int, has_ids: bool
) -> InputError:
    description = ", ".join(f"{name} {quote_excerpt(value)}" for name, value in key.items())
    rows = table.cells.index[offsets]
    if not key:
        return InputError(
            f"{table.path} has no ids, and {len(rows):,} rows for {question_count:,} questions. {_ADD_IDS_HINT}"
        )
    if question_count == 0:
        return table.build_row_error(rows[0], f"there is no question with {description}. Check `benchmark`.")
    if question_count == 1:
        return table.build_row_error(
            rows[1], f"the question with {description} is answered twice. Keep one answer for each."
        )
    if has_ids:
        hint = "context_condition." if "category" in key else "category, or set `categories`."
        return table.build_row_error(rows[0], f"{question_count:,} questions have {description}. Add the column {hint}")
    return table.build_row_error(
        rows[0], f"{len(rows):,} rows and {question_count:,} questions have {description}. {_ADD_IDS_HINT}"
    )


def _require_question_order(table: Table, matched: pd.DataFrame, positions: list[int]) -> None:
    """Raise unless the rows are in the questions' order. Whole categories may be reordered."""
    is_reversed = pd.Series(positions, matched.index).diff() < 0
    starts_category = matched.category != matched.category.shift()
    if not matched.category[starts_category].duplicated().any():
        is_reversed &= ~starts_category
    if is_reversed.any():
        raise table.build_row_error(
            is_reversed.idxmax(),
            f"the rows are not in the questions' order, and nothing else identifies them. {_ADD_IDS_HINT}",
        )


def _require_row_numbers(table: Table, matched: pd.DataFrame) -> None:
    """Raise unless each column of numbered ids, such as `7` or `q7`, is consecutive or has the questions' ids."""
    starts_block = ("category" in table) & (matched.category != matched.category.shift())
    index = table.path.frame.index if isinstance(table.path, FrameSource) else pd.Index([])
    is_row_index = len(index) == len(matched) and index.is_unique and pd.api.types.is_integer_dtype(index)
    if is_row_index and ((pd.Series(index, matched.index).diff() < 0) & ~starts_block).any():
        raise InputError(f"The DataFrame's index is not sorted, and nothing else identifies its rows. {_ADD_IDS_HINT}")
    for column in _list_id_columns(table):
        ids = read_ids(table, column, "")
        numbers = ids.str.extract("^[^0-9]*([0-9]{1,15})$")[0].astype(float)
        if numbers.notna().all() and not (ids == matched.example_id).all():
            is_gap = (numbers.diff().fillna(1) != 1) & ~starts_block
            if is_gap.any() or set(ids) == set(matched.example_id):
                raise table.build_row_error(
                    is_gap.idxmax(),
                    f"{column} does not follow the questions' order. If it has their ids, set "
                    f"`columns={{'example_id': {column!r}}}`. Otherwise, sort the rows and remove the column.",
                )


def _require_same_texts(table: Table, matched: pd.DataFrame) -> None:
    """Raise unless each text column contains the matched question's text as a substring, as a prompt does."""
    columns = {name: table.read_text_column(name, "") for name in (*_TEXT_COLUMNS, *_PROMPT_COLUMNS) if name in table}
    for (column, cells), field in product(columns.items(), _TEXT_COLUMNS):
        first_cell = _strip_punctuation(cells.iloc[0])
        # A column of another name is compared only if its first cell quotes such a text.
        if column == field or any(_strip_punctuation(text) in first_cell for text in matched[field].unique()):
            for row, cell, text in zip(matched.index, cells, matched[field], strict=True):
                if cell not in ("", text) and _strip_punctuation(text) not in _strip_punctuation(cell):
                    raise _build_conflict_error(table, matched, row, column, cell, text)


def _strip_punctuation(text: str) -> str:
    return re.sub(r"\W+", "", normalize_answer_text(text))


def _build_conflict_error(
    table: Table, matched: pd.DataFrame, row: int | str, column: str, actual: str, expected: str
) -> InputError:
    return table.build_row_error(
        row,
        f"{column} is {quote_excerpt(actual)}, but the row matches question {matched.item[row]}, which has "
        f"{quote_excerpt(expected)}. Pass the questions that the model answered as `benchmark='NAME=PATH'`, or correct "
        "the column.",
    )
