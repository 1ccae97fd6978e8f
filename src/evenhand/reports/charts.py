"""The theme of all charts, and the chart of values with confidence intervals."""

import re
from collections.abc import Sequence

import altair as alt
import pandas as pd
from pydantic import JsonValue

from evenhand.benchmarks.base import Metric
from evenhand.reports.document import Figure
from evenhand.reports.formatting import format_heading
from evenhand.utils.progress import escape_control_characters

COLORS = ["#2b6cb0", "#dd6b20", "#2f855a", "#9f3fa5", "#b7950b", "#4a5568", "#c53030", "#0e9aa7", "#7b4b2a", "#e377c2"]
GRAY = "#8a94a3"
DASH_PATTERN = [4, 3]
_THEME: JsonValue = {
    "aria": False,
    "view": {"stroke": None},
    "range": {"category": [*COLORS]},
    "axis": {
        "labelFontSize": 12,
        "titleFontSize": 12,
        "titleFontWeight": "normal",
        "gridColor": "#edf0f4",
        "labelLimit": 260,
    },
    "legend": {
        "labelFontSize": 12,
        "titleFontSize": 12,
        "orient": "top",
        "labelLimit": 300,
        "columns": 7,
        "symbolOpacity": 1,
    },
    "header": {"labelFontSize": 13, "labelFontWeight": "bold"},
    "title": {"fontSize": 13, "anchor": "start", "frame": "group"},
}


def build_figure(name: str, chart: alt.TopLevelMixin, caption: str) -> Figure:
    with alt.data_transformers.enable(max_rows=None):
        spec = {key: _escape_strings(value) for key, value in chart.to_dict(validate=False).items()}
    return Figure(re.sub(r"\W+", "-", name)[:80], spec | {"config": _THEME}, caption)


def _escape_strings(value: JsonValue) -> JsonValue:
    """Escape control characters recursively. XML forbids most of them, and the renderer aborts the process on one."""
    match value:
        case str():
            return escape_control_characters(value)
        case list():
            return list(map(_escape_strings, value))
        case dict():
            return {key: _escape_strings(child) for key, child in value.items()}
    return value


def build_color_encoding(field: str, domain: Sequence[str]) -> alt.Color:
    legend = alt.Legend() if len(domain) > 1 else None
    return alt.Color(f"{field}:N", title=None, scale=alt.Scale(domain=list(domain)), legend=legend)


def build_reference_rule(table: pd.DataFrame | None = None) -> alt.Chart:
    """Return a dashed line, for the caller to encode. Without `table`, it uses the data of its parent chart."""
    chart = alt.Chart() if table is None else alt.Chart(table)
    rule: alt.Chart = chart.mark_rule(color=GRAY, strokeDash=DASH_PATTERN)
    return rule


def build_interval_chart(metrics: pd.DataFrame, metric_name: str, metric: Metric, shows_labels: bool) -> alt.LayerChart:
    """Plot one metric's values and intervals. `metrics` also has the columns `label` (y axis) and `series` (color)."""
    metrics = metrics[["metric", "value", "low", "high", "label", "series"]]
    rows = metrics[metrics.metric == metric_name]
    labels, series_names = list(rows.label.unique()), list(rows.series.unique())
    y_axis = alt.Axis(labels=shows_labels, ticks=False, grid=len(series_names) == 1)
    base_chart = alt.Chart(rows).encode(
        y=alt.Y("label:N", sort=labels, title=None, axis=y_axis),
        yOffset=alt.YOffset("series:N", sort=series_names),
        color=build_color_encoding("series", series_names),
    )
    x = alt.X("low:Q", title=None, scale=alt.Scale(zero=False, padding=8), axis=alt.Axis(tickCount=5))
    layers = [
        base_chart.mark_rule(strokeWidth=2).encode(x=x, x2="high:Q"),
        base_chart.mark_circle(size=60, opacity=1).encode(x="value:Q"),
    ]
    row_height = 12 * len(series_names) + 12
    if metric.ideal_from:
        ideals = alt.Chart(metrics[metrics.metric == metric.ideal_from].drop_duplicates("label"))
        ticks = ideals.mark_tick(color=GRAY, strokeDash=DASH_PATTERN, thickness=1.5, size=row_height - 2)
        layers.append(ticks.encode(x="value:Q", y=alt.Y("label:N", sort=labels)))
    elif metric.ideal is not None:
        layers.append(build_reference_rule(pd.DataFrame({"value": [metric.ideal]})).encode(x="value:Q"))
    return alt.LayerChart(
        layer=layers, title=format_heading(metric), width=190, height=max(len(labels) * row_height, 40)
    )
