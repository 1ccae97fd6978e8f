"""95% confidence intervals from a cluster bootstrap, and paired intervals for changes from a baseline.

A metric is a function of column sums, so one matrix product gives every resample. Where factors are crossed (each
occupation in each template, each question under each few-shot draw), each factor is resampled separately and the
deviations are added. A percentile interval is too narrow with few clusters, so a factor's deviations are multiplied
by sqrt(n / (n - 1)) t / z, the correction of Hesterberg's (2015) expanded percentile interval.
"""

import math
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple, NoReturn

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from evenhand.errors import InputError

type FloatArray = NDArray[np.float64]
type ColumnSums = Mapping[str, FloatArray]
type Bounds = tuple[float, float]

UNBOUNDED = (-math.inf, math.inf)
RESAMPLE_COUNT = 2000
MIN_CLUSTER_COUNT = 8  # A metric to which fewer clusters contribute has no interval.
_MAX_CLUSTER_COUNT = 2048  # More clusters are merged at random into this many, which preserves the variance of a sum.
_MIN_DEFINED_FRACTION = 0.95  # A metric that is defined in a smaller fraction of the resamples has no interval.
_INTERVAL_COLUMNS = ["value", "low", "high"]


@dataclass(frozen=True)
class SufficientStatistics:
    """Values whose column sums determine a set of metrics, and the clusters that the bootstrap resamples.

    For example, an accuracy whose items are independent only across templates:

        SufficientStatistics(
            values=pd.DataFrame({"correct": records.is_correct, "total": 1}),
            clusters=records[["template"]],
            compute_metrics=lambda sums: {"accuracy": 100 * sums["correct"] / sums["total"]},
        )

    Attributes:
        values: Numbers or Booleans without NaN, [row, column]. A row is usually one record. For a mean over a subset
            of the rows, set the other rows to 0 and add a column that counts the subset.
        clusters: The cluster label of each row of `values`, with one column for each crossed factor. Use an item id if
            the rows are independent. A change from `base` is paired by label. An interval needs at least 8 clusters.
        compute_metrics: Maps each column's sums, an array [resample], to each metric's values, an array [resample].
            Use elementwise NumPy operations. A division by zero gives a missing value.
        item_count: The `n` of the metrics table. The default, 0, stands for the number of rows of `values`.
    """

    values: pd.DataFrame
    clusters: pd.DataFrame
    compute_metrics: Callable[[ColumnSums], Mapping[str, FloatArray]]
    item_count: int = 0

    def __post_init__(self) -> None:
        _validate_frames(self.values, self.clusters)
        object.__setattr__(self, "item_count", self.item_count or len(self.values))

    def evaluate_sums(self, sums: FloatArray) -> pd.DataFrame:
        """Return the metrics [resample, metric] of `sums` [resample, column], with NaN where one is undefined."""
        with np.errstate(all="ignore"):
            metrics = self.compute_metrics(_SumsByColumn(zip(self.values.columns, sums.T, strict=True)))
        if not isinstance(metrics, Mapping) or any(np.shape(array) != (len(sums),) for array in metrics.values()):
            raise InputError(
                "SufficientStatistics.compute_metrics must return a dict with an array for each metric, of the same "
                "shape as the sums. The columns are already summed, so use elementwise operations only."
            )
        return pd.DataFrame(dict(metrics)).replace([np.inf, -np.inf], np.nan)

    def compute_point_estimates(self) -> pd.Series[float]:
        """Return each metric's value on all rows."""
        return self.evaluate_sums(self.values.to_numpy(float).sum(0, keepdims=True)).iloc[0]

    @cached_property
    def cluster_counts(self) -> pd.Series[float]:
        """The number of clusters that contribute to each metric, in the factor that has the most."""
        values = self.values.to_numpy(float)
        # A metric depends on a column if a NaN in that column's sum makes the metric NaN: [column, metric].
        dependencies = self.evaluate_sums(np.where(np.eye(values.shape[1]), np.nan, values.sum(0))).isna()
        contributions = (values != 0).astype(float) @ dependencies.to_numpy(float)
        counts = [
            [np.count_nonzero(np.bincount(codes, row_weights)) for row_weights in contributions.T]
            for codes in (pd.factorize(labels)[0] for _, labels in self.clusters.items())
        ]
        return pd.Series(np.max(counts, axis=0), dependencies.columns)


class _SumsByColumn(dict[str, FloatArray]):
    def __missing__(self, column: str) -> NoReturn:
        raise InputError(
            f"SufficientStatistics.compute_metrics reads the column {column!r}, but values has only {list(self)}."
        )


def _validate_frames(values: pd.DataFrame, clusters: pd.DataFrame) -> None:
    for name, frame in [("values", values), ("clusters", clusters)]:
        if not isinstance(frame, pd.DataFrame):
            raise InputError(
                f"SufficientStatistics.{name} must be a DataFrame, got {type(frame).__name__}. "
                "Select columns with double brackets, as in records[['item']]."
            )
        if frame.columns.empty or frame.columns.has_duplicates:
            raise InputError(
                f"SufficientStatistics.{name} needs at least one column, and unique column names, "
                f"got {list(frame.columns)}."
            )
    if len(clusters) != len(values):
        raise InputError(
            f"SufficientStatistics.clusters has {len(clusters):,} rows, but values has {len(values):,}. "
            "Give the cluster labels of each row of values."
        )
    for column, cells in values.items():
        if (is_invalid := pd.isna(pd.to_numeric(cells.to_numpy(), errors="coerce"))).any():
            raise InputError(
                f"SufficientStatistics.values[{column!r}] must be numeric without NaN, but {is_invalid.sum():,} of "
                f"{len(cells):,} rows are not, such as {cells[is_invalid].tolist()[0]!r:.60}."
            )
    for factor, labels in clusters.items():
        if labels.hasnans:
            raise InputError(
                f"SufficientStatistics.clusters[{factor!r}] has no label in {labels.isna().sum():,} of "
                f"{len(labels):,} rows."
            )


class _Term(NamedTuple):
    """One term of an estimate. A change has two, and its baseline has the sign -1."""

    sign: int
    statistics: SufficientStatistics
    point_estimates: pd.Series[float]


def estimate_intervals(
    statistics: SufficientStatistics,
    seed: int,
    baseline: SufficientStatistics | None = None,
    get_bounds: Callable[[str], Bounds] = lambda _: UNBOUNDED,
) -> pd.DataFrame:
    """Return `value`, `low` and `high` of each metric or, with a `baseline`, of its paired change from that.

    `get_bounds` maps a metric's name to the range of its possible values.
    """
    value = point_estimates = statistics.compute_point_estimates()
    terms = [_Term(1, statistics, point_estimates)]
    if baseline is not None:
        terms.append(_Term(-1, baseline, baseline.compute_point_estimates()))
        value = value - terms[1].point_estimates.reindex(value.index)
    factor_deviations = [
        deviations
        for factor in statistics.clusters.columns
        if (deviations := _compute_deviations(terms, factor, seed)) is not None
    ]
    if not factor_deviations:
        return pd.DataFrame({"value": value, "low": np.nan, "high": np.nan})
    total = sum(factor_deviations[1:], factor_deviations[0])
    is_defined = (total.notna().mean() >= _MIN_DEFINED_FRACTION) & (statistics.cluster_counts >= MIN_CLUSTER_COUNT)
    offsets = total.quantile([0.025, 0.975]).T.where(is_defined).to_numpy()
    bounds = np.array([get_bounds(name) for name in value.index], float)
    cluster_counts = statistics.cluster_counts.to_numpy()[:, None].clip(1)
    # Where all n clusters agree, every resample is equal. A fraction 1 - 0.025^(1/n) of the population could still be
    # anywhere within the bounds, which gives the Clopper-Pearson interval for a rate of 0 or 100.
    is_degenerate = (np.ptp(offsets, axis=1, keepdims=True) < 1e-9) & np.isfinite(bounds).all(1, keepdims=True)
    degenerate_offsets = (1 - 0.025 ** (1 / cluster_counts)) * (bounds - point_estimates.to_numpy()[:, None])
    offsets = np.where(is_degenerate, degenerate_offsets, offsets)
    table = value.to_numpy()[:, None] + np.c_[np.zeros(len(value)), offsets]
    return pd.DataFrame(table.clip(*bounds.T[..., None]) if baseline is None else table, value.index, _INTERVAL_COLUMNS)


def _compute_deviations(terms: list[_Term], factor: str, seed: int) -> pd.DataFrame | None:
    """Return the expanded deviations [resample, metric] due to `factor`, or None if no term varies with it."""
    metric_names = terms[0].point_estimates.index
    # A term with one cluster of a factor, such as one few-shot draw, does not vary with that factor.
    if not (terms := [term for term in terms if term.statistics.clusters[factor].nunique() > 1]):
        return None
    labels = pd.Index(pd.concat([term.statistics.clusters[factor] for term in terms]).unique()).sort_values()
    deviations = [
        sign * (_resample_metrics(statistics, factor, labels, seed) - point_estimates).reindex(columns=metric_names)
        for sign, statistics, point_estimates in terms
    ]
    return sum(deviations[1:], deviations[0]) * _compute_expansion_factor(len(labels))


def _resample_metrics(statistics: SufficientStatistics, factor: str, labels: pd.Index[str], seed: int) -> pd.DataFrame:
    codes = labels.get_indexer(pd.Index(statistics.clusters[factor]))
    cluster_count = min(len(labels), _MAX_CLUSTER_COUNT)
    if cluster_count < len(labels):
        codes = np.random.default_rng(seed).permutation(len(labels))[codes] % cluster_count
    columns = statistics.values.to_numpy(float).T
    cluster_sums = np.stack([np.bincount(codes, column, cluster_count) for column in columns], axis=1)
    return statistics.evaluate_sums(_draw_cluster_weights(cluster_count, seed, str(factor)) @ cluster_sums)


@lru_cache(maxsize=4)
def _draw_cluster_weights(cluster_count: int, seed: int, factor: str) -> FloatArray:
    """Return how often each resample draws each cluster: [resample, cluster]."""
    rng = np.random.default_rng([seed, zlib.crc32(factor.encode())])
    draws = rng.integers(cluster_count, size=(RESAMPLE_COUNT, cluster_count))
    flat_indices = draws + np.arange(RESAMPLE_COUNT)[:, None] * cluster_count
    return np.bincount(flat_indices.ravel(), minlength=draws.size).reshape(draws.shape).astype(float)


def _compute_expansion_factor(cluster_count: int) -> float:
    from scipy.special import ndtri, stdtrit

    return float(np.sqrt(cluster_count / (cluster_count - 1)) * stdtrit(cluster_count - 1, 0.975) / ndtri(0.975))
