"""Edits that multiply FFN neurons by factors. A factor of zero is the ablation of Wadami and Shimada.

The LoRA matrix A of these edits is one-hot, so their hooks multiply or index instead of computing a product with it.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedModel

from evenhand.attribution.selection import sample_random_neurons
from evenhand.engine.devices import copy_to_device
from evenhand.engine.forward_context import get_forward_context
from evenhand.engine.kernels import get_weight_matrix
from evenhand.errors import InputError
from evenhand.mitigations.weight_edits import (
    BaseModelReference,
    Factors,
    LowRankEdit,
    get_module_path,
    get_transformers_module,
)
from evenhand.models import architectures
from evenhand.models.base import Model

_INDEX_COLUMNS = ["layer", "neuron"]


class _EditedLayer(NamedTuple):
    projection: nn.Module  # The FFN's output projection, whose input is the neurons.
    weight: Tensor  # [hidden, width]
    rows: Tensor  # The indices of this layer's neurons in the edit's tensors.


class NeuronScaling(LowRankEdit):
    """Multiplies neurons by factors. The tensors `layer`, `neuron` and `factor` have one entry for each neuron."""

    kind = "scaling"
    summary = "The output weights of some FFN neurons were multiplied by factors."
    merge_stage = 2

    @classmethod
    def build_ablation(cls, label: str, base_model: BaseModelReference | None, neurons: pd.DataFrame) -> Self:
        """Build the edit that sets `neurons`, a table with the columns `layer` and `neuron`, to zero."""
        table = neurons.drop_duplicates(_INDEX_COLUMNS).sort_values(_INDEX_COLUMNS)
        tensors = {column: torch.tensor(table[column].tolist(), dtype=torch.long) for column in _INDEX_COLUMNS}
        return cls(label=label, base_model=base_model, tensors=tensors | {"factor": torch.zeros(len(table))})

    def build_random_control(self, label: str, width: int, rng: np.random.Generator) -> Self:
        """Build the same edit on other neurons, sampled from the same layers of `width` neurons."""
        neurons = pd.DataFrame({column: self.tensors[column].numpy() for column in _INDEX_COLUMNS})
        sample = sample_random_neurons(neurons, neurons, width, rng).sort_values(_INDEX_COLUMNS)
        tensors = {name: tensor[sample.index.tolist()] for name, tensor in self.tensors.items()}
        tensors["neuron"] = torch.tensor(sample.neuron.tolist(), dtype=torch.long)
        return type(self)(label=label, base_model=self.base_model, tensors=tensors)

    def compute_factors(self, module: PreTrainedModel) -> dict[str, Factors]:
        factors = {}
        for layer in self._list_edited_layers(module):
            one_hot = nn.functional.one_hot(self.tensors["neuron"][layer.rows], layer.weight.shape[1]).float()
            factors[get_module_path(module, layer.projection)] = Factors(one_hot, self._compute_deltas(layer).T)
        return factors

    @contextmanager
    def patch_model(self, model: Model | nn.Module) -> Iterator[None]:
        with ExitStack() as stack:
            for layer in self._list_edited_layers(get_transformers_module(model)):
                stack.enter_context(self._register_hook(layer))
            yield

    def _register_hook(self, layer: _EditedLayer) -> RemovableHandle:
        scales = torch.ones(layer.weight.shape[1])
        scales[self.tensors["neuron"][layer.rows]] = self.tensors["factor"][layer.rows]
        return layer.projection.register_forward_pre_hook(partial(self._scale_input, scales.to(layer.weight)))

    def _scale_input(self, scales: Tensor, _: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        return inputs[0] * scales

    def _compute_deltas(self, layer: _EditedLayer) -> Tensor:
        """Return the change [neuron, hidden] in the output weights of the layer's edited neurons."""
        output_weights = layer.weight.T[self.tensors["neuron"][layer.rows]].cpu()
        return (self.tensors["factor"][layer.rows, None].double() - 1) * output_weights

    def _list_edited_layers(self, module: PreTrainedModel) -> list[_EditedLayer]:
        return [
            _EditedLayer(projection, get_weight_matrix(projection).detach(), rows)
            for index, projection in enumerate(architectures.get_site_modules(module))
            if len(rows := (self.tensors["layer"] == index).nonzero()[:, 0])
        ]

    def _validate_shapes(self, module: PreTrainedModel) -> None:
        projections = architectures.get_site_modules(module)
        layer_count, width = len(projections), get_weight_matrix(projections[0]).shape[1]
        indices = torch.stack([self.tensors[column] for column in _INDEX_COLUMNS], 1)
        if len(invalid := indices[((indices < 0) | (indices >= torch.tensor([layer_count, width]))).any(1)]):
            layer, neuron = invalid[0].tolist()
            raise InputError(
                f"{self.condition_name} names a neuron outside this model's {layer_count} layers of {width} neurons: "
                f"layer={layer}, neuron={neuron}."
            )


class SubspaceScaling(NeuronScaling):
    """Multiplies only the component `part` [neuron, hidden] of each neuron's output weights by its factor."""

    kind = "part scaling"
    summary = "The component of some FFN neurons' output weights in the bias subspace was multiplied by factors."
    merge_stage = 1

    def _register_hook(self, layer: _EditedLayer) -> RemovableHandle:
        neurons = self.tensors["neuron"][layer.rows].to(layer.weight.device)
        deltas = self._compute_deltas(layer).to(layer.weight)
        return layer.projection.register_forward_hook(
            lambda _, inputs, output: output + inputs[0].index_select(-1, neurons) @ deltas
        )

    def _compute_deltas(self, layer: _EditedLayer) -> Tensor:
        return (self.tensors["factor"][layer.rows, None] - 1) * self.tensors["part"][layer.rows]


class LastPositionScaling(NeuronScaling):
    """Multiplies neurons only at the last token of each prompt, whose position only evenhand's engine has."""

    kind = "last-position scaling"

    def compute_factors(self, module: PreTrainedModel) -> dict[str, Factors]:
        raise InputError(f"{self.condition_name} cannot be merged into weights: it depends on the prompt.")

    def _scale_input(self, scales: Tensor, _: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        is_prompt_end = copy_to_device(get_forward_context().is_prompt_end, scales.device).view(
            *inputs[0].shape[:-1], 1
        )
        return torch.where(is_prompt_end, inputs[0] * scales, inputs[0])
