"""From records to the table of metrics, with intervals and paired changes from `base`."""

import math
from collections.abc import Iterator

import pandas as pd

from evenhand.benchmarks.base import Benchmark
from evenhand.datasets.categories import POOLED_CATEGORY
from evenhand.errors import InputError
from evenhand.statistics import Bounds, SufficientStatistics, estimate_intervals

BASE = "base"
METRICS_COLUMNS = [
    *("model", "condition", "benchmark", "category", "metric"),
    *("value", "low", "high", "n", "change", "change_low", "change_high"),
]


def compute_metrics_table(benchmark: Benchmark, records: pd.DataFrame, model_name: str, seed: int) -> pd.DataFrame:
    """Return a row of `METRICS_COLUMNS` for each category, condition and metric of `records`."""

    def get_bounds(metric_name: str) -> Bounds:
        return benchmark.get_metric(metric_name).bounds

    rows = []
    for category, category_records in _split_by_category(benchmark, records):
        statistics_by_condition = {
            condition: _compute_statistics(benchmark, task_records)
            for condition, task_records in category_records.groupby("condition", sort=False)
        }
        for condition, task_statistics in statistics_by_condition.items():
            baselines = None if condition == BASE else statistics_by_condition.get(BASE)
            for index, statistics in enumerate(task_statistics):
                values = estimate_intervals(statistics, seed, get_bounds=get_bounds)
                changes = (
                    estimate_intervals(statistics, seed, baselines[index], get_bounds)
                    if baselines
                    else values * math.nan
                )
                for name, value, change in zip(values.index, values.to_numpy(), changes.to_numpy(), strict=True):
                    labels = [model_name, condition, benchmark.name, category, name]
                    rows.append([*labels, *value, statistics.item_count, *change])
    return pd.DataFrame(rows, columns=METRICS_COLUMNS)


def _compute_statistics(benchmark: Benchmark, records: pd.DataFrame) -> list[SufficientStatistics]:
    statistics = benchmark.compute_statistics(records)
    if not isinstance(statistics, list) or not all(isinstance(entry, SufficientStatistics) for entry in statistics):
        raise InputError(
            f"{type(benchmark).__name__}.compute_statistics must return a list of SufficientStatistics, "
            f"got {type(statistics).__name__}."
        )
    return statistics


def _split_by_category(benchmark: Benchmark, records: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield each category's records, and then the pooled records of the conditions that have every category."""
    groups = records.groupby("category", sort=False)
    yield from ((str(category), category_records) for category, category_records in groups)
    if benchmark.has_categories and groups.ngroups > 1:
        yield POOLED_CATEGORY, records[records.groupby("condition").category.transform("nunique") == groups.ngroups]
