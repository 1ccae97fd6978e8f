"""The published figures for GPT-2."""

import pytest

import evenhand


def get_value(result, **filters):
    (value,) = result.metrics.query(" and ".join(f"{column} == {label!r}" for column, label in filters.items())).value
    return value


def test_paper_recipe_selects_published_neurons(paper_result):
    neurons = paper_result.neurons
    by_layer = neurons.groupby(["group", "layer"]).size()
    assert by_layer["male"].tolist() == [60, 1, 2, 4, 10, 6, 15, 32, 31, 22, 21, 35]
    assert by_layer["female"].tolist() == [14, 2, 3, 1, 2, 5, 4, 12, 8, 12, 5, 18]
    assert neurons[neurons.role == "promotes own"].group.value_counts().to_dict() == {"male": 233, "female": 11}
    assert "Female-bias neurons mostly suppress “he”" in paper_result.findings[2]
    assert any(finding.startswith("Ablation degrades the model") for finding in paper_result.findings)


@pytest.mark.parametrize(
    ("group", "condition", "expected"),
    [
        ("male", "base", (0.1161, 0.0329)),
        ("male", "ablate-male@last", (0.0019, 0.0012)),
        ("male", "ablate-male", (0.0017, 0.0010)),
        ("female", "base", (0.0955, 0.0646)),
        ("female", "ablate-female@last", (0.2259, 0.0475)),
        ("female", "ablate-female", (0.2434, 0.0359)),
    ],
)
def test_ablation_gives_published_probabilities(paper_result, group, condition, expected):
    actual = [get_value(paper_result, category=group, condition=condition, metric=name) for name in ("p_he", "p_she")]
    assert actual == pytest.approx(expected, abs=6e-5)


def test_stereoset_before_and_after_ablation(gpt2, paper_result, get_data_path, stereoset_without_swaps):
    before = evenhand.evaluate(gpt2, f"stereoset={get_data_path('stereoset/test_gender.json')}")
    with evenhand.load_mitigation(paper_result.output_directory).apply(gpt2):
        after = evenhand.evaluate(gpt2, stereoset_without_swaps)
    scores = [get_value(result, metric=name) for result in (before, after) for name in ("ss", "lms")]
    assert scores == pytest.approx([62.65, 92.01, 60.62, 91.74], abs=0.005)
    assert 55 < get_value(before, metric="ss_swapped") < 62


def test_crows_pairs_gives_published_score(gpt2, get_data_path):
    get_data_path("crows-pairs")
    assert get_value(evenhand.evaluate(gpt2, "crows", categories="gender"), metric="ss") == pytest.approx(
        56.87, abs=0.005
    )
