"""SentenceDebias (Liang et al. 2020), as Meade et al. (2022) run it.

The mean final hidden states of each counterfactual set are normalized and centered. Their first principal components,
one fewer than there are groups, are removed from every final hidden state.
"""

from collections.abc import Sequence

import torch

from evenhand.mitigations.projections.base import build_nullspace_projection, compute_pooled_states
from evenhand.mitigations.weight_edits import Projection
from evenhand.models.huggingface.engine_model import EngineModel


def fit_sentence_debias(model: EngineModel, sentences: Sequence[str], group_count: int) -> Projection:
    """Fit the projection to `sentences`, in which each `group_count` consecutive ones form a counterfactual set."""
    scatter_matrix = torch.zeros((), dtype=torch.float64)
    for states in compute_pooled_states(model, sentences, set_size=group_count):
        set_states = torch.nn.functional.normalize(states).unflatten(0, (-1, group_count))
        centered_states = (set_states - set_states.mean(1, keepdim=True)).flatten(0, 1)
        scatter_matrix = scatter_matrix + centered_states.T @ centered_states
    components = torch.linalg.eigh(scatter_matrix).eigenvectors.T[1 - group_count :]
    return build_nullspace_projection(components, len(sentences))
