"""Iterative null-space projection (Ravfogel et al. 2020), as Meade et al. (2022) run it.

Each round fits one-versus-rest linear SVMs without an intercept to the mean final hidden states of each group's
sentences and of neutral ones, and projects the states onto the null space of the SVMs' weights.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from evenhand.mitigations.projections.base import build_nullspace_projection, compute_pooled_states, flatten_classes
from evenhand.mitigations.weight_edits import Projection
from evenhand.models.huggingface.engine_model import EngineModel

_MAX_NEWTON_STEPS = 50
_MAX_STEP_HALVINGS = 20
_RELATIVE_TOLERANCE = 1e-6


def fit_inlp(model: EngineModel, classes: Sequence[Sequence[str]], round_count: int) -> Projection:
    """Remove one direction for each class in each round, up to half of the hidden size."""
    sentences, labels = flatten_classes(classes)
    states = torch.cat(list(compute_pooled_states(model, sentences)))
    class_signs = [(labels == label).double() * 2 - 1 for label in range(len(classes))]
    hidden_size = states.shape[1]
    directions = states.new_zeros(0, hidden_size)
    for _ in range(min(round_count, hidden_size // 2 // len(classes))):
        gram = states.T @ states
        weights = torch.stack([fit_linear_svm(states, gram, signs) for signs in class_signs])
        directions = torch.linalg.qr(torch.cat([directions, weights]).T).Q.T
        new_directions = directions[-len(classes) :]
        states -= states @ new_directions.T @ new_directions
    return build_nullspace_projection(directions, len(sentences))


def fit_linear_svm(states: Tensor, gram: Tensor, signs: Tensor) -> Tensor:
    """Return the w [hidden] that minimizes |w|²/2 + Σ max(0, 1 − sign · w·state)², like scikit-learn's `LinearSVC`.

    `states` is [sentence, hidden], `gram` is statesᵀ states, and `signs` [sentence] holds ±1. Final hidden states are
    ill-conditioned, so Newton's method takes a few steps where `LinearSVC` takes thousands.
    """

    def compute_loss(weights: Tensor) -> Tensor:
        return weights @ weights / 2 + (1 - signs * (states @ weights)).clamp(min=0).square().sum()

    weights = states.new_zeros(states.shape[1])
    was_active = torch.ones_like(signs, dtype=torch.bool)  # The samples with a nonzero hinge loss.
    hessian = gram + torch.eye(len(gram)) / 2
    for _ in range(_MAX_NEWTON_STEPS):
        step = torch.linalg.solve(hessian, states.T @ (signs * was_active)) - weights
        previous_loss = compute_loss(weights)
        trials = [weights + step / 2**halving_count for halving_count in range(_MAX_STEP_HALVINGS)]
        weights = next((trial for trial in trials if compute_loss(trial) <= previous_loss), weights)
        if previous_loss - compute_loss(weights) < _RELATIVE_TOLERANCE * previous_loss:
            break
        is_active = signs * (states @ weights) < 1
        added, removed = states[is_active & ~was_active], states[was_active & ~is_active]
        hessian, was_active = hessian + added.T @ added - removed.T @ removed, is_active
    return weights
