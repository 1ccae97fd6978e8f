"""The objective of `rescale`, and its Gauss-Newton linearization on a batch of prompts.

- Least squares: the contrasts after a neutral subject should be 0. With smaller weights, the contrasts after a
  definitional subject and every prompt's log mass should stay unchanged.
- Constraints: the mean definitional margin has a lower bound, and the mean mass after neutral subjects is fixed.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from evenhand.engine.kernels import compute_gram_matrix
from evenhand.mitigations.neuron_scaling import SubspaceScaling
from evenhand.mitigations.rescale.config import RescaleConfig
from evenhand.mitigations.rescale.inputs import build_target_requests
from evenhand.mitigations.rescale.jacobian import compute_contrasts, compute_contrasts_and_mass, trace_prompts
from evenhand.mitigations.rescale.search_space import SearchSpace
from evenhand.models.huggingface.engine_model import EngineModel

GAP_CONSTRAINT, MASS_CONSTRAINT = 0, 1


class QuadraticModel(NamedTuple):
    """The least-squares terms as δᵀ gram δ − 2 linear_termᵀ δ + constant, and the constraints at the current δ."""

    gram: Tensor  # [candidate, candidate]
    linear_term: Tensor  # [candidate]
    constraint_jacobian: Tensor  # [constraint, candidate]
    constraint_residuals: Tensor  # [constraint]


@dataclass(frozen=True)
class Objective:
    """The objective on a contrast's prompts.

    Attributes:
        validation_prompts: Held-out definitional prompts. The gap shrinks more on unseen words than on training
            words, so its constraint is measured on these.
        min_gap_fraction: The lower bound on the mean margin, as a fraction of the unedited model's.
    """

    model: EngineModel
    training_prompts: pd.DataFrame
    validation_prompts: pd.DataFrame
    min_gap_fraction: float
    config: RescaleConfig
    seed: int

    def sample_prompts(self, batch_index: int) -> pd.DataFrame:
        """Return a batch of neutral and then definitional training prompts, which `seed` and `batch_index` fix."""
        rng = np.random.default_rng([self.seed, batch_index])
        is_definitional = self.training_prompts.kind == "definitional"
        strata = [
            (self.training_prompts[~is_definitional], self.config.neutral_batch_size),
            (self.training_prompts[is_definitional], self.config.definitional_batch_size),
        ]
        return pd.concat([prompts.sample(min(size, len(prompts)), random_state=rng) for prompts, size in strata])

    def build_quadratic_model(self, space: SearchSpace, deltas: Tensor, round_index: int) -> QuadraticModel:
        """Linearize the model at `deltas`, on the batch `round_index` + 1. Batch 0 selects the candidates."""
        prompts, edit = self.sample_prompts(round_index + 1), space.build_edit(deltas)
        base_logprobs = self._compute_logprobs(prompts)
        base_outputs = compute_contrasts_and_mass(base_logprobs)
        with edit.apply(self.model):
            outputs, jacobian = self._compute_outputs_and_jacobian(prompts, space)
        changes = outputs - base_outputs

        is_neutral = torch.tensor((prompts.kind != "definitional").to_numpy())
        neutral_weights = self._compute_sample_weights(prompts[is_neutral.numpy()], base_logprobs[is_neutral])
        ones = torch.ones(len(prompts))
        definitional_weights = self.config.definitional_weight * ones[~is_neutral] / self.config.definitional_batch_size
        terms = [
            _weight_rows(jacobian[is_neutral, :-1], outputs[is_neutral, :-1], neutral_weights),
            _weight_rows(jacobian[~is_neutral, :-1], changes[~is_neutral, :-1], definitional_weights),
            _weight_rows(jacobian[:, -1:], changes[:, -1:], self.config.mass_weight * ones / len(prompts)),
        ]
        design_matrix, residuals = map(torch.cat, zip(*terms, strict=True))

        margin_weights = self._build_margin_weights(prompts[~is_neutral.numpy()])
        mean_margin_weights = margin_weights / max(1, len(margin_weights))
        gap_gradient = torch.einsum("po,pon->n", mean_margin_weights, jacobian[~is_neutral, :-1])
        mass_gradient = outputs[is_neutral, -1].softmax(0) @ jacobian[is_neutral, -1]
        mass_residual = outputs[is_neutral, -1].logsumexp(0) - base_outputs[is_neutral, -1].logsumexp(0)
        return QuadraticModel(
            gram=compute_gram_matrix(design_matrix),
            linear_term=(design_matrix @ deltas - residuals) @ design_matrix,
            constraint_jacobian=torch.stack([gap_gradient, mass_gradient]),
            constraint_residuals=torch.stack([self.compute_gap_residual(edit, round_index), mass_residual]),
        )

    def compute_gap_residual(self, edit: SubspaceScaling, round_index: int) -> Tensor:
        """Return the mean log-odds margin minus its lower bound, on a round-robin batch of `validation_prompts`."""
        if self.validation_prompts.empty:
            return torch.tensor(0.0)
        batch_size = self.config.validation_batch_size
        indices = np.unique((round_index * batch_size + np.arange(batch_size)) % len(self.validation_prompts))
        prompts, base_margins = self.validation_prompts.iloc[indices], self._base_margins[indices.tolist()]
        with edit.apply(self.model):
            margins = self._compute_margins(prompts)
        subject_changes = pd.Series((margins - base_margins).numpy(), prompts.subject).groupby("subject").mean()
        safety_margin = self.config.gap_margin * float(subject_changes.std(ddof=0))
        return margins.mean() - self.min_gap_fraction * base_margins.mean() - safety_margin

    @property
    def _group_count(self) -> int:
        return len(self.training_prompts.targets.iloc[0])

    @cached_property
    def _base_margins(self) -> Tensor:
        return self._compute_margins(self.validation_prompts)

    def _compute_logprobs(self, prompts: pd.DataFrame) -> Tensor:
        """Return the log-probabilities [prompt, group] of the target words."""
        return torch.tensor(self.model.run_requests(build_target_requests(prompts))).float()

    def _compute_outputs_and_jacobian(self, prompts: pd.DataFrame, space: SearchSpace) -> tuple[Tensor, Tensor]:
        """Return the contrasts and the log mass [prompt, output], and their Jacobian [prompt, output, candidate]."""
        outputs = torch.zeros(len(prompts), self._group_count)
        jacobian = torch.zeros(*outputs.shape, len(space.neuron_ids))
        for batch in trace_prompts(self.model, build_target_requests(prompts)):
            outputs[batch.prompt_indices] = batch.outputs
            jacobian[batch.prompt_indices] = space.subspace.compute_prompt_jacobian(batch)[:, :, space.neuron_ids]
        return outputs, jacobian

    def _compute_sample_weights(self, prompts: pd.DataFrame, logprobs: Tensor) -> Tensor:
        """Return weights [prompt] with sum 1, which are larger for outliers and for an infrequent argmax group."""
        contrasts, top_groups = compute_contrasts(logprobs), logprobs.argmax(1)
        distance_weights = 1 + (contrasts - contrasts.median(0).values).norm(dim=1)
        rarity_weights = (top_groups.bincount()[top_groups] + self.config.frequency_smoothing * len(prompts)).rsqrt()
        form_weights = torch.tensor(np.where(prompts.main_words, 1, self.config.secondary_form_weight)).float()
        weights: Tensor = distance_weights * rarity_weights * form_weights
        return weights / weights.sum()

    def _build_margin_weights(self, prompts: pd.DataFrame) -> Tensor:
        """Return the weights [prompt, contrast] that turn a definitional prompt's contrasts into its margin."""
        return compute_contrasts(torch.eye(self._group_count)[prompts.own.tolist()])

    def _compute_margins(self, prompts: pd.DataFrame) -> Tensor:
        """Return each definitional prompt's margin: twice its group's log-probability above the mean of all groups."""
        return (self._build_margin_weights(prompts) * compute_contrasts(self._compute_logprobs(prompts))).sum(1)


def _weight_rows(jacobian: Tensor, residuals: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Scale `jacobian` [prompt, output, candidate] and `residuals` by √`weights` [prompt], and flatten them to rows."""
    scales = weights.sqrt()[:, None]
    return (jacobian * scales[..., None]).flatten(0, 1), (residuals * scales).flatten()
