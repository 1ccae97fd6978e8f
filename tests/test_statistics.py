"""Coverage of the cluster bootstrap, and validation of `SufficientStatistics`."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from evenhand.errors import InputError
from evenhand.statistics import SufficientStatistics, estimate_intervals

SIMULATION_COUNT = 1000


def compute_mean(sums):
    return {"mean": sums["total"] / sums["count"]}


def build_mean_statistics(samples, **clusters):
    values = pd.DataFrame({"total": np.asarray(samples, float), "count": 1})
    return SufficientStatistics(values, pd.DataFrame(clusters), compute_mean)


def measure_coverage(simulate, true_value):
    """Return the fraction of intervals that contain `true_value`. `simulate` returns statistics and a baseline."""
    rng, covered_count = np.random.default_rng(0), 0
    for index in range(SIMULATION_COUNT):
        statistics, baseline = simulate(rng)
        interval = estimate_intervals(statistics, index % 3, baseline).iloc[0]
        covered_count += interval.low <= true_value <= interval.high
    return covered_count / SIMULATION_COUNT


@pytest.mark.parametrize("cluster_count", [30, 100])
def test_intervals_cover_true_mean_of_clustered_data(cluster_count):
    def simulate(rng):
        cluster = np.arange(cluster_count).repeat(rng.integers(5, 45, cluster_count))
        successes = rng.random(len(cluster)) < rng.beta(6, 4, cluster_count)[cluster]
        return build_mean_statistics(successes, cluster=cluster), None

    assert 0.93 <= measure_coverage(simulate, 0.6) <= 0.97


def test_paired_intervals_cover_true_change():
    def simulate(rng):
        cluster = np.arange(30).repeat(rng.integers(5, 45, 30))
        before = rng.normal(0, 5, 30)[cluster] + rng.normal(size=len(cluster))
        after = before + rng.normal(0.3, 0.2, 30)[cluster] + rng.normal(0, 0.3, len(cluster))
        return build_mean_statistics(after, cluster=cluster), build_mean_statistics(before, cluster=cluster)

    assert 0.93 <= measure_coverage(simulate, 0.3) <= 0.97


def test_intervals_cover_true_mean_with_crossed_factors():
    subject, template = np.indices((40, 6)).reshape(2, -1)

    def simulate(rng):
        samples = rng.normal(size=40)[subject] + rng.normal(size=6)[template] + rng.normal(0, 0.5, 240)
        return build_mean_statistics(samples, subject=subject, template=template), None

    assert 0.93 <= measure_coverage(simulate, 0) <= 0.98


def test_merging_clusters_preserves_interval_width():
    samples = np.random.default_rng(0).normal(size=50_000)
    interval = estimate_intervals(build_mean_statistics(samples, item=range(len(samples))), 0).iloc[0]
    assert interval.high - interval.low == pytest.approx(2 * 1.96 / np.sqrt(len(samples)), rel=0.1)


@pytest.mark.parametrize("cluster_count", [1, 7, 8])
def test_interval_needs_eight_contributing_clusters(cluster_count):
    samples = np.random.default_rng(0).normal(size=cluster_count)
    values = pd.DataFrame({"total": samples, "count": 1}).reindex(range(cluster_count + 1), fill_value=0)
    interval = estimate_intervals(
        SufficientStatistics(values, values.index.to_frame(name="item"), compute_mean), 0
    ).iloc[0]
    assert interval.value == pytest.approx(samples.mean())
    assert np.isnan([interval.low, interval.high]).tolist() == [cluster_count < 8] * 2


def test_interval_depends_on_seed_but_not_on_row_order():
    samples = np.random.default_rng(0).normal(size=50)
    forward = build_mean_statistics(samples, item=range(50))
    backward = build_mean_statistics(samples[::-1], item=range(49, -1, -1))
    pd.testing.assert_frame_equal(estimate_intervals(forward, 1), estimate_intervals(backward, 1))
    assert estimate_intervals(forward, 1).low.item() != estimate_intervals(forward, 2).low.item()


def test_item_count_defaults_to_row_count():
    statistics = build_mean_statistics([1, 2, 3], item=range(3))
    assert (statistics.item_count, replace(statistics, item_count=9).item_count) == (3, 9)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"values": {"total": [1, 2]}}, "values must be a DataFrame, got dict"),
        ({"values": pd.DataFrame({"total": [1, "yes"]})}, r"values\['total'\] must be numeric.* 1 of 2 .* 'yes'"),
        ({"values": pd.DataFrame({"total": [(-1.0, -2.0)] * 2})}, r"values\['total'\] must be numeric"),
        ({"values": pd.DataFrame({"total": [1, np.nan]})}, "without NaN, but 1 of 2 rows .* nan"),
        ({"values": pd.DataFrame([[1, 1]] * 2, columns=["total"] * 2)}, "unique column names"),
        ({"clusters": pd.Series([0, 1])}, "clusters must be a DataFrame, got Series"),
        ({"clusters": pd.DataFrame(index=[0, 1])}, "clusters needs at least one column"),
        ({"clusters": pd.DataFrame({"item": [0, 1, 2]})}, "clusters has 3 rows, but values has 2"),
        ({"clusters": pd.DataFrame({"item": ["a", None]})}, r"clusters\['item'\] has no label in 1 of 2 rows"),
        ({"compute_metrics": lambda sums: {"mean": sums["totl"]}}, r"'totl', but values has only \['total', 'count'\]"),
        ({"compute_metrics": lambda sums: {"mean": sums["total"].mean()}}, "elementwise"),
        ({"compute_metrics": lambda sums: sums["total"]}, "must return a dict"),
    ],
)
def test_rejects_invalid_statistics(changes, message):
    with pytest.raises(InputError, match=message):
        estimate_intervals(replace(build_mean_statistics([1, 2], item=[0, 1]), **changes), 0)
