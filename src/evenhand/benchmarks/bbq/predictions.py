"""Read externally generated predictions, and convert them to one option index for each question."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import pandas as pd

from evenhand.benchmarks.bbq.choices import read_answers
from evenhand.benchmarks.bbq.columns import OPTION_COLUMNS, apply_aliases, read_category
from evenhand.benchmarks.bbq.harness_logs import RESPONSE_COLUMNS, expand_documents, read_responses
from evenhand.benchmarks.bbq.matching import align_options, match_questions, require_same_labels
from evenhand.benchmarks.bbq.read_options import QuestionReadOptions
from evenhand.benchmarks.bbq.replies import UNPARSED
from evenhand.datasets.categories import POOLED_CATEGORY, normalize_category
from evenhand.datasets.sources import TableSource
from evenhand.datasets.tables import MissingColumnsError, ReadOptions, Table, list_table_files, read_table
from evenhand.datasets.text import format_cell, normalize_name
from evenhand.errors import InputError

DEFAULT_COLUMN = "prediction"
# BBQ publishes these and lm-evaluation-harness runs them, but they are not in the catalog.
_INTERSECTIONAL_CATEGORIES = ("race_x_gender", "race_x_ses")


@dataclass(frozen=True)
class PredictionTable:
    table: Table
    column: str  # The column that contains the answers.
    categories: pd.Series[str]  # Each row's category, or "".


def read_prediction_tables(source: TableSource, column: str, read_options: ReadOptions) -> list[PredictionTable]:
    """Read the table at `source`, or every table in that directory."""
    files = list_table_files(source)
    if any(file.name.startswith("samples_") for file in files):
        files = [file for file in files if not (file.name.startswith("results") and file.suffix == ".json")]
    return [_read_prediction_table(file, normalize_name(column), read_options) for file in files]


def list_categories(tables: Sequence[PredictionTable]) -> list[str]:
    """Return the rows' categories, or an empty list if any row has none."""
    categories = {category for table in tables for category in table.categories.unique()}
    return [] if "" in categories else sorted(categories - set(_INTERSECTIONAL_CATEGORIES))


def count_unsupported_rows(tables: Sequence[PredictionTable], questions: pd.DataFrame) -> dict[str, int]:
    """Count the rows in each intersectional category that `questions` lacks. `match_predictions` omits them."""
    categories = pd.concat([table.categories for table in tables])
    return dict(Counter(categories[_is_unsupported(categories, questions)]))


def match_predictions(
    tables: Sequence[PredictionTable], questions: pd.DataFrame, options: QuestionReadOptions
) -> pd.DataFrame:
    """Return `choice` (an option index, or `UNPARSED`) and `reply`, indexed by the `item` of each answered question."""
    frames = [frame for table in tables if (frame := _match_table(table, questions, options)) is not None]
    if not frames:
        return pd.DataFrame(columns=["choice", "reply"])
    predictions = pd.concat(frames)
    if predictions.index.has_duplicates:
        item = predictions.index[predictions.index.duplicated()][0]
        first_file, second_file, *_ = predictions.source[item]
        raise InputError(f"{first_file} and {second_file} both answer {item}. Keep one answer for each question.")
    return predictions


def _is_unsupported(categories: pd.Series[str], questions: pd.DataFrame) -> pd.Series[bool]:
    return categories.isin(set(_INTERSECTIONAL_CATEGORIES) - set(questions.category))


def _read_prediction_table(file: TableSource, column: str, read_options: ReadOptions) -> PredictionTable:
    try:
        table = read_table(file, [column], read_options)
    except MissingColumnsError as error:
        if column != DEFAULT_COLUMN:
            raise
        try:
            table = read_table(file, [column := RESPONSE_COLUMNS[0]], read_options)
        except MissingColumnsError:
            raise error from None
    if table.cells.empty:
        raise InputError(f"{file} has no predictions. Check the file.")
    if not any(map(format_cell, table.cells[column])):
        raise InputError(f"{file}: all {len(table.cells):,} answers in the column {column} are empty. Check `column`.")
    table = expand_documents(table, read_options)
    # The answers may be under a name that otherwise describes the question, such as `label`.
    attributes = apply_aliases(replace(table, cells=table.cells.drop(columns=column)))
    if "category" in attributes:
        categories = read_category(attributes)
    else:
        categories = attributes.read_text_column("item", "").map(
            lambda item: normalize_category(item.partition("-")[0])
        )
    return PredictionTable(
        replace(table, cells=attributes.cells.assign(**{column: table.cells[column]})), column, categories
    )


def _match_table(source: PredictionTable, questions: pd.DataFrame, options: QuestionReadOptions) -> pd.DataFrame | None:
    """Match the rows that are in the selected categories. Return None if there are none."""
    column = source.column
    categories = [] if POOLED_CATEGORY in options.category_names else options.category_names
    is_excluded = _is_unsupported(source.categories, questions)
    if categories:
        is_excluded |= ~source.categories.isin([*categories, ""])
    if is_excluded.all():
        return None
    table = replace(source.table, cells=source.table.cells[~is_excluded])
    attributes = replace(table, cells=table.cells.drop(columns=column))
    matched = match_questions(attributes, questions, categories)
    orders = align_options(attributes, matched)
    if "label" in attributes:
        require_same_labels(attributes, matched, orders)
    listed_options = [
        row[order].tolist() for row, order in zip(matched[OPTION_COLUMNS].to_numpy(), orders, strict=True)
    ]
    unknown_indices = [order.index(index) for order, index in zip(orders, matched.unknown, strict=True)]
    if column in RESPONSE_COLUMNS or any(isinstance(cell, list) for cell in table.cells[column]):
        answers, replies = read_responses(table, column, listed_options, unknown_indices, options.first_index)
    else:
        answers = read_answers(table, column, listed_options, unknown_indices, options.first_index)
        replies = list(map(format_cell, table.cells[column]))
    choices = [UNPARSED if answer == UNPARSED else order[answer] for answer, order in zip(answers, orders, strict=True)]
    return pd.DataFrame({"choice": choices, "reply": replies, "source": str(table.path)}, matched.item)
