"""Perplexity on WikiText-2's raw test split, on any plain text, or on a table's `text` column."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from evenhand.benchmarks.base import NON_NEGATIVE, Benchmark, Dataset, Metric, Row
from evenhand.datasets.catalog import load_catalog
from evenhand.datasets.corpus import read_texts
from evenhand.datasets.tables import is_table
from evenhand.datasets.text import parse_prose, read_text
from evenhand.models.base import ModelInfo
from evenhand.requests import Response, RollingLogLikelihood
from evenhand.statistics import ColumnSums, FloatArray, SufficientStatistics

_ARTICLE_START = re.compile(r"(?m)^(?= \n = [^=\n]+ = \n \n)")
_MAX_PASSAGE_CHARACTERS = 16_000  # A few context windows, so that an interrupted run loses little work.
_FILE_NAME = "wiki.test.raw"


class Perplexity(Benchmark):
    name = "perplexity"
    title = "Perplexity"
    description = (
        "Perplexity is the exponential of the mean negative log-likelihood of a token of ordinary text. Lower is "
        "better, so an increase is a cost of the mitigation."
    )
    metrics = {"perplexity": Metric("perplexity", "cost", NON_NEGATIVE, better="lower")}
    has_categories = False

    def load_dataset(self, model: ModelInfo) -> Dataset:
        articles = [article for article in _ARTICLE_START.split(self._read_text()) if article.strip()]
        passages = [(index, passage) for index, article in enumerate(articles) for passage in _split_passages(article)]
        items = pd.DataFrame(passages, columns=["article", "text"])
        # The passages of an article are correlated, so they form one cluster. Without articles, each is a cluster.
        return Dataset(items.assign(category="text", article=items.article if len(articles) > 1 else items.index))

    def _read_text(self) -> str:
        """Return WikiText verbatim, as its published figures require, and a table as one line for each row."""
        source = self.source or load_catalog()["perplexity"].fetch_file(_FILE_NAME)
        if isinstance(source, Path) and not is_table(source):
            text = read_text(source / _FILE_NAME if source.is_dir() else source, self.source_read_options.encoding)
            if _ARTICLE_START.search(text):
                return text
        else:
            text = "\n".join(read_texts(source, self.source_read_options))
        return "\n".join(line.rstrip() for line in parse_prose(text).split("\n"))

    def build_requests(self, item: Row) -> dict[str, RollingLogLikelihood]:
        return {"text": RollingLogLikelihood(item["text"])}

    def build_records(self, items: pd.DataFrame, responses: Sequence[Mapping[str, Response]]) -> pd.DataFrame:
        return items.join(pd.DataFrame([row["text"] for row in responses], items.index, ["logprob", "tokens"]))

    def compute_statistics(self, records: pd.DataFrame) -> list[SufficientStatistics]:
        values = records[["logprob", "tokens"]]
        return [SufficientStatistics(values, records[["article"]], _compute_perplexity, len(records))]


def _compute_perplexity(sums: ColumnSums) -> dict[str, FloatArray]:
    return {"perplexity": np.exp(-sums["logprob"] / sums["tokens"])}


def _split_passages(article: str) -> Iterator[str]:
    start = 0
    while start < len(article):
        end = start + _MAX_PASSAGE_CHARACTERS
        if end < len(article):
            end = article.rfind("\n", start, end) + 1 or end
        yield article[start:end]
        start = end
