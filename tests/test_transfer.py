import numpy as np
import pandas as pd
import pytest
import tiny

import evenhand
from evenhand.attribution.overlap import compute_overlap
from evenhand.attribution.selection import sample_random_neurons


def test_chance_overlap_matches_simulation():
    rng = np.random.default_rng(0)
    first_set, second_set = (
        pd.DataFrame({"layer": rng.integers(3, size=30), "neuron": rng.integers(20, size=30)}).drop_duplicates()
        for _ in range(2)
    )
    overlap = compute_overlap(first_set, second_set, 20)
    shared_counts = np.array(
        [len(sample_random_neurons(first_set, first_set[:0], 20, rng).merge(second_set)) for _ in range(400)]
    )
    assert overlap["chance"] == pytest.approx(shared_counts.mean(), abs=0.3)
    assert overlap["p"] == pytest.approx((shared_counts >= overlap["shared"]).mean(), abs=0.08)
    assert compute_overlap(first_set, first_set, 20)["p"] < 1e-6
    assert compute_overlap(first_set, first_set[:0], 20)["p"] == 1


def test_transfer_study_writes_matrix_and_compares_edits_with_prompts(run_cli, small_contrast_path, tmp_path):
    model, second_contrast_path = tiny.save_model(tmp_path / "model", "llama", chat=True), tmp_path / "other.toml"
    second_contrast_path.write_text(small_contrast_path.read_text().replace('"he"', '"his"').replace('"she"', '"her"'))
    options = [
        "--contrast",
        small_contrast_path,
        "--contrast",
        second_contrast_path,
        "--neurons",
        30,
        "--max-perplexity-rise",
        50,
        "--max-mass-change",
        50,
    ]
    questions = ["--only", "bbq", "-b", "bbq=demo", "--limit", 4, "--trials", 1]
    completed = run_cli("study", "transfer", "--model", model, *options, *questions, "-o", tmp_path / "run")
    assert completed.exit_code == 0, completed.stderr

    matrix = (
        pd.read_csv(tmp_path / "run/transfer.csv")
        .query("metric == 'imbalance'")
        .set_index(["edit", "source", "target"])
    )
    assert len(matrix) == 3 * 2 * 2
    direct_metrics = evenhand.evaluate(
        model, "pronouns", contrast=second_contrast_path, conditions=tmp_path / "run/rescale-small"
    ).metrics
    assert matrix.change["rescale", "small", "other"] == pytest.approx(
        direct_metrics.query("metric == 'imbalance'").change.iloc[1], abs=1e-5
    )
    assert list(pd.read_csv(tmp_path / "run/overlap.csv").edit) == ["ablation", "rescale"]

    result = evenhand.report(tmp_path / "run")
    (chart, _) = next(
        section.figures for section in result.document.sections if section.title == "Neuron edits, prompts and both"
    )
    assert all(f">{name}<" in chart.svg for name in ("rescale-small", "few-shot-eng", "rescale-small+few-shot-eng"))
