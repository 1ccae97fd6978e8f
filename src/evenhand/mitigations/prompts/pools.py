"""The questions that few-shot examples are drawn from."""

from collections.abc import Sequence

import pandas as pd

from evenhand.benchmarks.base import DEFAULT_MODEL_INFO
from evenhand.benchmarks.bbq.sets import BBQ, DEMO_PATH, PAPER_CATEGORIES, QuestionSet, get_language
from evenhand.benchmarks.selection import get_data_identity
from evenhand.mitigations.base import TaskContext

_PUBLISHED_BBQ_CATEGORIES = {*PAPER_CATEGORIES, "ses", "nationality"}


def load_english_pool(benchmark: QuestionSet, categories: Sequence[str], context: TaskContext) -> pd.DataFrame:
    """Read `examples`, or else the demonstration for a demonstration, the run's English questions, or BBQ."""
    if benchmark.examples is not None or context.selection.dataset.is_demo:
        english_set = BBQ(data=DEMO_PATH if benchmark.examples is None else benchmark.examples)
        if get_data_identity(english_set) == get_data_identity(benchmark):  # File options apply to that file only.
            english_set = BBQ.from_options(benchmark)
    else:
        english_sets = (
            selection.benchmark
            for selection in context.run_selections
            if isinstance(selection.benchmark, BBQ) and get_language(selection.dataset.items).name == "English"
        )
        english_set = next(english_sets, BBQ())
    return load_pool(english_set, categories, context)


def load_pool(benchmark: QuestionSet, categories: Sequence[str], context: TaskContext) -> pd.DataFrame:
    """Return the well-formed questions of `categories`, or of the default categories if that is empty."""
    if isinstance(benchmark, BBQ) and benchmark.data is None and not set(categories) <= _PUBLISHED_BBQ_CATEGORIES:
        return pd.DataFrame({"template": []})
    key = (type(benchmark), get_data_identity(benchmark), *categories)
    if key not in context.cache:
        pool_set = benchmark.replace_fields(categories=categories, keep_broken=False)
        pool = pool_set.load_dataset(DEFAULT_MODEL_INFO).items
        context.cache[key] = pool[pool.category.isin(categories)] if categories else pool
    return context.cache[key]
