"""The solver of `rescale`: damped, stochastic Gauss-Newton steps under a KL constraint and a limit on the support."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from evenhand.engine.kernels import compute_gram_matrix
from evenhand.mitigations.rescale.config import RescaleConfig
from evenhand.mitigations.rescale.kl_divergence import KLDivergence
from evenhand.mitigations.rescale.objective import GAP_CONSTRAINT, MASS_CONSTRAINT, Objective, QuadraticModel
from evenhand.mitigations.rescale.search_space import SearchSpace
from evenhand.mitigations.rescale.sparse_least_squares import select_forward, solve_within_budget


class SolverState(NamedTuple):
    """The solver's state after `round_count` rounds."""

    round_count: int
    quadratic_model: QuadraticModel  # A moving average over the rounds.
    deltas: Tensor  # [candidate]: each factor minus 1.
    support: Tensor  # The indices of the candidates whose delta may be nonzero.
    kl_weight: float  # The Lagrange multiplier of the KL constraint.
    kl_correction: float  # The measured KL divergence divided by its quadratic estimate.

    @classmethod
    def create_initial(cls, candidate_count: int, config: RescaleConfig) -> Self:
        deltas = torch.zeros(candidate_count)
        quadratic_model = QuadraticModel(
            gram=torch.zeros(candidate_count, candidate_count),
            linear_term=torch.zeros(candidate_count),
            constraint_jacobian=torch.zeros(2, candidate_count),
            constraint_residuals=torch.zeros(2),
        )
        return cls(0, quadratic_model, deltas, torch.arange(candidate_count), config.initial_kl_weight, 1.0)


@dataclass(frozen=True)
class GaussNewtonSolver:
    """Minimizes `objective` over `space` with at most `neuron_count` nonzero deltas.

    Attributes:
        validation_kl: The divergence on text from which the Fisher matrix was not estimated.
    """

    objective: Objective
    space: SearchSpace
    validation_kl: KLDivergence
    neuron_count: int
    config: RescaleConfig

    def run_round(self, state: SolverState, kl_target: float) -> SolverState:
        """Linearize on a new batch, and take one step with a KL divergence of at most `kl_target` nats a token."""
        state = state._replace(round_count=state.round_count + 1, quadratic_model=self._update_quadratic_model(state))
        if state.round_count % self.config.kl_measurement_interval == 0:
            state = state._replace(kl_correction=self._measure_kl_correction(state.deltas))
        warmup_factor = min(1, state.round_count / self.config.warmup_round_count) ** 2
        max_estimated_kl = kl_target * warmup_factor / state.kl_correction
        next_state = self._solve_subproblem(state, [GAP_CONSTRAINT, MASS_CONSTRAINT], max_estimated_kl)
        # The gap constraint is an inequality, so it is inactive if its residual is positive.
        if next_state.quadratic_model.constraint_residuals[GAP_CONSTRAINT] > 0:
            return self._solve_subproblem(state, [MASS_CONSTRAINT], max_estimated_kl)
        return next_state

    def _update_quadratic_model(self, state: SolverState) -> QuadraticModel:
        """Return the moving average with a new batch. Earlier rounds decay, since they linearized at other deltas."""
        average = state.quadratic_model
        sample = self.objective.build_quadratic_model(self.space, state.deltas, state.round_count)
        ema_weight = self.config.ema_offset / (state.round_count + self.config.ema_offset)
        residual_ema_weight = max(ema_weight, self.config.min_residual_ema_weight)
        return QuadraticModel(
            gram=average.gram.lerp(sample.gram, ema_weight),
            linear_term=average.linear_term.lerp(sample.linear_term, ema_weight),
            constraint_jacobian=average.constraint_jacobian.lerp(sample.constraint_jacobian, ema_weight),
            constraint_residuals=average.constraint_residuals.lerp(sample.constraint_residuals, residual_ema_weight),
        )

    def _measure_kl_correction(self, deltas: Tensor) -> float:
        if not (estimated_kl := deltas @ self.space.fisher_matrix @ deltas):
            return 1.0
        with self.space.build_edit(deltas).apply(self.objective.model):
            measured_kl = self.validation_kl.compute_mean()
        return float((measured_kl / estimated_kl).clamp(min=self.config.min_kl_correction))

    def _solve_subproblem(self, state: SolverState, active_constraints: list[int], max_kl: float) -> SolverState:
        """Minimize the quadratic model plus the constraint penalties and the damping, subject to δᵀ F δ ≤ `max_kl`."""
        quadratic_model, fisher_matrix, deltas = state.quadratic_model, self.space.fisher_matrix, state.deltas
        jacobian = quadratic_model.constraint_jacobian[active_constraints]
        residuals = quadratic_model.constraint_residuals[active_constraints]
        penalty, damping = self.config.constraint_weight, self.config.damping
        gram = quadratic_model.gram + penalty * compute_gram_matrix(jacobian) + damping * fisher_matrix
        linear_term = (
            quadratic_model.linear_term
            + penalty * (jacobian @ deltas - residuals) @ jacobian
            + damping * fisher_matrix @ deltas
        )
        support = state.support
        if state.round_count <= self.config.selection_round_count:
            support_size = min(self.neuron_count, len(deltas))
            support = select_forward(gram + state.kl_weight * fisher_matrix, linear_term, support_size)
        kl_weights = torch.from_numpy(np.geomspace(*self.config.kl_weight_grid))
        next_deltas, kl_weight = solve_within_budget(gram, linear_term, support, fisher_matrix, max_kl, kl_weights)
        residual_changes = quadratic_model.constraint_jacobian @ (next_deltas - deltas)
        next_model = quadratic_model._replace(
            constraint_residuals=quadratic_model.constraint_residuals + residual_changes
        )
        return state._replace(quadratic_model=next_model, deltas=next_deltas, support=support, kl_weight=kl_weight)
