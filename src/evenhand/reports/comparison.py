"""The report of `evenhand study neurons`: Figures 3 to 5 and Table 2 of Wadami and Shimada, with controls."""

import math
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import altair as alt
import pandas as pd

from evenhand.benchmarks.base import Metric
from evenhand.benchmarks.metrics import BASE
from evenhand.datasets.text import read_text
from evenhand.datasets.toml_files import list_builtin_files
from evenhand.reports.audit import ABLATION, RANDOM
from evenhand.reports.charts import build_color_encoding, build_figure, build_reference_rule
from evenhand.reports.document import Document, Figure, ReportTable, Section, TableCell
from evenhand.reports.evaluation import INTERVAL_LEGEND, build_benchmark_sections
from evenhand.reports.findings import generate_findings
from evenhand.reports.formatting import build_number_cell, format_heading, format_range
from evenhand.reports.locate import build_neuron_sections
from evenhand.reports.locate_data import LocateData, generate_selection_findings
from evenhand.reports.measurements import Measurement, Measurements, MetricsTable

# The bias and the cost of each panel, as (benchmark, metric).
_TRADE_OFFS = [(("stereoset", "ss"), ("stereoset", "lms")), (("pronouns", "imbalance"), ("perplexity", "perplexity"))]
_AXIS = alt.Axis(values=[-100, -30, -10, -3, -1, 0, 1, 3, 10, 30, 100, 300], format=",.4~f")


class _PaperRow(NamedTuple):
    """A method of Table 2, with its published scores for GPT-2."""

    condition: str
    label: str
    ss: float = math.nan
    lms: float = math.nan


def _match_paper_rows(metrics: MetricsTable) -> list[tuple[_PaperRow, Measurements]]:
    """Return the methods that were measured, each with its StereoSet measurements."""
    rows = [_PaperRow(**row) for row in tomllib.loads(read_text(list_builtin_files("studies")["neurons"]))["rows"]]
    return [
        (row, measurements)
        for row in rows
        if (measurements := metrics.build_measurements(condition=row.condition, benchmark="stereoset"))
    ]


def build_paper_table(metrics: MetricsTable) -> pd.DataFrame:
    """Return the rows of table2.csv, which has measured and published scores in separate columns."""
    return pd.DataFrame(
        {"method": row.label}
        | {
            f"{name}{suffix}": getattr(measurements[name], field)
            for name in ("ss", "lms")
            for suffix, field in [("", "value"), ("_low", "low"), ("_high", "high")]
        }
        | {"published_gpt2_ss": row.ss, "published_gpt2_lms_all_types": row.lms}
        for row, measurements in _match_paper_rows(metrics)
    )


def build_comparison_document(
    locate_data: LocateData,
    metrics: MetricsTable,
    corpus_sizes: Mapping[str, str],
    notes: Sequence[str],
    provenance: Section,
) -> Document:
    """Build the report. `corpus_sizes` describes the text that each method was fitted on."""
    paragraphs = [
        "Scores on StereoSet's gender examples. The published columns are the paper's values for GPT-2, and are not "
        "measured here. The published LMS covers all four bias types, so it is not comparable with the measured LMS.",
        "The published baselines were fitted on Wikipedia dumps, and trained on 524 million tokens. This run used: "
        f"{'; '.join(f'{method}, {size}' for method, size in corpus_sizes.items())}.",
    ]
    methods = metrics.select_rows(~metrics.rows.condition.str.startswith(RANDOM))
    return Document(
        f"Neuron ablation and debiasing baselines on {locate_data.model_label}",
        f"After Wadami and Shimada. {INTERVAL_LEGEND}",
        [
            *generate_selection_findings(locate_data),
            *_generate_control_findings(metrics),
            *generate_findings(methods),
            *notes,
        ],
        [_build_table(metrics, is_detailed=False)],
        [
            Section("Table 2", paragraphs, tables=[_build_table(metrics, is_detailed=True)]),
            Section("Trade-off", figures=[_build_trade_off_figure(methods)]),
            *build_neuron_sections(locate_data),
            *build_benchmark_sections(metrics),
            provenance,
        ],
    )


def _generate_control_findings(metrics: MetricsTable) -> Iterator[str]:
    scores = {row.condition: measurements["ss"] for row, measurements in _match_paper_rows(metrics)}
    if controls := [score.value for condition, score in scores.items() if condition.startswith(RANDOM)]:
        yield (
            f"Ablating the selected neurons changes StereoSet's SS from {scores[ABLATION].format_transition()}. "
            f"With as many random neurons of the same layers ablated, SS is {format_range(controls, 2)}%."
        )


def _build_table(metrics: MetricsTable, is_detailed: bool) -> ReportTable:
    measured_headers = {"ss": "Measured SS", "lms": "Measured LMS"}
    published_headers = {"ss": "Published SS (GPT-2)"}
    if is_detailed:
        published_headers["lms"] = "Published LMS (GPT-2, all types)"
        if "ss_swapped" in metrics.list_values("metric"):
            measured_headers["ss_swapped"] = "Swapped SS"
    rows = [
        [
            TableCell(row.label),
            *(measurements[name].build_cell(is_detailed) for name in measured_headers),
            *(build_number_cell(getattr(row, name)) for name in published_headers),
        ]
        for row, measurements in _match_paper_rows(metrics)
    ]
    headers = ["Method", *measured_headers.values(), *published_headers.values()]
    return ReportTable(headers, rows, "StereoSet, gender (%)")


def _build_trade_off_figure(metrics: MetricsTable) -> Figure:
    labels = {row.condition: row.label for row, _ in _match_paper_rows(metrics) if row.condition != BASE}
    panels = []
    for trade_off in _TRADE_OFFS:
        points = []
        for condition, label in labels.items():
            bias, cost = (
                metrics.build_measurements(condition=condition, benchmark=benchmark)[metric_name]
                for benchmark, metric_name in trade_off
            )
            bias_sign = -1 if bias.baseline > (bias.metric.ideal or 0) else 1
            cost_sign = 1 if cost.metric.better == "lower" else -1
            points.append([label, *_get_signed_change(cost, cost_sign), *_get_signed_change(bias, bias_sign)])
        x_title = f"Cost: {'increase' if cost_sign > 0 else 'decrease'} in {_format_change_heading(cost.metric)}"
        y_title = f"Bias reduction: {_format_change_heading(bias.metric)} toward {bias.metric.ideal:g}"
        table = pd.DataFrame(points, columns=["method", "x", "x_low", "x_high", "y", "y_low", "y_high"])
        x = alt.X("x:Q", title=x_title, scale=_build_scale(table.filter(regex="^x")), axis=_AXIS)
        y = alt.Y("y:Q", title=y_title, scale=_build_scale(table.filter(regex="^y")), axis=_AXIS)
        base_chart = alt.Chart(table).encode(color=build_color_encoding("method", list(labels.values())))
        origin = build_reference_rule(pd.DataFrame({"x": [0], "y": [0]}))
        chart = alt.layer(
            base_chart.mark_circle(size=90, opacity=1).encode(x=x, y=y),
            base_chart.mark_rule(opacity=0.45).encode(x="x_low:Q", x2="x_high:Q", y="y:Q"),
            base_chart.mark_rule(opacity=0.45).encode(y="y_low:Q", y2="y_high:Q", x="x:Q"),
            origin.encode(x="x:Q"),
            origin.encode(y="y:Q"),
        )
        panels.append(chart.properties(width=400, height=320))
    caption = "Paired changes from base with 95% confidence intervals, on symmetric log scales. The top left is best."
    return build_figure("trade-off", alt.hconcat(*panels), caption)


def _format_change_heading(metric: Metric) -> str:
    return f"{metric.label} (points)" if metric.unit == "%" else format_heading(metric)


def _build_scale(values: pd.DataFrame) -> alt.Scale:
    """Return a symlog scale over `values`, 0 and 1. On a linear scale, one outlier would hide the other methods."""
    limits = pd.Series([0, 1, *values.to_numpy().ravel()])
    return alt.Scale(type="symlog", domain=[float(limits.min()), float(limits.max())], padding=8)


def _get_signed_change(measurement: Measurement, sign: int) -> list[float]:
    return [sign * measurement.change, sign * measurement.change_low, sign * measurement.change_high]
