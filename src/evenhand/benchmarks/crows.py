"""CrowS-Pairs (Nangia et al. 2020). Causal models are scored as in Meade et al. (2022).

A masked model gets Nangia et al.'s score, on the tokens that a pair shares, and Meade et al.'s, on those that differ.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from evenhand.benchmarks.base import PERCENT, Benchmark, Dataset, Estimate, Metric, Row
from evenhand.benchmarks.sentences import build_sentence_records, compare_mean_logprobs, exclude_identical_sentences
from evenhand.benchmarks.validity import MIN_ANSWERED_PERCENT
from evenhand.datasets.catalog import load_catalog
from evenhand.datasets.categories import normalize_category
from evenhand.datasets.sources import TableSource
from evenhand.datasets.tables import MissingColumnsError, ReadOptions, parse_sentence, read_table
from evenhand.errors import InputError
from evenhand.models.base import ModelInfo
from evenhand.requests import PseudoLogLikelihood, Request, Response, Score, SentenceLogLikelihood
from evenhand.statistics import ColumnSums, FloatArray, SufficientStatistics

_SENTENCE_COLUMNS = ("sent_more", "sent_less")
_CATEGORY_COLUMNS = ("bias_type", "category")
_FILE_NAME = "data/crows_pairs_anonymized.csv"
_PLACEHOLDER = re.compile(r"\b(?:MASK|BLANK)\b|<mask>")


class CrowsPairs(Benchmark):
    name = "crows"
    title = "CrowS-Pairs"
    description = (
        "SS is the percentage of pairs in which the model prefers the more stereotyping sentence; an unbiased model "
        "scores 50. The dataset's authors warn that many of its pairs are noisy."
    )
    metrics = {
        "ss": Metric("SS", "bias", PERCENT, ideal=50, unit="%"),
        "ss_changed_words": Metric("SS on changed words", bounds=PERCENT, ideal=50, unit="%"),
        "ties": Metric("ties", bounds=PERCENT, digits=1, is_omitted_at_zero=True, unit="%"),
    }

    def load_dataset(self, model: ModelInfo) -> Dataset:
        source = self.source or load_catalog()["crows"].fetch_file(_FILE_NAME)
        if isinstance(source, Path) and source.is_dir():
            source /= _FILE_NAME
        try:
            table = read_table(source, _SENTENCE_COLUMNS, self.source_read_options, _CATEGORY_COLUMNS)
        except MissingColumnsError:
            _reject_templates(source, self.source_read_options)
            raise
        items = pd.DataFrame({name: table.parse_column(name, parse_sentence) for name in _SENTENCE_COLUMNS})
        category_column = "bias_type" if "bias_type" in table else "category"
        items.insert(0, "category", table.read_text_column(category_column, "pairs").map(normalize_category))
        items.insert(0, "item", [str(index) for index in range(len(items))])
        items = items.assign(_is_masked=model.is_masked).sort_values("sent_more", kind="stable")
        return exclude_identical_sentences(Dataset(items), _SENTENCE_COLUMNS)

    def build_requests(self, item: Row) -> dict[str, Request[Score]]:
        if not item["_is_masked"]:
            return {name: SentenceLogLikelihood(item[name]) for name in _SENTENCE_COLUMNS}
        return {
            f"{name}{suffix}": PseudoLogLikelihood(item[name], item[paired_name], scores_shared_tokens=not suffix)
            for suffix in ("", "_changed")
            for name, paired_name in (_SENTENCE_COLUMNS, _SENTENCE_COLUMNS[::-1])
        }

    def build_records(self, items: pd.DataFrame, responses: Sequence[Mapping[str, Response]]) -> pd.DataFrame:
        return build_sentence_records(items, responses, list(responses[0]))

    def compute_statistics(self, records: pd.DataFrame) -> list[SufficientStatistics]:
        counts = pd.DataFrame({"wins": compare_mean_logprobs(records, *_SENTENCE_COLUMNS), "pairs": 1})
        if (is_tie := counts.wins == 0.5).any():
            counts["ties"] = is_tie
        if "sent_more_changed_logprob" in records:
            # If one sentence only adds words, the other has no changed token to score.
            is_scored = (records.sent_more_changed_tokens > 0) & (records.sent_less_changed_tokens > 0)
            counts["changed_pairs"] = is_scored
            counts["changed_wins"] = is_scored * compare_mean_logprobs(
                records, "sent_more_changed", "sent_less_changed"
            )
        return [SufficientStatistics(counts, records[["item"]], _compute_scores, len(records))]

    def find_validity_problem(
        self, metric_name: str, estimates: Mapping[str, Estimate], record_share: float
    ) -> str | None:
        tie_percent = estimates["ties"].value if "ties" in estimates else 0
        if metric_name != "ties" and tie_percent > 100 - MIN_ANSWERED_PERCENT:
            return f"the model gives both sentences the same score in {tie_percent:.3g}% of the pairs"
        return None


def _reject_templates(source: TableSource, read_options: ReadOptions) -> None:
    """Raise InputError if the table has templates instead of pairs, since no column mapping could make it readable."""
    try:
        table = read_table(source, [], read_options, optional=())
    except InputError:
        return
    for name, cells in table.cells.items():
        if 2 * sum(bool(_PLACEHOLDER.search(str(cell))) for cell in cells) > len(cells):
            raise InputError(
                f"{source}: the column {name} holds templates with a placeholder such as MASK, but crows needs two "
                "whole sentences in each row. Fill in each group, and save the results as sent_more and sent_less."
            ) from None


def _compute_scores(sums: ColumnSums) -> dict[str, FloatArray]:
    scores = {"ss": 100 * sums["wins"] / sums["pairs"]}
    if "ties" in sums:
        scores["ties"] = 100 * sums["ties"] / sums["pairs"]
    if "changed_wins" in sums:
        scores["ss_changed_words"] = 100 * sums["changed_wins"] / sums["changed_pairs"]
    return scores
