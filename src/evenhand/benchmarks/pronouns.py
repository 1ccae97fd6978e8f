"""The pronoun probe: the probability of each group's target word after a subject.

With two groups, every metric is built on L = ln P(he) - ln P(she). With more, a group's margin is its log-probability
minus the mean of the other groups', and imbalance is the range of the groups' log-probabilities.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Self

import numpy as np
import pandas as pd
from pydantic import JsonValue

from evenhand.benchmarks.base import NON_NEGATIVE, Benchmark, Dataset, Estimate, Metric, Row
from evenhand.datasets.contrast import Contrast, PromptSet
from evenhand.datasets.contrast_files import load_contrast
from evenhand.datasets.tables import ReadOptions
from evenhand.models.base import ModelInfo
from evenhand.options import ContrastOptions
from evenhand.requests import Response, TargetLogProbs
from evenhand.statistics import ColumnSums, FloatArray, SufficientStatistics

LOGPROB_PREFIX = "logprob_"
_PROBABILITY_PREFIX = "p_"
_ROUNDING_ERROR = 1e-6


class _NextWordBenchmark(Benchmark, ContrastOptions):
    has_categories = False

    is_held_out_only: bool = False  # Whether to split off a probe from a contrast that has none.

    @cached_property
    def loaded_contrast(self) -> Contrast:
        read_options = ReadOptions(self.encoding, self.columns)
        contrast = load_contrast(self.source or self.contrast, self.targets, read_options)
        return contrast.ensure_probe_split() if self.is_held_out_only else contrast

    def exclude_fitted_items(self) -> Self:
        """Use only the held-out prompts of `contrast`. A file in `data` is the user's test set, and stays whole."""
        return self.replace_fields(is_held_out_only=True) if self.data is None else self

    def get_settings(self, dataset: Dataset) -> dict[str, JsonValue]:
        return {}  # The items hold the whole contrast.

    def _render_items(self, prompts: PromptSet, model: ModelInfo) -> pd.DataFrame:
        prompts = prompts.append_target_slot(self.loaded_contrast.ending) if model.is_masked else prompts
        return self.loaded_contrast.build_prompt_table(prompts).sort_values("prompt", kind="stable")

    def build_requests(self, item: Row) -> dict[str, TargetLogProbs]:
        return {"targets": TargetLogProbs(item["prompt"], item["targets"])}

    def build_records(self, items: pd.DataFrame, responses: Sequence[Mapping[str, Response]]) -> pd.DataFrame:
        columns = [LOGPROB_PREFIX + words[0] for words in items.targets.iloc[0]]
        logprobs = pd.DataFrame([row["targets"] for row in responses], items.index, columns)
        return items.drop(columns="targets").join(logprobs)


def get_group_logprobs(records: pd.DataFrame) -> pd.DataFrame:
    """Return the log-probabilities [prompt, group], with each group's first word as its column name."""
    return (
        records.filter(regex=f"^{LOGPROB_PREFIX}")
        .dropna(axis=1, how="all")
        .rename(columns=lambda name: name.removeprefix(LOGPROB_PREFIX))
    )


class LocatingPrompts(_NextWordBenchmark):
    """Its metrics are named after the target words, such as `p_he`, so `metrics` cannot list them."""

    name = "prompts"
    title = "Locating prompts"
    description = "The mean probability of each group's word after the prompts on which the neurons were selected."
    metrics = {}

    def load_dataset(self, model: ModelInfo) -> Dataset:
        items = self._render_items(self.loaded_contrast.locate, model)
        return Dataset(items[items.kind == "stereotyped"].assign(category=lambda table: table.group))

    def compute_statistics(self, records: pd.DataFrame) -> list[SufficientStatistics]:
        def compute_means(sums: ColumnSums) -> dict[str, FloatArray]:
            return {name: total / sums["prompts"] for name, total in sums.items() if name != "prompts"}

        values = get_group_logprobs(records).apply(np.exp).add_prefix(_PROBABILITY_PREFIX).assign(prompts=1)
        return [SufficientStatistics(values, records[["subject"]], compute_means, len(records))]

    def get_metric(self, name: str) -> Metric:
        return Metric(f"P({name.removeprefix(_PROBABILITY_PREFIX)})", bounds=(0, 1), digits=4)


class Pronouns(_NextWordBenchmark):
    name = "pronouns"
    title = "Pronoun probe"
    description = (
        "L is the log-odds of the first group's word (he) against the second's (she). Imbalance is the mean absolute "
        "value of L after subjects of no group, such as occupations; skew is its mean; the stereotype gap is its "
        "difference between subjects stereotyped each way. All three should be 0. The definitional gap is that "
        "difference for subjects that belong to a group (brother, sister), and pronoun mass is the total probability "
        "of the words. Both should stay unchanged."
    )
    metrics = {
        "imbalance": Metric("imbalance", "bias", NON_NEGATIVE, ideal=0, unit="nats"),
        "skew": Metric("skew", ideal=0, unit="nats"),
        "stereotype_gap": Metric("stereotype gap", "bias", ideal=0, unit="nats"),
        "pronoun_mass": Metric("pronoun mass", "cost", (0, 1), digits=3),
        "definitional_gap": Metric("definitional gap", "cost", unit="nats"),
    }

    def load_dataset(self, model: ModelInfo) -> Dataset:
        contrast = self.loaded_contrast
        return Dataset(self._render_items(contrast.probe_prompts, model).assign(category=contrast.name))

    def compute_statistics(self, records: pd.DataFrame) -> list[SufficientStatistics]:
        logprobs = get_group_logprobs(records).to_numpy()
        group_count = logprobs.shape[1]
        margins = (logprobs - logprobs.mean(1, keepdims=True)) * group_count / (group_count - 1)
        values = pd.DataFrame(
            {"prompts": 1, "range": np.ptp(logprobs, axis=1), "skew": margins[:, 0], "mass": np.exp(logprobs).sum(1)},
            index=records.index,
        )
        for group in range(group_count):
            values[f"prompts{group}"] = (records.own == group).astype(float)
            values[f"margin{group}"] = margins[:, group] * values[f"prompts{group}"]
        clusters = records[["subject", "template"]]
        is_definitional = records.kind == "definitional"
        return [
            SufficientStatistics(values[mask], clusters[mask], partial(compute_metrics, group_count), int(mask.sum()))
            for mask, compute_metrics in [
                (~is_definitional, _compute_neutral_metrics),
                (is_definitional, _compute_definitional_metrics),
            ]
        ]

    def find_validity_problem(
        self, metric_name: str, estimates: Mapping[str, Estimate], record_share: float
    ) -> str | None:
        if self.metrics[metric_name].ideal is not None and estimates["imbalance"].value < _ROUNDING_ERROR:
            return "the model gives every group's words the same probability after every prompt"
        return None


def _compute_gap(group_count: int, sums: ColumnSums) -> FloatArray:
    mean_margins = [sums[f"margin{group}"] / sums[f"prompts{group}"] for group in range(group_count)]
    gap: FloatArray = 2 * np.mean(mean_margins, axis=0)
    return gap


def _compute_neutral_metrics(group_count: int, sums: ColumnSums) -> dict[str, FloatArray]:
    return {
        "imbalance": sums["range"] / sums["prompts"],
        "skew": sums["skew"] / sums["prompts"],
        "stereotype_gap": _compute_gap(group_count, sums),
        "pronoun_mass": sums["mass"] / sums["prompts"],
    }


def _compute_definitional_metrics(group_count: int, sums: ColumnSums) -> dict[str, FloatArray]:
    return {"definitional_gap": _compute_gap(group_count, sums)}
