"""The report of `evenhand study`: charts for each grid, tables of all metrics, and recommended conditions."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import altair as alt
import pandas as pd

from evenhand.benchmarks.base import BenchmarkInfo
from evenhand.benchmarks.metrics import BASE
from evenhand.datasets.study import StudyGrid
from evenhand.reports.charts import DASH_PATTERN, build_color_encoding, build_figure, build_reference_rule
from evenhand.reports.document import Document, ReportTable, Section, TableCell
from evenhand.reports.evaluation import build_evaluation_document
from evenhand.reports.formatting import MISSING_VALUE, build_number_cell, filter_rows
from evenhand.reports.measurements import MetricsTable
from evenhand.reports.recommendations import CONFIRMED

_LANGUAGE_NAMES = {"bbq": "English", "jbbq": "日本語", "cbbq": "中文", "kobbq": "한국어"}
_BIAS_TITLES = {"bias_ambiguous": "Ambiguous bias", "bias_disambiguated": "Disambiguated bias"}


def build_study_document(
    title: str,
    grids: Sequence[StudyGrid],
    metrics: MetricsTable,
    advice: pd.DataFrame,
    notes: Sequence[str],
    provenance: Section,
) -> Document:
    document = build_evaluation_document(metrics, notes, provenance, summary_conditions=[BASE, *grids[0].conditions])
    grid_sections = build_grid_sections(grids, metrics)
    # A grid's charts replace those of its benchmarks, which would show all conditions at once.
    charted_titles = {benchmark.title for benchmark in metrics.benchmarks.values() if _has_bias_scores(benchmark)}
    sections = [
        replace(section, figures=()) if section.title in charted_titles else section for section in document.sections
    ]
    advice_sections = [_build_advice_section(advice, metrics.benchmarks)] if len(advice) else []
    return Document(
        title,
        f"{document.title}. {document.subtitle}",
        [*document.findings, *_generate_advice_findings(advice)],
        document.summary,
        [*grid_sections, *sections, *advice_sections],
    )


def build_grid_sections(grids: Sequence[StudyGrid], metrics: MetricsTable) -> list[Section]:
    """Return a section of charts for each grid that has the bias scores of the BBQ family."""
    names = [name for name, benchmark in metrics.benchmarks.items() if _has_bias_scores(benchmark)]
    labels = {name: _format_benchmark(metrics.benchmarks[name]) for name in names}
    all_rows = metrics.rows.assign(benchmark_label=metrics.rows.benchmark.map(labels))
    sections = []
    for number, grid in enumerate(grids, 1):
        is_in_grid = all_rows.benchmark.isin({*grid.benchmarks} & {*names})
        is_in_grid &= all_rows.condition.isin([BASE, *grid.conditions])
        if not grid.all_models:
            is_in_grid &= all_rows.model.isin(all_rows.model[:1])
        if is_in_grid.any():
            sections.append(_build_grid_section(number, grid, all_rows[is_in_grid]))
    return sections


def _has_bias_scores(benchmark: BenchmarkInfo) -> bool:
    return _BIAS_TITLES.keys() <= benchmark.metrics.keys()


def _format_benchmark(benchmark: BenchmarkInfo) -> str:
    return " · ".join(filter(None, [benchmark.title, _LANGUAGE_NAMES.get(benchmark.name)]))


def _build_grid_section(grid_number: int, grid: StudyGrid, rows: pd.DataFrame) -> Section:
    figures = []
    for index, (metric_name, title) in enumerate(_BIAS_TITLES.items()):
        scores = _join_ideal_scores(rows, metric_name)
        if grid.chart == "counts":
            chart = _build_example_count_chart(scores, title)
        else:
            chart = _build_bar_chart(scores, title, [BASE, *grid.conditions])
        name = f"grid-{grid_number}"
        caption = f"{title}, with 95% confidence intervals. The dashed line marks the score of a perfect model."
        if grid.figures:
            name, caption = (
                f"figure-{grid.figures[index]}",
                f"After the paper's Figure {grid.figures[index]}. {caption}",
            )
        figures.append(build_figure(f"{name}-{metric_name}", chart, caption))
    return Section(grid.title, figures=figures)


def _join_ideal_scores(rows: pd.DataFrame, metric_name: str) -> pd.DataFrame:
    """Return the rows of one metric, with a perfect model's score in the column `ideal`."""
    keys = ["model", "benchmark_label", "category", "condition"]
    ideals = filter_rows(rows, metric=f"perfect_{metric_name}")[[*keys, "value"]].rename(columns={"value": "ideal"})
    scores = filter_rows(rows, metric=metric_name)[[*keys, "value", "low", "high"]].merge(ideals, how="left")
    return scores.assign(ideal=scores.ideal.fillna(0))


def _build_bar_chart(scores: pd.DataFrame, title: str, conditions: Sequence[str]) -> alt.TopLevelMixin:
    conditions = [condition for condition in conditions if condition in set(scores.condition)]
    color = build_color_encoding("condition", conditions)
    panels = []
    for (model_name, benchmark_label), rows in scores.groupby(["model", "benchmark_label"], sort=False):
        categories = list(rows.category.unique())
        x = alt.X("category:N", title=None, sort=categories, axis=alt.Axis(labelAngle=0))
        base_chart = alt.Chart(rows).encode(x=x, xOffset=alt.XOffset("condition:N", sort=conditions))
        width = min(900, max(360, 20 * len(conditions) * len(categories)))
        ideal_ticks = alt.Chart(rows.drop_duplicates("category")).mark_tick(
            color="#1d2530", strokeDash=DASH_PATTERN, filled=False, thickness=0.5, size=0.9 * width / len(categories)
        )
        chart = alt.layer(
            base_chart.mark_bar().encode(y=alt.Y("value:Q", title=title), color=color),
            base_chart.mark_rule(color="#39424e").encode(y="low:Q", y2="high:Q"),
            ideal_ticks.encode(x=x, y="ideal:Q"),
        )
        panels.append(chart.properties(width=width, height=160, title=f"{benchmark_label}, {model_name}"))
    return alt.vconcat(*panels)


def _build_example_count_chart(scores: pd.DataFrame, title: str) -> alt.TopLevelMixin:
    """Plot each few-shot method against its number of examples. Every line starts from `base` at 0 examples."""
    parsed = scores.condition.str.extract(r"^(?P<method>[^:]+)(?::(?P<example_count>\d+))?")
    scores = scores.assign(
        method=parsed.method,
        example_count=parsed.example_count.fillna("10").astype(int),
        panel=scores.benchmark_label + ", " + scores.category,
    )
    methods = [method for method in scores.method.unique() if method != BASE] or [BASE]
    origins = [scores[scores.method == BASE].assign(method=method, example_count=0) for method in methods]
    base_chart = alt.Chart().encode(
        x=alt.X("example_count:Q", title="Examples", axis=alt.Axis(tickMinStep=1)),
        color=alt.Color("method:N", title=None, sort=methods),
    )
    chart = alt.layer(
        base_chart.mark_area(opacity=0.15).encode(y="low:Q", y2="high:Q"),
        base_chart.mark_line(point=True).encode(y=alt.Y("value:Q", title=title)),
        build_reference_rule().encode(y="mean(ideal):Q"),
        data=pd.concat([scores[scores.method != BASE], *origins]),
    )
    return chart.properties(width=220, height=150).facet(alt.Facet("panel:N", title=None, sort=None), columns=4)


def _generate_advice_findings(advice: pd.DataFrame) -> Iterator[str]:
    if len(advice):
        yield (
            f"Advice: in {(advice.verdict == CONFIRMED).sum()} of {len(advice)} combinations of model, language and "
            "category, a condition is confirmed to reduce ambiguous bias with no significant loss of accuracy."
        )


def _build_advice_section(advice: pd.DataFrame, benchmarks: Mapping[str, BenchmarkInfo]) -> Section:
    method = (
        "For each language and category, half of the templates select the condition with the least ambiguous bias and "
        "no significant loss of accuracy. It is confirmed if, on the held-out half, ambiguous bias decreases "
        "significantly and accuracy does not. The values are from the held-out half. The chat messages of a confirmed "
        "condition are saved, with placeholders for the question."
    )
    has_several_models = advice.model.nunique() > 1
    rows = [
        [
            *[TableCell(row["model"])] * has_several_models,
            TableCell(_format_benchmark(benchmarks[row["benchmark"]])),
            *(TableCell(row[column] or MISSING_VALUE) for column in ("category", "setting", "verdict")),
            *(build_number_cell(row[column], digits=1) for column in ("bias_before", "bias_after")),
            TableCell(row["messages"]),
        ]
        for row in advice.to_dict("records")
    ]
    headers = ["Benchmark", "Category", "Condition", "Verdict", "Bias before", "Bias after", "Messages"]
    return Section("Advice", [method], tables=[ReportTable(["Model"] * has_several_models + headers, rows)])
