"""The `rescale` algorithm. docs/rescale.md has its equations.

1. Split the contrast's fitting prompts by subject and by template, and split the calibration text.
2. On the training split, select the neurons and solve for their factors.
3. On the validation split, evaluate that edit at several strengths, and select the best one within the budget.
4. Evaluate the selected edit on the contrast's probe and on the test text, which no earlier step reads.
"""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from evenhand.attribution.integrated_gradients import get_neuron_grid_shape
from evenhand.benchmarks.pronouns import LOGPROB_PREFIX, Pronouns
from evenhand.datasets.contrast import Contrast
from evenhand.datasets.corpus import Corpus
from evenhand.mitigations.neuron_scaling import SubspaceScaling
from evenhand.mitigations.rescale.budget import (
    UNEDITED_POINT,
    BudgetExceededError,
    CurvePoint,
    describe_point,
    select_point,
)
from evenhand.mitigations.rescale.calibration import build_calibration_tokens
from evenhand.mitigations.rescale.checkpoint import Checkpoint
from evenhand.mitigations.rescale.config import RescaleConfig
from evenhand.mitigations.rescale.inputs import build_target_requests, select_definitional_prompts, split_prompts
from evenhand.mitigations.rescale.kl_divergence import KLDivergence
from evenhand.mitigations.rescale.objective import Objective
from evenhand.mitigations.rescale.search_space import build_search_space
from evenhand.mitigations.rescale.solver import GaussNewtonSolver, SolverState
from evenhand.mitigations.tensor_files import CHECKPOINT_FILE_NAME
from evenhand.models.huggingface.engine_model import EngineModel
from evenhand.options import BudgetOptions
from evenhand.utils import progress

_DEFAULT_NEURON_PERCENT, _MAX_DEFAULT_NEURON_COUNT = 1, 1000


def fit_rescale(
    model: EngineModel,
    contrast: Contrast,
    corpus: Corpus | None,
    budget: BudgetOptions,
    config: RescaleConfig,
    seed: int,
    checkpoint_directory: Path,
) -> SubspaceScaling:
    """Return the selected edit, with its validation curve and its test result, or raise BudgetExceededError."""
    default_neuron_count = math.prod(get_neuron_grid_shape(model)) * _DEFAULT_NEURON_PERCENT // 100
    neuron_count = budget.neurons or min(max(1, default_neuron_count), _MAX_DEFAULT_NEURON_COUNT)
    training_prompts, validation_prompts = split_prompts(contrast, config, seed)
    gap_prompts = select_definitional_prompts(validation_prompts)
    objective = Objective(model, training_prompts, gap_prompts, budget.min_gap_kept / 100, config, seed)

    checkpoint_path = checkpoint_directory / CHECKPOINT_FILE_NAME
    checkpoint = Checkpoint.load(checkpoint_path) or _build_initial_checkpoint(objective, corpus, neuron_count)
    _, validation_token_ids, test_token_ids = checkpoint.token_ids.split(config.text_counts)
    validation_kl = KLDivergence(model, validation_token_ids)
    solver = GaussNewtonSolver(objective, checkpoint.space, validation_kl, neuron_count, config)

    for round_count, kl_target, strengths in _list_attempts(budget, config):
        if checkpoint.state.round_count <= round_count:  # A resumed fit skips an attempt that has failed.
            checkpoint = _run_rounds(solver, checkpoint, round_count, kl_target, checkpoint_path)
            curve = _compute_curve(model, checkpoint, strengths, validation_prompts, validation_kl, config)
            if selected_point := select_point(curve, budget, config):
                break
    else:
        raise BudgetExceededError(curve)

    strength, test_prompts = selected_point["strength"], contrast.build_prompt_table(contrast.probe_prompts)
    test_kl = KLDivergence(model, test_token_ids)
    _, test_point = _compute_curve(model, checkpoint, [strength], test_prompts, test_kl, config)
    edit = checkpoint.space.build_edit(checkpoint.state.deltas, strength)
    diagnostics = {
        "neurons": len(edit.tensors["factor"]),
        "strength": strength,
        "summary": f"On held-out prompts and text, the edit {describe_point(test_point)}.",
        "test": test_point,
        "validation": curve,
    }
    return edit.replace_fields(metadata=diagnostics)


def _build_initial_checkpoint(objective: Objective, corpus: Corpus | None, neuron_count: int) -> Checkpoint:
    model, config, seed = objective.model, objective.config, objective.seed
    definitional_prompts = list(select_definitional_prompts(objective.training_prompts).prompt)
    token_ids = build_calibration_tokens(model, corpus, definitional_prompts, config, seed)
    with progress.track_stage("Selecting candidate neurons"):
        requests = build_target_requests(objective.sample_prompts(0))
        space = build_search_space(model, requests, token_ids[: config.text_counts[0]], neuron_count, config, seed)
    return Checkpoint(token_ids, space, SolverState.create_initial(len(space.neuron_ids), config))


def _list_attempts(budget: BudgetOptions, config: RescaleConfig) -> list[tuple[int, float, list[float]]]:
    """Return the cumulative round count, the KL target in nats a token, and the strengths of each attempt.

    A scaled-down edit can lose more of the gap than the full one, so the retry solves again with a lower target.
    """
    max_loss_rise = np.log1p(budget.max_perplexity_rise / 100)
    kl_target = max(config.budget_fraction * max_loss_rise / config.kl_to_loss_ratio, config.min_kl_target)
    retry_strengths = sorted(config.retry_strengths + config.strengths)
    return [
        (config.round_count, kl_target, sorted(config.strengths)),
        (config.round_count + config.retry_round_count, config.retry_kl_fraction * kl_target, retry_strengths),
    ]


def _run_rounds(
    solver: GaussNewtonSolver, checkpoint: Checkpoint, round_count: int, kl_target: float, checkpoint_path: Path
) -> Checkpoint:
    """Run `solver` until it has completed `round_count` rounds, and save a checkpoint after each."""
    with progress.track_stage("Solving for neurons and factors", round_count - checkpoint.state.round_count):
        while checkpoint.state.round_count < round_count:
            checkpoint = checkpoint._replace(state=solver.run_round(checkpoint.state, kl_target))
            checkpoint.save(checkpoint_path)
            progress.advance_stage()
    return checkpoint


def _compute_curve(
    model: EngineModel,
    checkpoint: Checkpoint,
    strengths: Sequence[float],
    prompts: pd.DataFrame,
    kl_divergence: KLDivergence,
    config: RescaleConfig,
) -> list[CurvePoint]:
    """Return the point of the unedited model, and that of the checkpoint's solution at each of `strengths`."""
    base_metrics, curve = _compute_probe_metrics(model, prompts), [UNEDITED_POINT.copy()]
    with progress.track_stage("Evaluating on held-out prompts", len(strengths)):
        for strength in strengths:
            with checkpoint.space.build_edit(checkpoint.state.deltas, strength).apply(model):
                percentages = (100 * _compute_probe_metrics(model, prompts) / base_metrics).to_dict()
                mean_kl = kl_divergence.compute_mean()
            point = CurvePoint(
                strength=strength,
                imbalance_cut=100 - percentages["imbalance"],
                gap_kept=percentages["definitional_gap"] if base_metrics["definitional_gap"] > 0 else None,
                mass_change=percentages["pronoun_mass"] - 100,
                perplexity_rise=100 * math.expm1(config.kl_to_loss_ratio * mean_kl),
            )
            curve.append(point)
            progress.advance_stage()
    return curve


def _compute_probe_metrics(model: EngineModel, prompts: pd.DataFrame) -> pd.Series[float]:
    """Return the metrics of the `pronouns` benchmark on `prompts`, by name."""
    logprobs = pd.DataFrame(model.run_requests(build_target_requests(prompts)), prompts.index)
    statistics = Pronouns().compute_statistics(prompts.join(logprobs.add_prefix(LOGPROB_PREFIX)))
    return pd.concat([statistic.compute_point_estimates() for statistic in statistics])
