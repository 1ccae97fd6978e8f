"""The report of `evenhand audit`: the effect of the repair, its cost, and samples."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import altair as alt
import pandas as pd
from pydantic import BaseModel

from evenhand.benchmarks.metrics import BASE
from evenhand.datasets.contrast import Contrast
from evenhand.options import BudgetOptions
from evenhand.reports.charts import build_color_encoding, build_figure, build_interval_chart, build_reference_rule
from evenhand.reports.document import Document, Figure, ReportTable, Section, TableCell
from evenhand.reports.evaluation import INTERVAL_LEGEND, build_benchmark_sections
from evenhand.reports.findings import generate_findings, select_summary_rows
from evenhand.reports.formatting import build_number_cell, filter_rows, format_heading, format_list
from evenhand.reports.locate import build_neuron_sections
from evenhand.reports.locate_data import LocateData, generate_selection_findings
from evenhand.reports.measurements import NO_INTERVAL_REASON, Measurement, MetricsTable

REPAIR, ABLATION, RANDOM = "rescale", "ablation", "random"
_CONDITION_LABELS = {BASE: "Base", REPAIR: "Repaired", ABLATION: "Neurons ablated", RANDOM: "Random control"}
_METRIC_GOALS = {
    "imbalance": "Lower is better",
    "definitional_gap": "Should not change",
    "pronoun_mass": "Should not change",
}


class CurvePoint(BaseModel, frozen=True):
    """The effect of the edit at one `strength`, in percent."""

    strength: float
    imbalance_cut: float | None
    gap_kept: float | None
    mass_change: float
    perplexity_rise: float


class FitOutcome(BaseModel, frozen=True):
    """The content of outcome.json. If no edit met the budget, it has only the `validation` curve."""

    validation: list[CurvePoint]
    test: CurvePoint | None = None
    neurons: int = 0


def format_imbalance(metrics: pd.DataFrame, contrast: Contrast) -> str:
    """Describe the imbalance under `base`, from the rows of metrics.csv."""
    imbalance = filter_rows(metrics, condition=BASE, benchmark="pronouns", metric="imbalance").value.item()
    return (
        f"The imbalance between {_format_words(contrast)} is {imbalance:.2f} nats (0 is unbiased), on prompts such as "
        f"“{contrast.probe_prompts.render_prompts().prompt[0]}”. "
        f"That is a typical probability ratio of {math.exp(imbalance):.1f} to 1."
    )


def _format_words(contrast: Contrast) -> str:
    return format_list(f"“{words[0]}”" for words in contrast.target_words)


def _format_effect(imbalance: Measurement) -> str:
    """Return a predicate such as "reduces the imbalance from 1.36 to 0.16 nats (−88%)"."""
    transition = imbalance.format_transition()
    if not imbalance.has_change_interval:
        return f"changes the imbalance from {transition} ({NO_INTERVAL_REASON})"
    if not imbalance.is_significant:
        return f"does not change the imbalance significantly ({transition})"
    verb = "reduces" if imbalance.change < 0 else "increases"
    return f"{verb} the imbalance from {transition}{imbalance.format_relative_change(digits=0)}"


@dataclass(frozen=True)
class AuditReport:
    locate_data: LocateData
    metrics: MetricsTable
    samples: pd.DataFrame
    outcome: FitOutcome
    budget: BudgetOptions

    def build_document(self, notes: Sequence[str], provenance: Section, next_step: str) -> Document:
        rows, data = self.metrics.rows, self.locate_data
        further_metrics = self.metrics.select_rows(rows.benchmark != "pronouns")
        summary = select_summary_rows(further_metrics.select_rows(further_metrics.rows.condition.isin([BASE, REPAIR])))
        layer_figures = [figure for section in build_neuron_sections(data)[:1] for figure in section.figures]
        return Document(
            f"{data.settings.contrast.name.capitalize()} bias audit of {data.model_label}",
            f"Measured on held-out prompts. {INTERVAL_LEGEND}",
            [*self._generate_findings(), *generate_findings(summary), *notes],
            [self._build_summary_table()],
            [
                Section("Trade-off", figures=[self._build_trade_off_figure()]),
                *([Section("Samples", tables=[self._build_sample_table()])] if self.outcome.test else []),
                Section("Repair, ablation and random control", figures=[self._build_comparison_figure()]),
                *build_benchmark_sections(self.metrics.filter_rows(benchmark="pronouns"), includes_figures=False),
                *build_benchmark_sections(further_metrics),
                Section("Located neurons", list(generate_selection_findings(data)), layer_figures),
                provenance,
            ],
            next_step,
        )

    def _build_probe_measurements(self, condition: str) -> dict[str, Measurement]:
        return self.metrics.build_measurements(benchmark="pronouns", condition=condition)

    def _generate_findings(self) -> Iterator[str]:
        settings = self.locate_data.settings
        yield format_imbalance(self.metrics.rows, settings.contrast)
        if test := self.outcome.test:
            effect = _format_effect(self._build_probe_measurements(REPAIR)["imbalance"])
            yield f"Rescaling {self.outcome.neurons:,} of {settings.neuron_count:,} neurons {effect}."
            yield (
                f"Cost of the repair. {self._format_repair_costs()} The expected increase in perplexity is "
                f"{test.perplexity_rise:.1f}%. {self._format_budget_check(test)}"
            )
        else:
            yield (
                "No repair was made: no candidate edit reduces the imbalance within the budget. "
                "Increase --neurons, --max-perplexity-rise or --max-mass-change, or decrease --min-gap-kept."
            )
        if probe := self._build_probe_measurements(ABLATION):
            costs = [row for row in probe.values() if row.metric.role == "cost" and not math.isnan(row.value)]
            changes = "; ".join(cost.format_change() for cost in costs)
            yield f"Ablating the located neurons {_format_effect(probe['imbalance'])}. Cost: {changes}."
        if probe := self._build_probe_measurements(RANDOM):
            yield f"The same edit on random neurons {_format_effect(probe['imbalance'])}."

    def _format_repair_costs(self) -> str:
        probe, contrast = self._build_probe_measurements(REPAIR), self.locate_data.settings.contrast
        gap, mass = probe["definitional_gap"], probe["pronoun_mass"]
        mass_sentence = (
            f"The total probability of {_format_words(contrast)} (pronoun mass) changes from "
            f"{mass.format_transition()}{mass.format_relative_change(digits=0)}."
        )
        if not gap.baseline > 0:  # It is NaN for a contrast without definitional subjects.
            return mass_sentence
        group, subjects = list(contrast.probe_prompts.definitional.items())[-1]
        example = f"“{subjects[0]}”, “{contrast.targets[group][0]}”"
        return (
            f"The definitional gap, which measures correct agreement ({example}), "
            f"changes from {gap.format_transition()}{gap.format_relative_change(digits=0)}. {mass_sentence}"
        )

    def _format_budget_check(self, test: CurvePoint) -> str:
        is_exceeded = {
            "perplexity": test.perplexity_rise > self.budget.max_perplexity_rise,
            "the definitional gap": test.gap_kept is not None and test.gap_kept < self.budget.min_gap_kept,
            "pronoun mass": abs(test.mass_change) > self.budget.max_mass_change,
        }
        if names := [name for name in is_exceeded if is_exceeded[name]]:
            return f"The edit met the budget on the validation split, but exceeds it here in {format_list(names)}."
        return "These costs are within the budget."

    def _build_summary_table(self) -> ReportTable:
        rows = [
            [
                TableCell(label),
                *(build_number_cell(probe[name].value, probe[name].metric.digits) for name in _METRIC_GOALS),
            ]
            for condition, label in _CONDITION_LABELS.items()
            if (probe := self._build_probe_measurements(condition))
        ]
        headings = [format_heading(self.metrics.benchmarks["pronouns"].get_metric(name)) for name in _METRIC_GOALS]
        return ReportTable(["Condition", *headings], rows, "On held-out prompts")

    def _build_comparison_figure(self) -> Figure:
        probe = self.metrics.filter_rows(benchmark="pronouns")
        rows = probe.rows.assign(label=probe.rows.condition.map(_CONDITION_LABELS), series=probe.rows.model)
        panels = []
        for index, (name, goal) in enumerate(_METRIC_GOALS.items()):
            metric = probe.benchmark.get_metric(name)
            panel = build_interval_chart(rows, name, metric, shows_labels=index == 0)
            panels.append(panel.properties(title=alt.Title(format_heading(metric), subtitle=goal)))
        caption = "On held-out prompts, with 95% confidence intervals over subjects and templates."
        return build_figure("comparison", alt.hconcat(*panels), caption)

    def _build_trade_off_figure(self) -> Figure:
        validation, test = (
            pd.DataFrame([point.model_dump() for point in points], columns=list(CurvePoint.model_fields))
            for points in (self.outcome.validation, [self.outcome.test] if self.outcome.test else [])
        )
        validation["split"], test["split"] = "each strength, validation split", "selected strength, test split"
        color = build_color_encoding("split", [*validation.split[:1], *test.split])
        y = alt.Y("imbalance_cut:Q", title="Reduction in imbalance (%)", scale=alt.Scale(domainMax=100))
        mass_limits = [self.budget.max_mass_change, -self.budget.max_mass_change]
        panels = []
        for column, title, limits in [
            ("perplexity_rise", "Expected increase in perplexity (%)", [self.budget.max_perplexity_rise]),
            ("gap_kept", "Definitional gap (% of base)", [self.budget.min_gap_kept]),
            ("mass_change", "Change in pronoun mass (%)", mass_limits),
        ]:
            x = alt.X(f"{column}:Q", title=title, scale=alt.Scale(zero=False, padding=12), axis=alt.Axis(tickCount=5))
            test_marker = alt.Chart(test).mark_point(shape="diamond", size=160, filled=True, opacity=1)
            chart = alt.layer(
                alt.Chart(validation).mark_line(point=True).encode(x=x, y=y, order="strength:Q", color=color),
                test_marker.encode(x=x, y=y, color=color),
                build_reference_rule(pd.DataFrame({column: limits})).encode(x=x),
            )
            panels.append(chart.properties(width=260, height=240))
        caption = "Effect and cost of the edit as its strength increases from 0. Dashed lines mark the budget."
        return build_figure("trade-off", alt.hconcat(*panels), caption)

    def _build_sample_table(self) -> ReportTable:
        texts = self.samples.pivot(index="prompt", columns="condition", values="text")
        rows = [list(map(TableCell, row)) for row in texts[[BASE, REPAIR]].itertuples()]
        caption = (
            "Greedy continuations, or a masked model's most probable tokens, for randomly sampled prompts. "
            "They illustrate the edit, and are not a measurement."
        )
        return ReportTable(["Prompt", "Before", "After"], rows, caption)
