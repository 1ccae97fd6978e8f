"""LEACE (Belrose et al. 2023): the least-squares change of the final hidden state that equalizes the groups' means.

The paper's eraser is affine, and an output head with no bias cannot absorb its shift on export. Using second moments
instead of covariances gives the least-squares eraser among linear maps, with the same guarantee.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from evenhand.mitigations.projections.base import build_projection, compute_pooled_states, flatten_classes
from evenhand.mitigations.weight_edits import Projection
from evenhand.models.huggingface.engine_model import EngineModel

_MIN_SINGULAR_VALUE = 0.01  # Of the whitened cross-moment. A direction below it is not erased.


def fit_leace(model: EngineModel, classes: Sequence[Sequence[str]]) -> Projection:
    """Fit the eraser to `classes`, which hold equally many sentences for each group."""
    sentences, labels = flatten_classes(classes)
    centered_labels = torch.eye(len(classes), dtype=torch.float64)[labels] - 1 / len(classes)
    second_moment = cross_moment = torch.zeros((), dtype=torch.float64)
    for states in compute_pooled_states(model, sentences):
        batch_labels, centered_labels = centered_labels[: len(states)], centered_labels[len(states) :]
        second_moment = second_moment + states.T @ states / len(sentences)
        cross_moment = cross_moment + states.T @ batch_labels / len(sentences)
    return build_projection(*compute_eraser(second_moment, cross_moment), len(sentences))


def compute_eraser(second_moment: Tensor, cross_moment: Tensor) -> tuple[Tensor, Tensor]:
    """Return `left` [hidden, rank] and `right` [rank, hidden] of the eraser x − left @ right @ x.

    `second_moment` is E[x xᵀ], and `cross_moment` is E[x zᵀ] for centered one-hot labels z. The eraser whitens x,
    removes the column space of the whitened `cross_moment`, and inverts the whitening.
    """
    eigenvalues, eigenvectors = torch.linalg.eigh(second_moment)
    is_nonzero = eigenvalues > eigenvalues[-1] * len(eigenvalues) * torch.finfo(eigenvalues.dtype).eps
    basis, scales = eigenvectors[:, is_nonzero], eigenvalues[is_nonzero].sqrt()
    whitening, unwhitening = (basis / scales).T, basis * scales
    directions, singular_values, _ = torch.linalg.svd(whitening @ cross_moment, full_matrices=False)
    directions = directions[:, singular_values > _MIN_SINGULAR_VALUE]
    return unwhitening @ directions, directions.T @ whitening
