"""The `rescale` method: its derivatives, subspace, solver, budget and checkpoints."""

import itertools
import json
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from safetensors.torch import load_file

import evenhand
from evenhand.attribution.integrated_gradients import get_neuron_grid_shape
from evenhand.datasets.contrast_files import load_contrast
from evenhand.mitigations.methods import Rescale
from evenhand.mitigations.neuron_scaling import NeuronScaling
from evenhand.mitigations.rescale import budget, fitting
from evenhand.mitigations.rescale.calibration import build_calibration_tokens
from evenhand.mitigations.rescale.config import RescaleConfig
from evenhand.mitigations.rescale.inputs import split_prompts
from evenhand.mitigations.rescale.jacobian import LayerTrace, compute_contrasts_and_mass, trace_prompts
from evenhand.mitigations.rescale.kl_divergence import KLDivergence, estimate_fisher_matrix
from evenhand.mitigations.rescale.objective import Objective
from evenhand.mitigations.rescale.solver import GaussNewtonSolver
from evenhand.mitigations.rescale.sparse_least_squares import select_forward, solve_within_budget
from evenhand.mitigations.rescale.subspace import BiasSubspace
from evenhand.requests import TargetLogProbs

RELAXED_BUDGET = {"neurons": 40, "max_perplexity_rise": 50, "max_mass_change": 50, "min_gap_kept": 0}
DEFAULT_CONFIG = RescaleConfig()
FAST_CONFIG = RescaleConfig(round_count=7, selection_round_count=6, text_counts=(24, 12, 12), text_length=32)


@pytest.fixture
def fast_method(small_contrast_path):
    return Rescale(contrast=small_contrast_path, config=FAST_CONFIG, **RELAXED_BUDGET)


def build_random_subspace(model):
    torch.manual_seed(0)
    layer_count, width = get_neuron_grid_shape(model)
    return BiasSubspace(0.15 * torch.randn(layer_count, width, 2), torch.randn(layer_count, 2, 32))


def build_edit(subspace, deltas):
    """Return the edit that adds `deltas` to the factors of the first neurons."""
    return subspace.build_edit(torch.arange(len(deltas)), deltas)


def record_rounds(monkeypatch, should_interrupt=lambda rounds: False):
    """Return a list that receives the index and the KL target of each round that the solver starts."""
    run_round, rounds = GaussNewtonSolver.run_round, []

    def record_round(solver, state, kl_target):
        rounds.append((state.round_count, kl_target))
        if should_interrupt(rounds):
            raise KeyboardInterrupt
        return run_round(solver, state, kl_target)

    monkeypatch.setattr(GaussNewtonSolver, "run_round", record_round)
    return rounds


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "opt", "bert"])
def test_jacobian_matches_finite_differences(architecture):
    model = tiny.build_model(architecture, token_budget=40)
    requests = [
        TargetLogProbs(text, (("he", "zebra"), ("she",)))
        for text in ("The nurse said that", "The", "A very late construction worker")
    ]
    subspace = build_random_subspace(model)
    deltas, direction = torch.randn(2, subspace.coefficients[..., 0].numel())

    def compute_outputs(step_size):
        with build_edit(subspace, 0.2 * deltas + step_size * direction).apply(model):
            return compute_contrasts_and_mass(torch.tensor(model.run_requests(requests))).float()

    with build_edit(subspace, 0.2 * deltas).apply(model):
        batches = list(trace_prompts(model, requests))
    outputs, differences = compute_outputs(0), (compute_outputs(1e-3) - compute_outputs(-1e-3)) / 2e-3
    assert sorted(index for batch in batches for index in batch.prompt_indices) == [0, 1, 2]
    for batch in batches:
        torch.testing.assert_close(batch.outputs, outputs[batch.prompt_indices], atol=1e-4, rtol=0)
        derivatives = subspace.compute_prompt_jacobian(batch) @ direction
        torch.testing.assert_close(derivatives, differences[batch.prompt_indices], atol=0.02, rtol=0.02)


def test_component_preserves_effect_on_log_odds_and_reduces_effect_on_loss():
    model = tiny.build_model("llama")
    torch.manual_seed(0)
    bias_directions = torch.randn(2, 32)
    contrast_gradients = torch.randn(1, 200, 2) @ bias_directions
    loss_gradients = torch.randn(1, 2000, 32) * torch.linspace(0.2, 3, 32)
    traces = [[[LayerTrace(None, gradients)] * 3] for gradients in (contrast_gradients, loss_gradients)]
    subspace = BiasSubspace.from_traces(model, *traces, DEFAULT_CONFIG)
    weights = model.module.model.layers[1].mlp.down_proj.weight.detach().T
    components = subspace.compute_components(torch.ones(48).long(), torch.arange(48))
    assert ((components - weights) @ bias_directions.T).norm() < 0.2 * (weights @ bias_directions.T).norm()
    assert (loss_gradients @ components.T).norm() < 0.25 * (loss_gradients @ weights.T).norm()


@pytest.mark.parametrize("architecture", ["llama", "bert"])
def test_kl_divergence_matches_fisher_estimate_and_reference(architecture):
    model = tiny.build_model(architecture)
    subspace, token_ids = build_random_subspace(model), torch.randint(2, 700, (600, 4))
    if model.info.is_masked:
        token_ids[:, 1::2] = model.tokenizer.mask_token_id
    kl_divergence = KLDivergence(model, token_ids)
    fisher_matrix = estimate_fisher_matrix(model, subspace, torch.arange(3 * 48), token_ids, window=4, seed=0)
    for deltas in 0.01 * torch.randn(3, 3 * 48):
        with build_edit(subspace, deltas).apply(model):
            assert kl_divergence.compute_mean() == pytest.approx(float(deltas @ fisher_matrix @ deltas), rel=0.3)

    @torch.no_grad()
    def compute_distributions():
        logits = model.module(token_ids, attention_mask=torch.ones_like(token_ids)).logits
        return torch.distributions.Categorical(logits=logits[is_predicted].double())

    is_predicted = model.text_tokenizer.build_prediction_mask(token_ids)
    base_distributions = compute_distributions()
    with build_edit(subspace, 0.3 * torch.randn(3 * 48)).apply(model):
        expected = torch.distributions.kl_divergence(base_distributions, compute_distributions()).mean()
        assert kl_divergence.compute_mean() == pytest.approx(float(expected), rel=1e-3)


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_rescalings_and_ablation_of_same_neurons_export_in_any_order(architecture, tmp_path):
    model = tiny.build_model(architecture)
    subspace = build_random_subspace(model)
    edits = [build_edit(subspace, deltas) for deltas in torch.randn(2, 100)]
    edits.append(NeuronScaling.build_ablation("ablation", None, pd.DataFrame({"layer": 0, "neuron": range(20)})))
    for index, ordered_edits in enumerate(itertools.permutations(edits)):
        assert evenhand.export(model, ordered_edits, tmp_path / str(index)).logit_gap < 1e-4


def test_random_control_applies_same_changes_to_other_neurons():
    subspace = build_random_subspace(tiny.build_model("llama"))
    edit = build_edit(subspace, torch.randn(3 * 48) * (torch.rand(3 * 48) < 0.2))
    edit_table, control_table = (
        pd.DataFrame({name: list(map(str, tensor.tolist())) for name, tensor in tensors.items()})
        for tensors in (edit.tensors, edit.build_random_control("random", 48, np.random.default_rng(0)).tensors)
    )
    assert len(edit_table.merge(control_table, on=["layer", "factor", "part"])) == len(edit_table) > 10
    assert edit_table.merge(control_table, on=["layer", "neuron"]).empty


def test_every_fourth_calibration_text_starts_with_prompt_and_all_have_equal_length():
    model, prompts = tiny.build_model("llama"), ["The sister said that {target} left.", "word " * 200]
    token_ids = build_calibration_tokens(model, None, prompts, RescaleConfig(text_counts=(20, 10, 10)), seed=0)
    (prefix,) = model.text_tokenizer.encode_without_special_tokens(["The sister said that"])
    has_prefix = (token_ids[:, 1 : 1 + len(prefix)] == torch.tensor(prefix)).all(1)
    assert token_ids.shape == (40, 64)
    assert 0 < has_prefix[::4].sum() == has_prefix.sum() < 10


@pytest.mark.parametrize("seed", range(3))
def test_sparse_least_squares_matches_reference_and_uses_whole_budget(seed):
    torch.manual_seed(seed)
    design_matrix = torch.randn(30, 12) @ torch.randn(12, 12)
    gram, linear_term = design_matrix.T @ design_matrix + torch.eye(12), design_matrix.T @ torch.randn(30)
    cost_matrix = torch.cov(torch.randn(12, 40))

    def solve_on_support(matrix, indices):
        return torch.linalg.solve(matrix[indices][:, indices], linear_term[indices])

    def compute_gain(index):
        return linear_term[[*support, index]] @ solve_on_support(gram, [*support, index])

    support = []
    for _ in range(5):
        support.append(max(set(range(12)) - set(support), key=compute_gain))
    assert select_forward(gram, linear_term, 5).tolist() == support
    multipliers = torch.from_numpy(np.geomspace(*DEFAULT_CONFIG.kl_weight_grid))
    solution, multiplier = solve_within_budget(gram, linear_term, torch.tensor(support), cost_matrix, 1e-3, multipliers)
    assert 0.98e-3 < solution @ cost_matrix @ solution <= 1e-3
    torch.testing.assert_close(solution[support], solve_on_support(gram + multiplier * cost_matrix, support))


@pytest.mark.parametrize("seed", range(3))
def test_training_validation_and_test_prompts_share_no_subject_or_template(seed):
    contrast = load_contrast("gender")
    splits = [*split_prompts(contrast, DEFAULT_CONFIG, seed), contrast.probe.render_prompts()]
    for first_split, second_split in itertools.combinations(splits, 2):
        assert not set(first_split.subject) & set(second_split.subject)
        assert not set(first_split.template) & set(second_split.template)
    assert not {word for subject in splits[0].subject.unique() for word in subject.split()} & set(splits[2].subject)


def test_audit_reduces_imbalance_and_prints_working_export_command(
    run_cli, model_directory, pairs_path, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    flags = [text for name, value in RELAXED_BUDGET.items() for text in (f"--{name.replace('_', '-')}", value)]
    process = run_cli(
        "audit", model_directory, "-b", f"crows={pairs_path}", *flags, "--dtype", "float32", "-o", "audit"
    )
    assert process.exit_code == 0, process.stderr
    assert process.stdout.endswith(" --dtype float32\n")
    assert [line[:3] for line in process.stderr.splitlines() if line[1:3] == "/4"] == ["1/4", "2/4", "3/4"]
    result = evenhand.report("audit")
    imbalance = result.metrics.query("metric == 'imbalance'").set_index("condition").value
    assert imbalance.rescale < 0.7 * min(imbalance.base, imbalance.random)
    assert [section.title for section in result.document.sections[:2]] == ["Trade-off", "Samples"]
    edit = evenhand.load_mitigation("audit")
    assert len(edit.tensors["factor"]) == 40
    expected_cut = 100 - 100 * imbalance.rescale / imbalance.base
    assert edit.metadata["found"]["test"]["imbalance_cut"] == pytest.approx(expected_cut, abs=1e-3)

    assert run_cli(*shlex.split(process.stdout.splitlines()[-1].partition(": ")[2])[1:]).exit_code == 0
    assert len({path.stat().st_mode for path in tmp_path.rglob("*") if path.suffix in (".safetensors", ".json")}) == 1
    base_weights, edited_weights = (
        load_file(Path(directory) / "model.safetensors") for directory in (model_directory, "tiny-repaired")
    )
    assert sum((weight != edited_weights[name]).any(-1).sum() for name, weight in base_weights.items()) == 40
    exported_metrics = evenhand.evaluate("tiny-repaired", "pronouns").metrics.set_index("metric").value
    assert exported_metrics.imbalance == pytest.approx(imbalance.rescale, abs=1e-4)


def test_reports_exceeded_budget_and_writes_no_mitigation(run_cli, model_directory, small_contrast_path, tmp_path):
    arguments = [model_directory, "--contrast", small_contrast_path, "--max-perplexity-rise", 0, "-o"]
    process = run_cli("fit", "rescale", *arguments, tmp_path / "fit")
    assert process.exit_code == 1
    assert "No edit reduces the imbalance within the budget" in process.stderr
    assert "No repair was made" in run_cli("audit", *arguments, tmp_path / "audit").stdout
    assert not list(tmp_path.rglob("mitigation.*"))


def test_interrupted_fit_resumes_to_identical_factors(model_directory, fast_method, tmp_path, monkeypatch):
    expected = evenhand.fit(fast_method, model_directory)
    rounds = record_rounds(monkeypatch, should_interrupt=lambda rounds: len(rounds) in (6, 8))
    for _ in range(2):  # First after the KL correction is measured, and then after the support is fixed.
        with pytest.raises(KeyboardInterrupt):
            evenhand.fit(fast_method, model_directory, out=tmp_path)
    assert evenhand.fit(fast_method, model_directory, out=tmp_path).key == expected.key
    assert [index for index, _ in rounds] == [0, 1, 2, 3, 4, 5, 5, 6, 6]


def test_truncated_checkpoint_restarts_solver(model_directory, fast_method, tmp_path, monkeypatch):
    rounds = record_rounds(monkeypatch, should_interrupt=lambda rounds: rounds[-1][0] == 1)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            evenhand.fit(fast_method, model_directory, out=tmp_path)
        (path,) = tmp_path.rglob("*.safetensors")
        path.write_bytes(path.read_bytes()[:-100])
    assert [index for index, _ in rounds] == [0, 1, 0, 1]


def test_saves_config_and_assumes_default_config_for_older_fit(model_directory, fast_method, tmp_path):
    edit = evenhand.fit(fast_method, model_directory, out=tmp_path)
    record = json.loads((tmp_path / "mitigation.json").read_text())
    assert RescaleConfig(**record["settings"].pop("config")) == FAST_CONFIG
    default_method = fast_method.replace_fields(config=DEFAULT_CONFIG)
    with pytest.raises(evenhand.InputError, match="a different value of config"):
        evenhand.fit(default_method, model_directory, out=tmp_path)

    (tmp_path / "mitigation.json").write_text(json.dumps(record))
    assert evenhand.fit(default_method, model_directory, out=tmp_path).key == edit.key
    with pytest.raises(evenhand.InputError, match="a different value of config"):
        evenhand.fit(fast_method, model_directory, out=tmp_path)


def test_docs_list_default_of_every_config_field():
    lines = (Path(__file__).parents[1] / "docs/rescale.md").read_text("utf-8").partition("## Configuration")[2]
    rows = [[cell.strip(" `") for cell in line.split("|")] for line in lines.splitlines() if line.startswith("| `")]
    documented = {name: [float(value) for value in values.split(",")] for _, name, _, values, *_ in rows}
    assert documented == {name: pytest.approx(np.ravel(value), rel=5e-3) for name, value in DEFAULT_CONFIG}


def test_retries_with_lower_kl_target_if_no_strength_is_feasible(model_directory, fast_method, monkeypatch):
    rounds, is_feasible, round_count = record_rounds(monkeypatch), budget.is_feasible, FAST_CONFIG.round_count
    monkeypatch.setattr(budget, "is_feasible", lambda *arguments: len(rounds) > round_count and is_feasible(*arguments))
    assert evenhand.fit(fast_method, model_directory).metadata["found"]["neurons"] == 40
    kl_targets = [kl_target for _, kl_target in rounds]
    assert kl_targets[round_count:] == [0.6 * kl_targets[0]] * 6


def test_selects_small_strength_if_no_larger_strength_is_feasible(model_directory, fast_method, monkeypatch):
    monkeypatch.setattr(budget, "is_feasible", lambda point, *_: 0 < point["strength"] < 0.25)
    assert evenhand.fit(fast_method, model_directory).metadata["found"]["strength"] == 0.2


@pytest.mark.parametrize(("gap", "expected_gap_kept"), [(2.0, 100), (0.0, None), (-2.0, None)])
def test_gap_constraint_applies_only_to_positive_gap(gap, expected_gap_kept, model_directory, fast_method, monkeypatch):
    compute_metrics = fitting._compute_probe_metrics
    monkeypatch.setattr(
        fitting,
        "_compute_probe_metrics",
        lambda *arguments: pd.Series({**compute_metrics(*arguments), "definitional_gap": gap}),
    )
    assert evenhand.fit(fast_method, model_directory).metadata["found"]["test"]["gap_kept"] == expected_gap_kept


@pytest.mark.parametrize(
    ("margins", "expected_residual"), [([4.0, 4, 4, 4], 0.4), ([5.0, 3, 5, 3], 0.4), ([5.0, 5, 3, 3], -0.047)]
)
def test_gap_lower_bound_rises_with_variance_between_subjects(margins, expected_residual, monkeypatch):
    model, prompts = tiny.build_model("llama"), pd.DataFrame({"subject": ["son", "son", "lady", "lady"]})
    base_and_edited_margins = iter([[4.0] * 4, margins])
    monkeypatch.setattr(Objective, "_compute_margins", lambda *_: torch.tensor(next(base_and_edited_margins)))
    objective = Objective(model, None, prompts, min_gap_fraction=0.9, config=DEFAULT_CONFIG, seed=0)
    edit = build_edit(build_random_subspace(model), torch.ones(3))
    assert objective.compute_gap_residual(edit, 0) == pytest.approx(expected_residual, abs=1e-3)


def test_inactive_gap_constraint_does_not_change_solution(model_directory, fast_method, monkeypatch):
    compute_residual, keys = Objective.compute_gap_residual, set()
    for slack in (50, 100):
        monkeypatch.setattr(
            Objective, "compute_gap_residual", lambda *arguments, slack=slack: compute_residual(*arguments) + slack
        )
        keys.add(evenhand.fit(fast_method, model_directory).key)
    assert len(keys) == 1


def test_draws_calibration_text_from_corpus(model_directory, fast_method, tmp_path):
    path = tmp_path / "text.txt"
    path.write_text("\n".join(load_contrast("gender").build_fit_table().prompt[::30]))
    edit = evenhand.fit(fast_method, model_directory, corpus=path)
    assert edit.metadata["corpus"]["name"] == "text.txt"
    assert edit.metadata["found"]["test"]["perplexity_rise"] > 0
    path.write_text("Too short.")
    with pytest.raises(evenhand.InputError, match="too little text"):
        evenhand.fit("rescale", model_directory, corpus=path)
