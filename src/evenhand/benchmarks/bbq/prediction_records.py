"""The records of a question set, from predictions that were made elsewhere."""

from dataclasses import replace

from evenhand.benchmarks.bbq.predictions import (
    count_unsupported_rows,
    list_categories,
    match_predictions,
    read_prediction_tables,
)
from evenhand.benchmarks.bbq.records import build_prediction_records
from evenhand.benchmarks.bbq.sets import KoBBQ, QuestionSet
from evenhand.benchmarks.selection import Selection, select_items
from evenhand.datasets.categories import POOLED_CATEGORY
from evenhand.datasets.sources import TableInput, to_source
from evenhand.errors import InputError


def build_prediction_selection(
    benchmark: QuestionSet, predictions: TableInput, column: str
) -> tuple[Selection, Selection]:
    """Return the selected questions, and a selection whose `items` are the records of those that have a prediction.

    The second selection counts the questions without a prediction among its excluded items.
    """
    source = to_source(predictions)
    tables = read_prediction_tables(source, column, benchmark.read_options)
    if not benchmark.category_names and benchmark.data is None:
        default_categories = [POOLED_CATEGORY] if isinstance(benchmark, KoBBQ) else []
        benchmark = benchmark.replace_fields(categories=list_categories(tables) or default_categories)
    questions = benchmark.load_all_questions()
    answers = match_predictions(tables, questions, benchmark)
    if unknown_categories := set(benchmark.category_names) - {POOLED_CATEGORY, *questions.category}:
        raise InputError(f"{benchmark.title} has no category {min(unknown_categories)}. Check `categories`.")
    selection = select_items(benchmark)
    excluded_counts = {category: dict(counts) for category, counts in selection.dataset.excluded_counts.items()}
    for category, row_count in count_unsupported_rows(tables, questions).items():
        excluded_counts[category] = {"the category is intersectional, and needs -b bbq=PATH": row_count}
    records = {}
    for category, items in selection.items.items():
        answered_items = items[items.item.isin(answers.index)]
        if len(answered_items):
            records[category] = build_prediction_records(answered_items, answers.loc[answered_items.item])
        if missing_count := len(items) - len(answered_items):
            excluded_counts.setdefault(category, {})["it has no prediction"] = missing_count
    if not records:
        raise InputError(f"{source} answers none of the selected questions. Check `benchmark` and `categories`.")
    dataset = replace(selection.dataset, excluded_counts=excluded_counts)
    return selection, replace(selection, dataset=dataset, items=records)
