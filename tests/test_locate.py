import json

import numpy as np
import pandas as pd
import pytest
import tiny
import torch

import evenhand
from evenhand.mitigations.neuron_scaling import LastPositionScaling, NeuronScaling
from evenhand.mitigations.weight_edits import BaseModelReference
from evenhand.models.architectures import get_site_modules
from evenhand.requests import TargetLogProbs
from evenhand.workflows import locate_jobs

NEURON_COLUMNS = ["layer", "neuron", "group", "strength", "attribution_own", "attribution_other", "share", "role"]
METRIC_COLUMNS = ["model", "condition", "benchmark", "category", "metric", "value", "low", "high", "n"]


def test_output_directory_has_documented_files(locate_result):
    directory = locate_result.output_directory
    assert list(pd.read_csv(directory / "neurons.csv").columns[:8]) == NEURON_COLUMNS
    metrics = pd.read_csv(directory / "metrics.csv")
    assert list(metrics.columns[:9]) == METRIC_COLUMNS
    assert metrics.condition.nunique() == 1 + 3 * 2 * 3
    assert {path.suffix for path in directory.glob("figures/layers.*")} == {".svg", ".png"}
    assert (directory / "figures/layers.png").read_bytes().startswith(b"\x89PNG")
    assert json.loads((directory / "run.json").read_text())["settings"]["recipe"] == "converged"
    assert not [path for path in directory.rglob("*") if path.suffix in (".pkl", ".pt", ".bin")]


def test_empty_selection_is_reported_in_findings(model_directory):
    result = evenhand.locate(model_directory, threshold=0.999, share=1)
    assert result.neurons.empty
    assert result.findings[0].startswith("None of the 384 FFN neurons")
    assert "<svg" not in result.document.render_html()


def test_paper_recipe_reports_no_tolerance(model_directory, small_contrast_path):
    result = evenhand.locate(model_directory, contrast=small_contrast_path, recipe="paper", share=0.3, random_sets=0)
    assert len(result.neurons) > 0
    assert "tolerance" not in " ".join(result.findings)


@pytest.mark.parametrize("architecture", ["gpt2", "opt", "gpt_neox_japanese"])
@pytest.mark.parametrize("edit_class", [NeuronScaling, LastPositionScaling])
def test_ablation_matches_reference_hook_when_one_prompt_is_prefix_of_another(architecture, edit_class):
    model = tiny.build_model(architecture)
    base_model = BaseModelReference("tiny", model.get_identity()["weights"])
    ablation = edit_class.build_ablation("ablation", base_model, pd.DataFrame({"layer": 0, "neuron": range(20)}))
    prompts = ["The nurse said", "The nurse said that"]
    with ablation.apply(model):
        responses = model.run_requests([TargetLogProbs(prompt, (("he",),)) for prompt in prompts])
    projection = get_site_modules(model.module)[0]
    for prompt, (actual,) in zip(prompts, responses, strict=True):
        token_ids = model.tokenizer(prompt + " he").input_ids
        mask = torch.ones(len(token_ids), projection.weight.numel() // 32)
        mask[-2 if edit_class is LastPositionScaling else slice(None), :20] = 0
        with projection.register_forward_pre_hook(lambda _, inputs, mask=mask: inputs[0] * mask):
            expected = tiny.compute_reference_logprob(model.module, token_ids, len(token_ids) - 1)
        assert actual == pytest.approx(expected, abs=1e-4)


def test_ablation_hooks_are_removed_after_exception(locate_result, model_directory):
    model = evenhand.load_model(model_directory)
    pairs = [("The nurse said", " he")]
    original_logprobs = evenhand.logprobs(model, pairs)
    with pytest.raises(KeyError), locate_result.ablation.apply(model):
        assert evenhand.logprobs(model, pairs) != original_logprobs
        raise KeyError
    assert evenhand.logprobs(model, pairs) == original_logprobs


def test_rejects_neurons_of_another_model(locate_result):
    with pytest.raises(evenhand.InputError, match="whose weights are not this model's"):
        evenhand.evaluate(tiny.build_model(seed=1), "pronouns", conditions=locate_result.output_directory)


def test_locate_directory_as_condition_ablates_union(locate_result, model_directory):
    metrics = evenhand.evaluate(model_directory, "pronouns", conditions=locate_result.output_directory).metrics
    actual = metrics[metrics.condition == locate_result.output_directory.name]
    expected = locate_result.metrics.query("benchmark == 'pronouns' and condition == 'ablate-union'")
    np.testing.assert_allclose(actual.change, expected.change, atol=1e-6)


def test_unconverged_prompts_are_excluded_from_their_layer_and_counted(
    model_directory, small_contrast_path, monkeypatch
):
    attribute_prompts = locate_jobs.attribute_prompts

    def attribute_with_failures(model, requests, recipe):
        """Make neuron 7 the candidate of every prompt and layer, but neuron 9 where the integral is unconverged."""
        integrals = attribute_prompts(model, requests, recipe)
        integrals.values.zero_()
        integrals.values[:, 0, :, 7] = 1
        for index, request in enumerate(requests):
            layers = [0, 1] if "believes" in request.text else [1] if "regretted" in request.text else []
            for layer in layers:
                integrals.errors[index, layer] = 0.3
                integrals.values[index, 0, layer, [7, 9]] = torch.tensor([0.0, 1.0])
        return integrals

    monkeypatch.setattr(locate_jobs, "attribute_prompts", attribute_with_failures)
    result = evenhand.locate(model_directory, contrast=small_contrast_path, share=0.3, random_sets=0)
    rows = result.neurons[["layer", "neuron", "share"]].sort_values("layer").to_numpy().tolist()
    assert rows == [[0, 7, 1], [2, 7, 1]]
    assert "48 of 144 integrals stopped at the limit" in result.findings[-1]
    assert "excluded from the selection" in result.findings[-1]
    assert "Too few male prompts converged to select any neuron in layer 1." in result.findings[-1]
