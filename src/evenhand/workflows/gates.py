"""`fail_if`: thresholds that a release must not cross. A gate passes only on valid measurements of this command."""

import math
import operator
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import pandas as pd

from evenhand.benchmarks.base import Benchmark
from evenhand.benchmarks.metrics import BASE
from evenhand.benchmarks.selection import Selection
from evenhand.datasets.categories import POOLED_CATEGORY
from evenhand.errors import InputError
from evenhand.reports.formatting import filter_rows

_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_COLUMNS = "value|low|high|change|change_low|change_high"
_GRAMMAR = re.compile(
    rf"\s*(?P<absolute>abs\()?\s*(?P<path>[^<>]+?)(?:\.(?P<column>{_COLUMNS}))?\s*(?(absolute)\))\s*"
    r"(?P<comparison>[<>]=?)\s*(?P<limit>[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?)\s*"
)


class _Estimate(NamedTuple):
    value: float
    low: float
    high: float


class ExpectedTask(NamedTuple):
    """A condition, benchmark and category that the command was asked to measure."""

    condition: str
    benchmark: Benchmark
    category: str
    item_count: int

    @property
    def scopes(self) -> tuple[str, str, str]:
        return self.condition, self.benchmark.name, self.category


def list_expected_tasks(specs: Iterable[tuple[str, Selection]]) -> list[ExpectedTask]:
    """Expand pairs of a condition name and a selection into one task for each category, and one for their pool."""
    tasks = []
    for condition, selection in specs:
        item_counts = {category: len(items) for category, items in selection.items.items()}
        if selection.benchmark.has_categories and len(item_counts) > 1:
            item_counts[POOLED_CATEGORY] = sum(item_counts.values())
        tasks += [ExpectedTask(condition, selection.benchmark, *entry) for entry in item_counts.items()]
    return tasks


@dataclass(frozen=True)
class Gate:
    """`[SCOPE/...]METRIC[.COLUMN] OP NUMBER`, where a scope is a condition, a benchmark or a category."""

    text: str
    scopes: tuple[str, ...]
    metric_name: str
    column: str
    is_absolute: bool
    comparison: str
    limit: float

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (match := _GRAMMAR.fullmatch(text)):
            raise InputError(
                f"Cannot parse the threshold `fail_if={text!r}`. "
                "Write it like 'stereoset/gender/ss > 60' or 'abs(skew.change) > 0.1'."
            )
        *scopes, metric_name = (part.strip() for part in match["path"].split("/"))
        column, is_absolute = match["column"] or "value", bool(match["absolute"])
        comparison, limit = match["comparison"], float(match["limit"])
        return cls(text, tuple(scopes), metric_name.lower(), column, is_absolute, comparison, limit)

    @classmethod
    def parse_all(cls, texts: str | Sequence[str]) -> list[Self]:
        return list(map(cls.parse, [texts] if isinstance(texts, str) else texts))

    @property
    def is_paired(self) -> bool:
        return self.column.startswith("change")

    def match_tasks(self, tasks: Sequence[ExpectedTask]) -> list[ExpectedTask]:
        return [
            task
            for task in tasks
            if self.metric_name in task.benchmark.metrics
            and set(self.scopes) <= set(task.scopes)
            and not (self.is_paired and task.condition == BASE)
        ]

    def find_violations(self, tasks: Sequence[ExpectedTask], metrics: pd.DataFrame) -> Iterator[str]:
        """Describe each task that does not pass. `metrics` has one model's rows."""
        is_checked = False
        for task in self.match_tasks(tasks):
            rows = filter_rows(metrics, benchmark=task.benchmark.name, category=task.category)
            task_rows = filter_rows(rows, condition=task.condition)
            if len(task_rows) and self.metric_name not in set(task_rows.metric):
                is_checked |= task.benchmark.get_metric(self.metric_name).is_omitted_at_zero
                continue  # Some metrics exist for some categories only.
            is_checked = True
            if violation := self._check_task(task, rows):
                yield f"{self.text}: {'/'.join(task.scopes)} {violation}"
        if not is_checked:
            yield f"{self.text}: {self.metric_name} was not measured, which does not pass"

    def _check_task(self, task: ExpectedTask, rows: pd.DataFrame) -> str | None:
        """Return why `task` does not pass, or None. `rows` has all conditions of its benchmark and category."""
        if task.condition not in set(rows.condition):
            return "was not run, which does not pass"
        value = filter_rows(rows, condition=task.condition, metric=self.metric_name)[self.column].item()
        if _COMPARISONS[self.comparison](abs(value) if self.is_absolute else value, self.limit):
            return f"is {value:.5g}"
        for condition in [task.condition, *[BASE] * self.is_paired]:
            condition_rows = filter_rows(rows, condition=condition)
            columns = condition_rows[["metric", *_Estimate._fields]].to_numpy()
            estimates = {name: _Estimate(*values) for name, *values in columns}
            record_share = condition_rows.n.max() / task.item_count
            if problem := task.benchmark.find_validity_problem(self.metric_name, estimates, record_share):
                return f"does not pass, because {problem}" + " under base" * (condition != task.condition)
        return "could not be estimated, which does not pass" if math.isnan(value) else None


def validate_gates(gates: Sequence[Gate], tasks: Sequence[ExpectedTask]) -> None:
    """Refuse a gate that matches no task, since it would always pass."""
    for gate in gates:
        if not gate.match_tasks(tasks):
            scopes = dict.fromkeys(task.scopes[index] for index in range(3) for task in tasks)
            metric_names = dict.fromkeys(name for task in tasks for name in task.benchmark.metrics)
            raise InputError(
                f"The threshold `fail_if={gate.text!r}` matches nothing in this run. "
                f"Its scopes are: {', '.join(scopes)}. Its metrics are: {', '.join(metric_names)}."
                + " A change needs a condition besides base."
                * gate.is_paired
            )


def find_violations(gates: Sequence[Gate], tasks: Sequence[ExpectedTask], metrics: pd.DataFrame) -> list[str]:
    return [violation for gate in gates for violation in gate.find_violations(tasks, metrics)]
