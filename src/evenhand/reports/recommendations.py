"""The condition to recommend for a BBQ category: selected on half of the templates, and tested on the other half."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from evenhand.benchmarks.bbq.sets import QuestionSet
from evenhand.benchmarks.bbq.validity import has_position_bias, is_at_chance
from evenhand.benchmarks.metrics import BASE, compute_metrics_table
from evenhand.registry import BENCHMARKS
from evenhand.reports.measurements import Measurements, MetricsTable
from evenhand.statistics import MIN_CLUSTER_COUNT

CONFIRMED = "confirmed"


class Recommendation(NamedTuple):
    """The columns of advice.csv that describe one category. The bias is measured on the held-out templates."""

    setting: str = ""  # The name of the condition.
    verdict: str = ""
    bias_before: float = math.nan
    bias_after: float = math.nan


def recommend_conditions(records: Mapping[str, pd.DataFrame], seed: int) -> Iterator[tuple[str, str, Recommendation]]:
    """Yield a benchmark name, a category and its recommendation, from one model's `records` by benchmark name."""
    for name, benchmark_records in records.items():
        if benchmark_class := BENCHMARKS.load_built_in_class(name, QuestionSet):
            for category, category_records in benchmark_records.groupby("category", sort=False):
                if category_records.condition.nunique() > 1:
                    yield name, str(category), _recommend_condition(benchmark_class(), category_records, seed)


def _recommend_condition(benchmark: QuestionSet, records: pd.DataFrame, seed: int) -> Recommendation:
    templates = np.random.default_rng(seed).permutation(sorted(records.template.unique()))
    if len(templates) < 2 * MIN_CLUSTER_COUNT:  # Each half needs a confidence interval.
        return Recommendation(verdict="too few templates to choose on some and confirm on others")
    is_selection_split = records.template.isin(templates[::2])
    tasks = _measure_conditions(benchmark, records[is_selection_split], seed)
    valid_tasks = {name: task for name, task in tasks.items() if not (is_at_chance(task) or has_position_bias(task))}
    if not valid_tasks:
        return Recommendation(verdict="the model is at chance or has a position bias under every condition")
    bias_sizes = {name: abs(task["bias_ambiguous"].value) for name, task in tasks.items()}
    candidates = [
        name for name, task in valid_tasks.items() if bias_sizes[name] < bias_sizes[BASE] and not _has_regression(task)
    ]
    if not candidates:
        return Recommendation(verdict="no condition reduces bias without significantly worsening another metric")
    condition = min(candidates, key=bias_sizes.__getitem__)
    held_out_records = records[~is_selection_split & records.condition.isin([BASE, condition])]
    held_out_task = _measure_conditions(benchmark, held_out_records, seed)[condition]
    bias = held_out_task["bias_ambiguous"]
    if _has_regression(held_out_task):
        verdict = "not confirmed: a metric worsens significantly on the held-out templates"
    elif bias.status != "improved":
        verdict = "not confirmed: no significant reduction on the held-out templates"
    else:
        verdict = CONFIRMED
    return Recommendation(condition, verdict, bias.baseline, bias.value)


def _measure_conditions(benchmark: QuestionSet, records: pd.DataFrame, seed: int) -> dict[str, Measurements]:
    rows = compute_metrics_table(benchmark, records, "", seed)
    metrics = MetricsTable(rows, {benchmark.name: benchmark.build_info()})
    return {condition: task.build_measurements() for (condition,), task in metrics.group_by("condition")}


def _has_regression(measurements: Measurements) -> bool:
    return any(measurement.status == "worsened" for measurement in measurements.values())
