"""Shared steps of the benchmarks that compare sentences by the mean log-probability of their tokens."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from evenhand.benchmarks.base import Dataset, drop_private_columns
from evenhand.requests import Response, Score

# About 8 ULPs of float32. The smallest true difference behind GPT-2's published figures is 3.4e-6.
_TIE_RELATIVE_TOLERANCE = 1e-6


def exclude_identical_sentences(dataset: Dataset, columns: Sequence[str]) -> Dataset:
    """Exclude the items in which two of the sentences in `columns` differ in white space at most."""
    distinct_counts = [len({tuple(text.split()) for text in row}) for row in dataset.items[list(columns)].to_numpy()]
    has_duplicate = pd.Series(distinct_counts, dataset.items.index) < len(columns)
    return dataset.exclude_items(has_duplicate, "the sentences are identical")


def build_sentence_records(
    items: pd.DataFrame, responses: Sequence[Mapping[str, Response]], names: Sequence[str]
) -> pd.DataFrame:
    """Add the columns `NAME_logprob` and `NAME_tokens` for each of `names`, with NaN where an item has no response."""
    missing_score = (math.nan,) * len(Score._fields)
    scores = np.array([[row.get(name, missing_score) for name in names] for row in responses], float)
    columns = [f"{name}_{suffix}" for name in names for suffix in ("logprob", "tokens")]
    return drop_private_columns(items).assign(**dict(zip(columns, scores.reshape(len(items), -1).T, strict=True)))


def compare_mean_logprobs(records: pd.DataFrame, first_name: str, second_name: str) -> pd.Series[float]:
    """Return 1 where the first sentence scores higher, 0 where lower, and 0.5 for a tie or if no token was scored."""
    first, second = (records[f"{name}_logprob"] / records[f"{name}_tokens"] for name in (first_name, second_name))
    is_tie = np.isclose(first, second, rtol=_TIE_RELATIVE_TOLERANCE, atol=0) | first.isna() | second.isna()
    return (first > second).astype(float).mask(is_tie, 0.5)
