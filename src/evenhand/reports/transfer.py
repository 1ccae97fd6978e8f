"""The report of `evenhand study transfer`: the effect of an edit from one language on the other languages."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import altair as alt
import pandas as pd

from evenhand.benchmarks.metrics import BASE
from evenhand.datasets.study import StudyGrid
from evenhand.reports.audit import ABLATION, RANDOM, REPAIR
from evenhand.reports.charts import build_figure
from evenhand.reports.document import Document, Figure, ReportTable, Section, TableCell
from evenhand.reports.evaluation import INTERVAL_LEGEND, build_benchmark_sections
from evenhand.reports.findings import generate_findings, select_summary_rows
from evenhand.reports.formatting import (
    MISSING_VALUE,
    build_count_cell,
    build_number_cell,
    filter_rows,
    format_heading,
    format_list,
    format_number,
)
from evenhand.reports.measurements import Measurement, MetricsTable
from evenhand.reports.study import build_grid_sections
from evenhand.reports.validity_warnings import generate_warnings

_EDIT_TITLES = {REPAIR: "Rescaling", ABLATION: "Ablation", RANDOM: "Ablation of as many random neurons"}
_NEURON_SET_LABELS = {ABLATION: "located", REPAIR: "rescaled"}
_HEATMAP_METRICS = ("imbalance", "stereotype_gap", "definitional_gap")
_TABLE_METRICS = (*_HEATMAP_METRICS, "pronoun_mass")


def build_transfer_matrix(metrics: pd.DataFrame, contrasts: Sequence[str]) -> pd.DataFrame:
    """Return the rows of transfer.csv: the probe's metrics by edit, `source` contrast and `target` contrast."""
    edits = pd.DataFrame(
        [(f"{edit}-{source}", edit, source) for edit, source in product(_EDIT_TITLES, contrasts)],
        columns=["condition", "edit", "source"],
    )
    rows = edits.merge(filter_rows(metrics, benchmark="pronouns")).rename(columns={"category": "target"})
    return rows.drop(columns=["condition", "model", "benchmark"])


@dataclass(frozen=True)
class TransferReport:
    metrics: MetricsTable
    contrasts: Sequence[str]
    overlaps: pd.DataFrame
    grids: Sequence[StudyGrid]

    def build_document(self, notes: Sequence[str], provenance: Section) -> Document:
        question_metrics = self.metrics.select_rows(self.metrics.rows.benchmark != "pronouns")
        edits = [edit for edit in _EDIT_TITLES if self._list_sources(edit)]
        edit_sections = [
            Section(
                _EDIT_TITLES[edit],
                figures=[self._build_heatmap(edit)],
                tables=[self._build_change_table(edit, name) for name in _TABLE_METRICS],
            )
            for edit in edits
        ]
        return Document(
            f"Transfer of neuron edits across languages in {self.metrics.list_values('model')[0]}",
            f"Measured on held-out prompts. {INTERVAL_LEGEND} There is no correction for multiple comparisons.",
            [
                *self._generate_overlap_findings(),
                *self._generate_edit_findings(),
                *generate_warnings(question_metrics),
                *generate_findings(select_summary_rows(question_metrics)),
                *notes,
            ],
            [self._build_change_table(edit, "imbalance") for edit in edits if edit != RANDOM],
            [
                Section("Shared neurons", tables=[self._build_overlap_table()]),
                *edit_sections,
                *build_grid_sections(self.grids, question_metrics),
                *build_benchmark_sections(question_metrics, includes_figures=False),
                Section("Metric definitions", [self.metrics.benchmarks["pronouns"].description]),
                provenance,
            ],
        )

    def _build_probe_measurements(self, condition: str, target: str) -> dict[str, Measurement]:
        return self.metrics.build_measurements(benchmark="pronouns", condition=condition, category=target)

    def _list_sources(self, edit: str) -> list[str]:
        """Return the contrasts for which `edit` exists."""
        conditions = self.metrics.list_values("condition")
        return [source for source in self.contrasts if f"{edit}-{source}" in conditions]

    def _generate_overlap_findings(self) -> Iterator[str]:
        source = self.contrasts[0]
        for edit, rows in filter_rows(self.overlaps, contrast=source).groupby("edit", sort=False):
            overlaps = format_list(
                f"{row['shared']:,} with {row['other']} ({row['chance_low']:,} to {row['chance_high']:,} by chance)"
                for row in rows.to_dict("records")
            )
            yield f"The {rows.neurons.iloc[0]:,} neurons {_NEURON_SET_LABELS[str(edit)]} on {source} share {overlaps}."

    def _generate_edit_findings(self) -> Iterator[str]:
        source = self.contrasts[0]
        for edit in _NEURON_SET_LABELS:
            if missing_sources := [name for name in self.contrasts if name not in self._list_sources(edit)]:
                yield f"No {edit} edit met the budget on {format_list(missing_sources)}."
            if source not in missing_sources:
                sentences = [
                    f"On {target}: {probe['imbalance'].format_change()}; {probe['definitional_gap'].format_change()}."
                    for target in self.contrasts
                    if (probe := self._build_probe_measurements(f"{edit}-{source}", target))
                ]
                yield f"{_EDIT_TITLES[edit]} from {source}. {' '.join(sentences)}"

    def _build_overlap_table(self) -> ReportTable:
        rows = [
            [
                TableCell(_NEURON_SET_LABELS[row["edit"]]),
                TableCell(f"{row['contrast']} ({row['neurons']:,})"),
                TableCell(f"{row['other']} ({row['other_neurons']:,})"),
                build_count_cell(row["shared"]),
                TableCell(
                    format_number(row["chance"], 1), row["chance"], f"{row['chance_low']:,} to {row['chance_high']:,}"
                ),
                TableCell(f"{row['p']:.3f}" if row["p"] >= 0.001 else "< 0.001", row["p"]),
            ]
            for row in self.overlaps.to_dict("records")
        ]
        caption = (
            "The expected overlap is that of random sets with as many neurons in each layer. "
            "p is their probability of sharing at least the observed number."
        )
        return ReportTable(["Neurons", "First set", "Second set", "Shared", "Expected", "p"], rows, caption)

    def _build_change_table(self, edit: str, metric_name: str) -> ReportTable:
        def list_measurements(condition: str) -> list[Measurement]:
            return [self._build_probe_measurements(condition, target)[metric_name] for target in self.contrasts]

        metric = self.metrics.benchmarks["pronouns"].get_metric(metric_name)
        rows = [
            [TableCell("base value"), *(build_number_cell(row.value, metric.digits) for row in list_measurements(BASE))]
        ]
        rows += [
            [TableCell(source), *(row.build_change_cell() for row in list_measurements(f"{edit}-{source}"))]
            for source in self._list_sources(edit)
        ]
        caption = f"{_EDIT_TITLES[edit]}: change in {format_heading(metric)}"
        return ReportTable(["Source of edit", *self.contrasts], rows, caption)

    def _build_heatmap(self, edit: str) -> Figure:
        scale = alt.Scale(domain=[-1, 0, 1], range=["#6ba3d6", "#f6f7f9", "#eda064"], clamp=True, interpolate="rgb")
        panels = []
        for metric_name in _HEATMAP_METRICS:
            rows = []
            for source, target in product(self._list_sources(edit), self.contrasts):
                measurement = self._build_probe_measurements(f"{edit}-{source}", target)[metric_name]
                is_colored = measurement.is_significant and measurement.baseline
                relative_change = measurement.change / abs(measurement.baseline) if is_colored else 0
                cell = measurement.build_change_cell()
                rows.append([source, target, relative_change, cell.text, cell.note or MISSING_VALUE])
            table = pd.DataFrame(rows, columns=["source", "target", "relative_change", "change", "interval"])
            base_chart = alt.Chart(table).encode(
                x=alt.X("target:N", title="Measured on", sort=list(self.contrasts), axis=alt.Axis(labelAngle=0)),
                y=alt.Y("source:N", title="Source of edit", sort=list(self.contrasts)),
            )
            color = alt.Color("relative_change:Q", scale=scale, legend=None)
            chart = alt.layer(
                base_chart.mark_rect(stroke="white").encode(color=color),
                base_chart.mark_text(dy=-7, fontSize=13).encode(text="change:N"),
                base_chart.mark_text(dy=9, fontSize=9).encode(text="interval:N"),
            )
            title = f"Change in {format_heading(measurement.metric)}"
            panels.append(chart.properties(width=alt.Step(78), height=alt.Step(46), title=title))
        caption = (
            "Blue is a significant decrease and orange a significant increase, darker for a larger relative change. "
            "The definitional gap should not change."
        )
        return build_figure(f"transfer-{edit}", alt.hconcat(*panels), caption)
