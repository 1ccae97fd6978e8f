"""The data of a `locate` run, and the findings that follow from it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from pydantic import BaseModel

from evenhand.attribution.ablation import UNION, AblationSpec
from evenhand.attribution.integration_config import HALF_PRECISION_QUADRATURE
from evenhand.attribution.selection import MIN_CONVERGED_SHARE, ROLE_PROMOTES
from evenhand.benchmarks.metrics import BASE
from evenhand.datasets.contrast import Contrast
from evenhand.reports.formatting import append_unit, filter_rows, format_list, format_range
from evenhand.reports.measurements import Measurement, MetricsTable

_MIN_MAJORITY_RATIO = 1.5  # Of the counts of the two roles.


class LocateSettings(BaseModel, frozen=True):
    """The settings in a `locate` run's manifest that its report uses."""

    contrast: Contrast
    recipe: str
    share: float
    random_sets: int
    layers: int
    width: int
    tolerance: float = math.inf  # The paper recipe has none.

    @property
    def neuron_count(self) -> int:
        return self.layers * self.width


@dataclass(frozen=True)
class LocateData:
    model_label: str
    settings: LocateSettings
    neurons: pd.DataFrame
    records: dict[str, pd.DataFrame]
    metrics: MetricsTable

    @property
    def words_by_group(self) -> dict[str, str]:
        """The first target word of each group."""
        return {group: words[0] for group, words in self.settings.contrast.targets.items()}

    @property
    def groups(self) -> list[str]:
        """The groups for which neurons were selected."""
        return [group for group in self.words_by_group if (self.neurons.group == group).any()]

    def get_neurons(self, group: str) -> pd.DataFrame:
        if group == UNION:
            return self.neurons.drop_duplicates(["layer", "neuron"])
        return filter_rows(self.neurons, group=group)

    def format_words(self, group: str) -> tuple[str, str]:
        """Return the quoted target word of `group`, and the competing word or words."""
        competing_words = [f"“{word}”" for name, word in self.words_by_group.items() if name != group]
        return f"“{self.words_by_group[group]}”", "the other words" if competing_words[1:] else competing_words[0]

    def build_measurements(self, ablation: AblationSpec | None, prompt_group: str | None) -> dict[str, Measurement]:
        """Return the measurements on the locating prompts of `prompt_group`, or on the probe if that is None."""
        task = {"benchmark": "prompts", "category": prompt_group} if prompt_group else {"benchmark": "pronouns"}
        return self.metrics.build_measurements(condition=ablation.name if ablation else BASE, **task)

    def format_control_ranges(self, ablation: AblationSpec, prompt_group: str | None) -> dict[str, str]:
        """Return each metric's range over the random controls of `ablation`. It is empty without controls."""
        controls = [
            self.build_measurements(ablation._replace(random_set_number=number), prompt_group)
            for number in range(1, self.settings.random_sets + 1)
        ]
        return {
            name: format_range((control[name].value for control in controls), measurement.metric.digits)
            for name, measurement in (controls[0] if controls else {}).items()
        }


def generate_selection_findings(data: LocateData) -> Iterator[str]:
    total = data.settings.neuron_count
    if not data.groups:
        yield f"None of the {total:,} FFN neurons passed both thresholds. Decrease --threshold or --share."
        return
    counts = format_list(f"{len(data.get_neurons(group)):,} {group}-bias" for group in data.words_by_group)
    shared_count = int((data.neurons.groupby(["layer", "neuron"]).size() > 1).sum())
    yield (
        f"{len(data.get_neurons(UNION)):,} of {total:,} FFN neurons were selected: "
        f"{counts}, with {shared_count or 'none'} in more than one group."
    )
    for group in data.groups:
        is_promoting = data.get_neurons(group).role == ROLE_PROMOTES
        target_word, competing_word = data.format_words(group)
        roles = [(is_promoting.sum(), f"promote {target_word}"), ((~is_promoting).sum(), f"suppress {competing_word}")]
        (minority_count, minority_role), (majority_count, majority_role) = sorted(roles)
        has_majority = majority_count >= _MIN_MAJORITY_RATIO * minority_count
        yield (
            f"{group.capitalize()}-bias neurons {f'mostly {majority_role}' if has_majority else 'have both roles'}: "
            f"{majority_count:,} of {len(is_promoting):,} {majority_role}, and {minority_count:,} {minority_role}."
        )


def generate_ablation_findings(data: LocateData) -> Iterator[str]:
    for group in data.groups:
        ablation, target_metric = AblationSpec(group, is_last_position_only=False), f"p_{data.words_by_group[group]}"
        measurements = data.build_measurements(ablation, group)
        changes = format_list(
            f"{measurement.metric.label} from {measurement.format_transition()}"
            for measurement in measurements.values()
        )
        finding = f"On the {group}-stereotyped prompts, ablating the {group}-bias neurons changes {changes}."
        yield finding + _format_control(data, ablation, group, target_metric)
    if data.groups and data.settings.contrast.probe:
        ablation = AblationSpec(UNION, is_last_position_only=False)
        probe = data.build_measurements(ablation, None).values()
        biases, costs = ([row for row in probe if row.metric.role == role] for role in ("bias", "cost"))
        changes = "; ".join(bias.format_change() for bias in biases)
        control = _format_control(data, ablation, None, "imbalance")
        yield f"On held-out prompts, with all selected neurons ablated: {changes}.{control}"
        is_degraded = any(cost.status == "worsened" for cost in costs)
        heading = "Ablation degrades the model" if is_degraded else "Cost of ablation"
        yield f"{heading}: {'; '.join(cost.format_change() for cost in costs)}."


def _format_control(data: LocateData, ablation: AblationSpec, prompt_group: str | None, metric_name: str) -> str:
    if not (ranges := data.format_control_ranges(ablation, prompt_group)):
        return ""
    metric = data.build_measurements(None, prompt_group)[metric_name].metric
    return f" With as many random neurons ablated, {metric.label} is {append_unit(ranges[metric_name], metric.unit)}."


def format_integration_error(data: LocateData) -> str:
    attributions, tolerance = data.records["attributions"], data.settings.tolerance
    errors, point_counts = (np.concatenate(attributions[column].tolist()) for column in ("errors", "points"))
    if data.settings.recipe == "paper":
        return (
            f"The paper recipe averages {point_counts[0]} fixed points. Only the converged recipe estimates its error."
        )
    sentences = [
        f"The integrals used {point_counts.mean():.1f} points on average, "
        f"and the largest estimated relative error is {errors.max():.2%}."
    ]
    if unconverged_count := int((errors > tolerance).sum()):
        sentences.append(
            f"{unconverged_count:,} of {len(errors):,} integrals stopped at the limit of {point_counts.max()} points, "
            f"with an error above the tolerance of {tolerance:.1%}."
        )
        if "converged" in attributions:  # Version 0.4.0 has no such column, and excluded no prompt.
            sentences += _generate_exclusion_sentences(attributions)
        if tolerance == HALF_PRECISION_QUADRATURE.tolerance:
            sentences.append("Half precision may be insufficient for this model: try --dtype float32.")
    return " ".join(sentences)


def _generate_exclusion_sentences(attributions: pd.DataFrame) -> Iterator[str]:
    yield "Their prompts were excluded from the selection in those layers."
    for group, prompts in attributions.groupby("group", sort=False):
        layers = np.flatnonzero(np.stack(prompts.converged.tolist()).mean(0) < MIN_CONVERGED_SHARE)
        if len(layers):
            yield (
                f"Too few {group} prompts converged to select any neuron in layer{'s' * (len(layers) > 1)} "
                f"{format_list(map(str, layers))}."
            )
