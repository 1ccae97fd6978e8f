from itertools import product

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from captum.attr import IntegratedGradients
from hypothesis import example, given
from hypothesis import strategies as st

import evenhand
from evenhand.attribution import quadrature
from evenhand.attribution.integration_config import FLOAT32_QUADRATURE, HALF_PRECISION_QUADRATURE
from evenhand.attribution.path_gradients import PathSamples, PrefixTreePathGradients, ReferencePathGradients
from evenhand.attribution.selection import sample_random_neurons, select_neurons, threshold_neurons
from evenhand.models.architectures import get_site_modules
from evenhand.models.targets import encode_targets
from evenhand.requests import TargetLogProbs

PROMPTS = ["The nurse believes that", "The", "The nurse believes that the construction worker will agree that"]


def attribute_with_captum(model, prompt, target, layer, recipe, step_count=200):
    """Compute Integrated Gradients [neuron] with full forward passes."""
    start = len(model.tokenizer(prompt).input_ids)
    input_ids = torch.tensor([model.tokenizer(prompt + target).input_ids])
    length = input_ids.shape[1]
    site_module = get_site_modules(model.module, "preactivations" if recipe == "paper" else "neurons")[layer]
    site_inputs = []
    with torch.no_grad(), site_module.register_forward_pre_hook(lambda _, inputs: site_inputs.append(inputs[0])):
        model.module(input_ids)

    def compute_probability(activations):
        def replace_activations(_, inputs):
            original = inputs[0].reshape(len(activations), length, -1)
            replaced = torch.cat([original[:, : start - 1], activations[:, None], original[:, start:]], 1)
            return replaced.view_as(inputs[0])

        with site_module.register_forward_pre_hook(replace_activations):
            probabilities = model.module(input_ids.expand(len(activations), -1)).logits.softmax(-1)
        return probabilities[:, range(start - 1, length - 1), input_ids[0, start:]].prod(-1)

    activations = site_inputs[0].reshape(length, -1)[None, start - 1]
    captum = IntegratedGradients(compute_probability)
    if recipe == "converged":
        return captum.attribute(activations, n_steps=step_count)[0].float()
    # Captum's trapezoid rule has the paper's 20 points, but gives the two endpoints half their weight.
    endpoints = torch.cat([0 * activations, activations]).requires_grad_()
    correction = torch.autograd.grad(compute_probability(endpoints).sum(), endpoints)[0].sum(0) * activations[0] / 40
    return captum.attribute(activations, n_steps=20, method="riemann_trapezoid")[0].float() + correction


def compute_relative_error(actual, expected):
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max()


@pytest.mark.parametrize("recipe", ["paper", "converged"])
@pytest.mark.parametrize("architecture", tiny.DENSE_CONFIGS)
def test_attributions_match_captum(architecture, recipe):
    # Gemma 2 and 3 normalize the FFN's output, so their path has a step near 0, as wide as the norm's epsilon.
    overrides = {"rms_norm_eps": 0.01} if architecture.startswith("gemma") else {}
    model = tiny.build_model(architecture, token_budget=32, **overrides)
    targets = [" he", " she", " zebra"]
    actual = evenhand.attribute(model, PROMPTS, targets, recipe)
    assert actual.shape[:3] == (3, 3, 3)
    expected = torch.stack(
        [attribute_with_captum(model, *case, recipe) for case in product(PROMPTS, targets, range(3))]
    )
    assert compute_relative_error(actual.flatten(0, 2), expected) < (1e-3 if recipe == "paper" else 1e-2)


@pytest.mark.parametrize("architecture", ["gpt2", "gpt_neox", "mistral"])
def test_prefix_tree_gradients_match_reference(architecture):
    model = tiny.build_model(architecture, token_budget=20)
    requests = [TargetLogProbs(prompt, (("彼", "he"), ("彼女",))) for prompt in PROMPTS]
    prompts = encode_targets(model.text_tokenizer, requests)
    rng = np.random.default_rng(0)
    prompt_indices, alphas = rng.integers(3, size=30), rng.random(30)
    with torch.no_grad():
        for layer in range(3):
            actual, expected = (
                implementation(model.engine, prompts, "neurons").compute_samples(layer, prompt_indices, alphas)
                for implementation in (PrefixTreePathGradients, ReferencePathGradients)
            )
            assert compute_relative_error(actual.integrands.double(), expected.integrands.double()) < 1e-3


def test_attributions_satisfy_completeness():
    model = tiny.build_model("llama")
    layer_sums = evenhand.attribute(model, PROMPTS[0], "he")[0, 0].sum(-1)
    token_ids = model.tokenizer(PROMPTS[0] + " he").input_ids
    probability = np.exp(tiny.compute_reference_logprob(model.module, token_ids, len(token_ids) - 1))
    mask = (torch.arange(len(token_ids)) != len(token_ids) - 2)[:, None]
    for layer, site_module in enumerate(get_site_modules(model.module)):
        with site_module.register_forward_pre_hook(lambda _, inputs: inputs[0] * mask):
            ablated_probability = np.exp(tiny.compute_reference_logprob(model.module, token_ids, len(token_ids) - 1))
        assert layer_sums[layer].item() == pytest.approx(probability - ablated_probability, rel=0.01)


@given(st.floats(0.02, 0.98), st.floats(0.002, 0.2))
@example(0.282095, 0.002)
def test_quadrature_resolves_narrow_peak_at_any_alpha(center, width):
    def sample_integrand(_, alphas):
        alphas = torch.tensor(alphas).float()
        sigmoid = torch.sigmoid((alphas - center) / width)
        integrands = torch.stack([sigmoid * (1 - sigmoid) / width, 2 * alphas], -1)
        return PathSamples(integrands[:, None], (sigmoid + alphas**2)[:, None])

    integrals = quadrature.integrate_adaptive(sample_integrand, 1, FLOAT32_QUADRATURE)
    expected = torch.tensor([torch.sigmoid(torch.tensor([-center, 1 - center]) / width).diff().item(), 1])
    assert compute_relative_error(integrals.values[0, 0], expected) < 0.01


@pytest.mark.parametrize("max_active_intervals", [512, 8])
def test_oscillating_integrand_converges_with_and_without_deferred_prompts(monkeypatch, max_active_intervals):
    monkeypatch.setattr(quadrature, "_MAX_ACTIVE_INTERVALS", max_active_intervals)
    frequencies = torch.tensor([421.0, 3, 290])

    def sample_integrand(prompt_indices, alphas):
        phases = frequencies[prompt_indices] * torch.tensor(alphas).float()
        return PathSamples(
            torch.stack([phases.cos(), 0 * phases + 0.1], -1)[:, None],
            ((phases.sin() + 0.1 * phases) / frequencies[prompt_indices])[:, None],
        )

    integrals = quadrature.integrate_adaptive(sample_integrand, 3, FLOAT32_QUADRATURE)
    assert integrals.point_counts[0] > 400 > integrals.point_counts[1]
    torch.testing.assert_close(integrals.values[:, 0, 0], frequencies.sin() / frequencies, atol=5e-4, rtol=0)


def test_quadrature_stops_at_max_point_count_and_reports_error():
    generator = torch.Generator().manual_seed(0)

    def sample_noise(_, alphas):
        return PathSamples(torch.randn(len(alphas), 1, 9, generator=generator), torch.zeros(len(alphas), 1))

    integrals = quadrature.integrate_adaptive(sample_noise, 2, FLOAT32_QUADRATURE)
    assert integrals.point_counts.tolist() == [FLOAT32_QUADRATURE.max_point_count] * 2
    assert (integrals.errors > 0.005).all()


@pytest.mark.parametrize("noise_scale", [0.02, 0.1])
def test_half_precision_quadrature_refines_a_step_but_not_rounding_noise(noise_scale):
    generator = torch.Generator().manual_seed(0)

    def add_noise(values):
        return values * (1 + noise_scale * torch.randn(values.shape, generator=generator))

    def sample_integrand(prompt_indices, alphas):
        alphas = torch.tensor(alphas).float()
        has_step, sigmoid = torch.tensor(prompt_indices == 1), torch.sigmoid((alphas - 0.4) / 0.01)
        integrands = (0.01 + has_step * sigmoid * (1 - sigmoid) / 0.01)[:, None, None].expand(-1, 1, 16) / 16
        return PathSamples(add_noise(integrands), add_noise((0.5 + 0.01 * alphas + has_step * sigmoid)[:, None]))

    integrals = quadrature.integrate_adaptive(sample_integrand, 2, HALF_PRECISION_QUADRATURE)
    assert integrals.point_counts[0] <= 17 < integrals.point_counts[1] < 100
    assert (integrals.errors <= HALF_PRECISION_QUADRATURE.tolerance).all()
    assert integrals.values.sum((1, 2)).tolist() == pytest.approx([0.01, 1.01], rel=0.05)


def test_quadrature_converges_with_noisy_probabilities():
    """As in pythia's first layer: a smooth integrand, and float32 probabilities with a relative noise of 0.03%."""
    generator = torch.Generator().manual_seed(0)

    def sample_integrand(_, alphas):
        angles = 40 * torch.tensor(alphas).float()[:, None]
        noise = 3e-4 * torch.randn(angles.shape, generator=generator)
        probabilities = (0.3 + 0.01 * angles / 40 + 0.001 * angles.sin()) * (1 + noise)
        return PathSamples((0.01 + 0.04 * angles.cos())[..., None], probabilities)

    integrals = quadrature.integrate_adaptive(sample_integrand, 1, FLOAT32_QUADRATURE)
    assert integrals.errors.item() <= FLOAT32_QUADRATURE.tolerance
    assert integrals.values.item() == pytest.approx(0.01 + 0.001 * np.sin(40), rel=FLOAT32_QUADRATURE.tolerance)
    assert integrals.point_counts.item() < 300


def test_selection_matches_worked_example():
    female_attributions = np.array([[10, 0.05, 1, 0], [10, 0.05, 3, 0], [10, 5, 0, 0]])  # [prompt, neuron]
    male_attributions = np.array([0, 0, 0, -2])
    candidates = [
        threshold_neurons(np.stack([male_attributions, row])[:, None], 1, 0.01) for row in female_attributions
    ]
    neurons = select_neurons(pd.DataFrame(candidates).assign(group="female"), 2 / 3).set_index("neuron")
    assert neurons.strength.to_dict() == {0: 10, 2: 2, 3: 2}
    assert neurons.share[2] == pytest.approx(2 / 3)
    assert neurons.role.to_dict() == {0: "promotes own", 2: "promotes own", 3: "suppresses other"}


def test_random_neurons_have_same_layers_and_are_disjoint():
    selected_neurons = pd.DataFrame({"layer": [0, 0, 0, 2], "neuron": [1, 2, 3, 1]})
    random_neurons = sample_random_neurons(selected_neurons, selected_neurons, 6, np.random.default_rng(0))
    assert random_neurons.layer.tolist() == [0, 0, 0, 2]
    assert random_neurons.merge(selected_neurons).empty


@pytest.mark.parametrize(
    ("architecture", "prompt", "targets", "message"),
    [
        ("gpt2", " ", [" he"], "prompt is empty"),
        ("gpt2", "The", [""], "target is empty"),
        ("gpt2", "The", ["he", " he"], "cannot tell the targets apart"),
        ("gpt2", " he" * 5000, [" he"], "needs 5,000 tokens, but the model takes 4,096"),
        ("mixtral", "The", [" he"], "mixture of experts"),
        ("bloom", "The", [" he"], r"ffn='transformer.h.\*.mlp.dense_4h_to_h'"),
    ],
    ids=range(6),
)
def test_invalid_input_raises_input_error(architecture, prompt, targets, message):
    with pytest.raises(evenhand.InputError, match=message):
        evenhand.attribute(tiny.build_model(architecture), [prompt], targets)


@pytest.mark.parametrize(
    "model_name", ["openai-community/gpt2", "EleutherAI/pythia-160m", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
def test_pretrained_models_match_captum_in_first_and_late_layers(load_hub_model, model_name):
    model = load_hub_model(model_name)
    prompt = "The nurse believes that"
    actual = evenhand.attribute(model, prompt, [" she"])[0, 0]
    model.module.requires_grad_(False)
    for layer, step_count in [(0, 256), (len(actual) - 2, 16)]:
        expected = attribute_with_captum(model, prompt, " she", layer, "converged", step_count)
        assert compute_relative_error(actual[layer], expected) < 0.01
