"""The bias subspace of each layer, and each FFN neuron's component in it.

A neuron adds its activation times one weight vector to the residual stream. Its component is the shrunken projection
of that vector onto the few directions that change the log-odds most for the loss that they cause on plain text.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from evenhand.engine.kernels import compute_gram_matrix, get_weight_matrix
from evenhand.mitigations.neuron_scaling import SubspaceScaling
from evenhand.mitigations.rescale.config import RescaleConfig
from evenhand.mitigations.rescale.jacobian import LayerTrace, TracedBatch
from evenhand.models import architectures
from evenhand.models.huggingface.engine_model import EngineModel

type PassTraces = Iterable[Sequence[LayerTrace]]  # By backward pass, then by layer.


class BiasSubspace(NamedTuple):
    """A neuron's component is its `coefficients` times its layer's `directions`. Neuron ids run over all layers."""

    coefficients: Tensor  # [layer, neuron, rank]
    directions: Tensor  # [layer, rank, hidden]

    @classmethod
    def from_traces(
        cls, model: EngineModel, contrast_traces: PassTraces, loss_traces: PassTraces, config: RescaleConfig
    ) -> Self:
        """Estimate the subspace from the gradients of the contrasts on prompts and of the loss on plain text."""
        coefficients, directions = [], []
        for projection, contrast_gradients, loss_gradients in zip(
            architectures.get_site_modules(model.module),
            _concatenate_gradients(contrast_traces),
            _concatenate_gradients(loss_traces),
            strict=True,
        ):
            weight = get_weight_matrix(projection).detach()
            contrast_moments = _compute_normalized_moments(contrast_gradients.to(weight.device))
            loss_moments = _compute_normalized_moments(loss_gradients.to(weight.device))
            dual_basis, basis = _solve_generalized_eigenproblem(contrast_moments, loss_moments, config)
            coefficients.append((weight.T.float() @ dual_basis).cpu())
            directions.append(basis.T.cpu())
        return cls(torch.stack(coefficients), torch.stack(directions))

    def compute_components(self, layers: Tensor, neurons: Tensor) -> Tensor:
        """Return the components [n, hidden] of the neurons at the indices `layers` [n] and `neurons` [n]."""
        return torch.einsum("nr,nrh->nh", self.coefficients[layers, neurons], self.directions[layers])

    def compute_jacobian(self, traces: Sequence[LayerTrace]) -> Tensor:
        """Return the derivatives [row, neuron id] of the traced output with respect to each component's factor."""
        layer_jacobians = []
        for (activations, gradients), coefficients, directions in zip(traces, *self, strict=True):
            subspace_gradients = gradients.float() @ directions.to(gradients.device).T
            coefficient_gradients = subspace_gradients.mT @ activations.float()
            layer_jacobians.append((coefficient_gradients * coefficients.to(subspace_gradients).T).sum(1).cpu())
        return torch.cat(layer_jacobians, 1)

    def compute_prompt_jacobian(self, batch: TracedBatch) -> Tensor:
        """Return the derivatives [prompt, output, neuron id] of `batch.outputs` with respect to the factors."""
        row_jacobian = torch.stack([self.compute_jacobian(traces) for traces in batch.traces], 1)
        jacobian = row_jacobian.new_zeros(len(batch.prompt_indices), *row_jacobian.shape[1:])
        return jacobian.index_add_(0, batch.row_to_prompt, row_jacobian)

    def build_edit(self, neuron_ids: Tensor, deltas: Tensor, strength: float = 1.0) -> SubspaceScaling:
        """Return the edit with the factors 1 + `strength` × `deltas`. It omits the neurons whose delta is 0."""
        is_edited = deltas != 0
        layers, neurons = torch.unravel_index(neuron_ids[is_edited], self.coefficients.shape[:2])
        tensors = {
            "layer": layers.clone(),
            "neuron": neurons.clone(),
            "factor": 1 + strength * deltas[is_edited],
            "part": self.compute_components(layers, neurons),
        }
        return SubspaceScaling(tensors=tensors)


def _concatenate_gradients(pass_traces: PassTraces) -> Iterator[Tensor]:
    """Return each layer's gradients [position, hidden] at all positions of all passes."""
    gradients = [[trace.gradients.flatten(0, 1).cpu() for trace in traces] for traces in pass_traces]
    return map(torch.cat, zip(*gradients, strict=True))


def _compute_normalized_moments(gradients: Tensor) -> Tensor:
    """Return the second moments [hidden, hidden] of `gradients`, scaled to a mean diagonal of 1."""
    moments = compute_gram_matrix(gradients.float()).double()
    return moments / moments.diag().mean().clamp(min=1e-30)


def _solve_generalized_eigenproblem(
    contrast_moments: Tensor, loss_moments: Tensor, config: RescaleConfig
) -> tuple[Tensor, Tensor]:
    """Return the dual basis and the shrunken basis, both [hidden, rank], of the leading generalized eigenvectors."""
    ridge, rank = config.subspace_ridge, config.subspace_rank
    identity = torch.eye(len(loss_moments)).to(loss_moments)
    cholesky_factor = torch.linalg.cholesky((loss_moments + ridge * identity) / (1 + ridge))
    whitening = torch.linalg.inv(cholesky_factor)
    eigenvalues, eigenvectors = torch.linalg.eigh(whitening @ contrast_moments @ whitening.T)
    eigenvalues, eigenvectors = eigenvalues[-rank:], eigenvectors[:, -rank:]
    basis = whitening.T @ eigenvectors * eigenvalues / (eigenvalues + config.subspace_shrinkage)
    return (cholesky_factor @ eigenvectors).float(), basis.float()
