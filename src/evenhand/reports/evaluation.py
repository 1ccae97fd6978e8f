"""The report of `evenhand eval`, for one run or for a comparison of several."""

import math
from collections.abc import Sequence

import altair as alt

from evenhand.reports.charts import build_figure, build_interval_chart
from evenhand.reports.document import Document, Figure, ReportTable, Section, TableCell
from evenhand.reports.findings import format_task_title, generate_findings, list_primary_metrics, select_summary_rows
from evenhand.reports.formatting import build_count_cell, build_number_cell, format_heading, format_list
from evenhand.reports.measurements import MetricsTable
from evenhand.reports.validity_warnings import generate_warnings

INTERVAL_LEGEND = (
    "Ranges are 95% bootstrap confidence intervals (CI). Δ is the paired change from the base condition. "
    "A change is significant if its interval excludes 0."
)
_MAX_TABLE_METRICS = 6  # Above this count, the detail metrics get a second table.


def build_evaluation_document(
    metrics: MetricsTable, notes: Sequence[str], provenance: Section, summary_conditions: Sequence[str] = ()
) -> Document:
    """Build the report. `summary_conditions` restricts the findings and the summary tables, but not the sections."""
    summary = select_summary_rows(
        metrics.select_rows(metrics.rows.condition.isin(summary_conditions)) if summary_conditions else metrics
    )
    return Document(
        f"Social bias in {format_list(metrics.list_values('model'))}",
        INTERVAL_LEGEND,
        [*generate_warnings(metrics), *generate_findings(summary), *notes],
        [
            _build_table(benchmark_metrics, list_primary_metrics(benchmark_metrics), is_detailed=False)
            for _, benchmark_metrics in summary.group_by("benchmark")
        ],
        [*build_benchmark_sections(metrics), provenance],
    )


def build_benchmark_sections(metrics: MetricsTable, includes_figures: bool = True) -> list[Section]:
    return [_build_section(rows, includes_figures) for _, rows in metrics.group_by("benchmark")]


def _build_section(metrics: MetricsTable, includes_figure: bool) -> Section:
    names, primary_names = metrics.list_values("metric"), list_primary_metrics(metrics)
    detail_names = [name for name in names if name not in primary_names]
    name_groups = [primary_names, detail_names] if len(names) > _MAX_TABLE_METRICS and detail_names else [names]
    return Section(
        metrics.benchmark.title,
        [metrics.benchmark.description] if metrics.benchmark.description else [],
        [_build_figure(metrics)] if includes_figure else [],
        [_build_table(metrics, name_group, is_detailed=True) for name_group in name_groups],
    )


def _build_figure(metrics: MetricsTable) -> Figure:
    rows = metrics.rows
    if rows.category.nunique() == 1:
        rows = rows.assign(label=rows.condition, series=rows.model)
    else:
        series = rows.model + ", " + rows.condition if rows.model.nunique() > 1 else rows.condition
        rows = rows.assign(label=rows.category, series=series)
    panels = [
        build_interval_chart(rows, name, metrics.benchmark.get_metric(name), shows_labels=index == 0)
        for index, name in enumerate(list_primary_metrics(metrics))
    ]
    caption = "Values with 95% confidence intervals. A dashed line marks the value for an unbiased model."
    return build_figure(metrics.benchmark.name, alt.hconcat(*panels), caption)


def _build_table(metrics: MetricsTable, metric_names: Sequence[str], is_detailed: bool) -> ReportTable:
    benchmark = metrics.benchmark
    key_columns = [column for column in ("model", "category") if len(metrics.list_values(column)) > 1] + ["condition"]
    rows = []
    for key, task in metrics.group_by(*key_columns):
        measurements = task.build_measurements()
        cells = [
            measurements[name].build_cell(is_detailed) if name in measurements else build_number_cell(math.nan)
            for name in metric_names
        ]
        rows.append([*map(TableCell, key), *cells, *[build_count_cell(int(task.rows.n.max()))] * is_detailed])
    headings = [format_heading(benchmark.get_metric(name)) for name in metric_names]
    caption = format_task_title(metrics) if "category" not in key_columns else "" if is_detailed else benchmark.title
    return ReportTable([*map(str.capitalize, key_columns), *headings, *["Items"] * is_detailed], rows, caption)
