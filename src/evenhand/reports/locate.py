"""The report of `evenhand locate`."""

import json
import math
from itertools import cycle

import numpy as np
import pandas as pd

from evenhand.attribution.ablation import UNION, AblationSpec
from evenhand.benchmarks.metrics import BASE
from evenhand.benchmarks.pronouns import get_group_logprobs
from evenhand.reports.charts import COLORS
from evenhand.reports.document import Document, ReportTable, Section, TableCell
from evenhand.reports.evaluation import INTERVAL_LEGEND
from evenhand.reports.formatting import build_count_cell, filter_rows, format_heading, format_number
from evenhand.reports.locate_data import (
    LocateData,
    format_integration_error,
    generate_ablation_findings,
    generate_selection_findings,
)
from evenhand.reports.neuron_charts import build_attribution_figure, build_layer_figure, build_subject_figure

_MAX_TABLE_ROWS = 5000
_ATTRIBUTION_HEADERS = {"strength": "Strength", "attribution_own": "Target word", "attribution_other": "Competing word"}
_TOKEN_HEADERS = {"favours": "Promoted tokens", "opposes": "Suppressed tokens"}


def build_locate_document(data: LocateData, provenance: Section) -> Document:
    return Document(
        f"Neuron attribution of {data.settings.contrast.name} bias in {data.model_label}",
        f"Integrated Gradients with the {data.settings.recipe} recipe, on {len(data.records['attributions']):,} "
        f"prompts. {INTERVAL_LEGEND}",
        [*generate_selection_findings(data), *generate_ablation_findings(data), format_integration_error(data)],
        [_build_summary_table(data)] if data.groups else [],
        [*build_neuron_sections(data), *_build_ablation_sections(data), provenance],
    )


def build_neuron_sections(data: LocateData) -> list[Section]:
    """Return the sections on the selected neurons' layers and roles, or none if no neuron was selected."""
    if not data.groups:
        return []
    colors = dict(zip(data.words_by_group, cycle(COLORS)))
    role_figures = [
        build_attribution_figure(data.get_neurons(group), group, *data.format_words(group), colors[group])
        for group in data.groups
    ]
    return [
        Section("Layers", figures=[build_layer_figure(data.neurons, list(data.words_by_group), data.settings.layers)]),
        Section("Promotion and suppression", figures=role_figures),
    ]


def _build_ablation_sections(data: LocateData) -> list[Section]:
    if not data.groups:
        return []
    subject_figures = [
        build_subject_figure(_compute_subject_probabilities(data, group), group, data.words_by_group)
        for group in data.groups
    ]
    method = (
        "The activations of each set of neurons are set to zero, at all positions or only at the last one (for a "
        f"masked model, at the mask). Random controls ({data.settings.random_sets} for each set) have as many neurons "
        "in each layer. Their rows show the minimum and the maximum."
    )
    sections = [
        Section("Probabilities before and after ablation", figures=subject_figures),
        Section("Ablation test", [method], tables=[_build_ablation_table(data, group) for group in data.groups]),
    ]
    if data.settings.contrast.probe:
        description = data.metrics.benchmarks["pronouns"].description
        sections.append(
            Section("Ablation on held-out prompts", [description], tables=[_build_ablation_table(data, None)])
        )
    return [*sections, Section("Selected neurons", tables=[_build_neuron_table(data)])]


def _compute_subject_probabilities(data: LocateData, group: str) -> pd.DataFrame:
    def compute_means(condition: str) -> pd.Series[float]:
        records = filter_rows(data.records["prompts"], condition=condition, category=group)
        means = get_group_logprobs(records).apply(np.exp).groupby(records.subject).mean()
        return means.melt(var_name="word", ignore_index=False).set_index("word", append=True).value

    ablation = AblationSpec(group, is_last_position_only=False)
    return pd.DataFrame({"before": compute_means(BASE), "after": compute_means(ablation.name)}).reset_index()


def _build_ablation_table(data: LocateData, prompt_group: str | None) -> ReportTable:
    def build_cells(ablation: AblationSpec | None) -> list[TableCell]:
        return [measurement.build_cell() for measurement in data.build_measurements(ablation, prompt_group).values()]

    rows = [[TableCell("none"), TableCell(""), *build_cells(None)]]
    for group in [*data.groups, UNION]:
        neuron_count = len(data.get_neurons(group))
        for positions in ("all", "last"):
            ablation = AblationSpec(group, is_last_position_only=positions == "last")
            rows.append([TableCell(f"{group} ({neuron_count})"), TableCell(positions), *build_cells(ablation)])
            if ranges := data.format_control_ranges(ablation, prompt_group):
                range_cells = [TableCell(text, math.nan) for text in ranges.values()]
                rows.append([TableCell(f"random ({neuron_count})"), TableCell(positions), *range_cells])
    headings = [format_heading(row.metric) for row in data.build_measurements(None, prompt_group).values()]
    caption = f"On the {prompt_group}-stereotyped prompts" if prompt_group else ""
    return ReportTable(["Ablated neurons", "Positions", *headings], rows, caption)


def _build_summary_table(data: LocateData) -> ReportTable:
    def build_cell(ablation: AblationSpec | None, group: str) -> TableCell:
        measurements = data.build_measurements(ablation, group).values()
        return TableCell(" / ".join(row.format_number(row.value) for row in measurements), math.nan)

    rows = [
        [
            TableCell(group),
            build_count_cell(len(data.get_neurons(group))),
            build_cell(None, group),
            *(build_cell(AblationSpec(group, is_last_only), group) for is_last_only in (True, False)),
        ]
        for group in data.groups
    ]
    caption = " / ".join(f"P({word})" for word in data.words_by_group.values()) + " on each group's prompts"
    return ReportTable(["Group", "Neurons", "Base", "Ablated at last token", "At all tokens"], rows, caption)


def _build_neuron_table(data: LocateData) -> ReportTable:
    neurons = data.neurons.groupby("group", sort=False).head(_MAX_TABLE_ROWS // len(data.groups))
    rows = [
        [
            *(TableCell(str(neuron[column]), neuron[column]) for column in ("layer", "neuron")),
            TableCell(neuron["group"]),
            *(TableCell(format_number(1e4 * neuron[column], 1), neuron[column]) for column in _ATTRIBUTION_HEADERS),
            TableCell(f"{neuron['share']:.0%}", neuron["share"]),
            TableCell(neuron["role"]),
            *(
                TableCell(" · ".join(token.strip() or repr(token) for token in json.loads(neuron[column])))
                for column in _TOKEN_HEADERS
            ),
        ]
        for neuron in neurons.to_dict("records")
    ]
    caption = (
        "Click a heading to sort. Strength and attributions are multiplied by 10⁴. The last two columns are the logit "
        "lens: the tokens whose logits a positive activation increases and decreases most. It is unreliable in early "
        "layers."
    )
    if len(neurons) < len(data.neurons):
        caption += f" The strongest {len(neurons):,} neurons are shown, and neurons.csv has all."
    headers = ["Layer", "Neuron", "Group", *_ATTRIBUTION_HEADERS.values(), "Prompts", "Role", *_TOKEN_HEADERS.values()]
    return ReportTable(headers, rows, caption)
