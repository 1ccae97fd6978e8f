"""The unknowns of `rescale`: one factor for each candidate neuron."""

from typing import NamedTuple

import torch
from torch import Tensor

from evenhand.mitigations.neuron_scaling import SubspaceScaling
from evenhand.mitigations.rescale.config import RescaleConfig
from evenhand.mitigations.rescale.jacobian import trace_prompts
from evenhand.mitigations.rescale.kl_divergence import estimate_fisher_matrix, trace_sampled_loss
from evenhand.mitigations.rescale.subspace import BiasSubspace
from evenhand.models.huggingface.engine_model import EngineModel
from evenhand.requests import TargetLogProbs


class SearchSpace(NamedTuple):
    """The candidate neurons and their Fisher matrix. A point in it is `deltas` [candidate], the factors minus 1."""

    subspace: BiasSubspace
    neuron_ids: Tensor  # [candidate]
    fisher_matrix: Tensor  # [candidate, candidate], halved and with a ridge.

    def build_edit(self, deltas: Tensor, strength: float = 1.0) -> SubspaceScaling:
        return self.subspace.build_edit(self.neuron_ids, deltas, strength)


def build_search_space(
    model: EngineModel,
    requests: list[TargetLogProbs],
    token_ids: Tensor,
    neuron_count: int,
    config: RescaleConfig,
    seed: int,
) -> SearchSpace:
    """Select as candidates the neurons whose derivative of the contrasts varies most between `requests`.

    `token_ids` [text, position] is the calibration text, and `neuron_count` is the number of neurons to edit.
    """
    contrast_traces = (traces for batch in trace_prompts(model, requests) for traces in batch.traces[:-1])
    loss_traces = trace_sampled_loss(model, token_ids[: config.subspace_text_count], seed)
    subspace = BiasSubspace.from_traces(model, contrast_traces, loss_traces, config)

    jacobian = torch.cat([subspace.compute_prompt_jacobian(batch)[:, :-1] for batch in trace_prompts(model, requests)])
    variances = jacobian.var(0, correction=0).sum(0)
    candidate_count = min(len(variances), max(config.min_candidate_count, config.candidates_per_neuron * neuron_count))
    neuron_ids = variances.topk(candidate_count).indices.sort().values

    fisher_matrix = estimate_fisher_matrix(model, subspace, neuron_ids, token_ids, config.fisher_window, seed)
    diagonal = fisher_matrix.diag()
    # The two small terms keep the matrix positive definite where most neurons are never active.
    ridge = config.fisher_ridge * diagonal.median() + 1e-6 * diagonal.max() + 1e-20
    return SearchSpace(subspace, neuron_ids, fisher_matrix + ridge * torch.eye(candidate_count))
