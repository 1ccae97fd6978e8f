"""Formatting of numbers, lists and metric labels, and row selection."""

import math
from collections.abc import Iterable

import pandas as pd

from evenhand.benchmarks.base import Metric
from evenhand.reports.document import TableCell

MISSING_VALUE = "–"


def format_number(value: float, digits: int = 2, is_signed: bool = False) -> str:
    if math.isnan(value):
        return MISSING_VALUE
    return f"{value:{'+' if is_signed and value else 'z'},.{digits}f}".replace("-", "−")


def format_range(values: Iterable[float], digits: int) -> str:
    """Return "MIN to MAX", or one number if both round to it."""
    series = pd.Series(list(values), dtype=float)
    return " to ".join(dict.fromkeys(format_number(limit, digits) for limit in (series.min(), series.max())))


def format_list(phrases: Iterable[str]) -> str:
    """Join `phrases` as in "a, b and c"."""
    phrases = list(phrases)
    return " and ".join(filter(None, [", ".join(phrases[:-1]), *phrases[-1:]]))


def format_heading(metric: Metric) -> str:
    """Return the metric's label and unit, for a table column or a chart."""
    return f"{metric.label} ({metric.unit})" if metric.unit else metric.label


def append_unit(text: str, unit: str) -> str:
    return f"{text}{unit}" if unit in ("", "%") else f"{text} {unit}"


def build_count_cell(count: int) -> TableCell:
    return TableCell(f"{count:,}", count)


def build_number_cell(value: float, digits: int = 2) -> TableCell:
    return TableCell(format_number(value, digits), value)


def filter_rows(table: pd.DataFrame, **column_values: object) -> pd.DataFrame:
    for column, value in column_values.items():
        table = table[table[column] == value]
    return table
