"""Rows of the metrics table together with their definitions, and their formatting as phrases and table cells."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import pandas as pd

from evenhand.benchmarks.base import BenchmarkInfo, Metric
from evenhand.reports.document import ChangeStatus, TableCell
from evenhand.reports.formatting import append_unit, filter_rows, format_number

NO_INTERVAL_REASON = "too few clusters for a confidence interval"
_NUMERIC_COLUMNS = ["value", "low", "high", "change", "change_low", "change_high"]
_MAX_RELATIVE_DRIFT = 0.05  # For a metric that should stay unchanged.

type Measurements = Mapping[str, Measurement]


@dataclass(frozen=True)
class Measurement:
    """One row of the metrics table: a value and its paired change from `base`, each with a 95% confidence interval."""

    metric: Metric
    value: float
    low: float
    high: float
    change: float
    change_low: float
    change_high: float

    @property
    def baseline(self) -> float:
        return self.value - self.change

    @property
    def has_change_interval(self) -> bool:
        return not math.isnan(self.change_low)

    @property
    def is_significant(self) -> bool:
        return self.change_low > 0 or self.change_high < 0

    @property
    def status(self) -> ChangeStatus:
        """The direction of a significant change in a bias or a cost."""
        metric = self.metric
        if not self.is_significant or metric.role == "detail":
            return ""
        if metric.ideal is not None:
            is_improved = abs(self.value - metric.ideal) < abs(self.baseline - metric.ideal)
        elif metric.better is not None:
            is_improved = (self.change > 0) == (metric.better == "higher")
        else:
            has_drifted = metric.role == "cost" and abs(self.change) > _MAX_RELATIVE_DRIFT * abs(self.baseline)
            return "worsened" if has_drifted else ""
        return "improved" if is_improved else "worsened"

    def format_number(self, value: float, is_signed: bool = False) -> str:
        return format_number(value, self.metric.digits, is_signed)

    def format_quantity(self, value: float) -> str:
        return append_unit(self.format_number(value), self.metric.unit)

    def format_transition(self) -> str:
        """Return the baseline and the value, as in "1.36 to 0.16 nats"."""
        baseline = self.format_number(self.baseline) + "%" * (self.metric.unit == "%")
        return f"{baseline} to {self.format_quantity(self.value)}"

    def format_relative_change(self, digits: int = 1) -> str:
        """Return a suffix such as " (−88.2%)", or "" if the baseline is 0."""
        if not self.baseline:
            return ""
        percent = format_number(100 * self.change / abs(self.baseline), digits, is_signed=True)
        return f" ({percent}%{' relative' * (self.metric.unit == '%')})"

    def format_value(self) -> str:
        """Return a phrase such as "SS is 62.65% (95% CI 58.90 to 66.40), significantly above 50%"."""
        metric, ideal = self.metric, self.metric.ideal
        if math.isnan(self.value):
            return f"{metric.label} cannot be estimated"
        interval = f"{'95% CI ' * (not math.isnan(self.low))}{self._format_interval(self.low, self.high)}"
        phrase = f"{metric.label} is {self.format_quantity(self.value)} ({interval})"
        if metric.ideal_from and ideal is not None:
            return f"{phrase}, and {self.format_quantity(ideal)} for a perfect model"
        if ideal is None or ideal == metric.bounds[0] or math.isnan(self.low):
            return phrase
        side = "above" if self.low > ideal else "below" if self.high < ideal else None
        comparison = f"significantly {side}" if side else "not significantly different from"
        return f"{phrase}, {comparison} {append_unit(f'{ideal:g}', metric.unit)}"

    def format_change(self) -> str:
        """Return a phrase such as "SS decreases from 62.65% to 60.62% (less bias)"."""
        label, transition = self.metric.label, self.format_transition()
        if math.isnan(self.change):
            return self.format_value()
        if not self.has_change_interval:
            return f"{label} changes from {transition} ({NO_INTERVAL_REASON})"
        if not self.is_significant:
            return f"no significant change in {label} ({transition})"
        phrase = f"{label} {'increases' if self.change > 0 else 'decreases'} from {transition}"
        if self.metric.role == "bias" and self.status:
            return f"{phrase} ({'less' if self.status == 'improved' else 'more'} bias)"
        return phrase + self.format_relative_change()

    def build_cell(self, includes_change: bool = True) -> TableCell:
        notes = [] if math.isnan(self.value) else [self._format_interval(self.low, self.high)]
        if includes_change and not math.isnan(self.change):
            change_cell = self.build_change_cell()
            notes.append(f"Δ {change_cell.text} ({change_cell.note})")
        return TableCell(self.format_number(self.value), self.value, "\n".join(notes), self.status)

    def build_change_cell(self) -> TableCell:
        note = "" if math.isnan(self.change) else self._format_interval(self.change_low, self.change_high, True)
        return TableCell(self.format_number(self.change, is_signed=True), self.change, note, self.status)

    def _format_interval(self, low: float, high: float, is_signed: bool = False) -> str:
        if math.isnan(low):
            return "no interval"
        return f"{self.format_number(low, is_signed)} to {self.format_number(high, is_signed)}"


@dataclass(frozen=True)
class MetricsTable:
    """Rows of metrics.csv, and the definitions of their benchmarks by name."""

    rows: pd.DataFrame
    benchmarks: Mapping[str, BenchmarkInfo]

    @property
    def benchmark(self) -> BenchmarkInfo:
        """The benchmark of a table that has only one."""
        return self.benchmarks[self.rows.benchmark.iloc[0]]

    def list_values(self, column: str) -> list[str]:
        """Return the distinct values of `column`, in order of appearance."""
        return list(self.rows[column].unique())

    def select_rows(self, mask: pd.Series[bool]) -> MetricsTable:
        return replace(self, rows=self.rows[mask])

    def filter_rows(self, **column_values: object) -> MetricsTable:
        return replace(self, rows=filter_rows(self.rows, **column_values))

    def group_by(self, *columns: str) -> Iterator[tuple[tuple[str, ...], MetricsTable]]:
        for key, rows in self.rows.groupby(list(columns), sort=False):
            yield tuple(map(str, key)), replace(self, rows=rows)

    def build_measurements(self, **column_values: object) -> dict[str, Measurement]:
        """Return one task's measurements by metric name. `column_values` selects the task if there are several."""
        task = self.filter_rows(**column_values)
        numbers = dict(zip(task.rows.metric, task.rows[_NUMERIC_COLUMNS].to_numpy(float).tolist(), strict=True))
        measurements = {}
        for name, row in numbers.items():
            metric = task.benchmark.get_metric(name)
            if metric.ideal_from in numbers:
                metric = replace(metric, ideal=numbers[metric.ideal_from][0])
            measurements[name] = Measurement(metric, *row)
        return measurements
