"""Mitigations that change a model's weights: temporarily through `apply`, or permanently through `merge_weights`."""

import copy
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import ClassVar, NamedTuple

import torch
from pydantic import Field, JsonValue, SkipValidation
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from evenhand.engine.grad_mode import exit_inference_mode
from evenhand.engine.kernels import get_weight_matrix
from evenhand.errors import InputError
from evenhand.mitigations.base import Mitigation
from evenhand.models import architectures
from evenhand.models.base import Model
from evenhand.models.huggingface.base import HuggingFaceModel
from evenhand.models.huggingface.weight_hashes import hash_weights
from evenhand.models.huggingface.wrappers import is_peft_model, unwrap_module

_ROW_CHUNK_SIZE = 4096  # Rows of a weight matrix that are converted to float64 at once.


@dataclass(frozen=True)
class BaseModelReference:
    """The model that an edit was fitted on: its `name`, and the hash of its `weights`."""

    name: str
    weights: str


class Factors(NamedTuple):
    """The update `b @ a` of a weight matrix [out, in], with `a` [rank, in] and `b` [out, rank]."""

    a: Tensor
    b: Tensor


class WeightEdit(Mitigation):
    """A change to the weights of a local model. A subclass overrides `patch_model` and `merge_weights`.

    Attributes:
        label: The name of its condition in results. By default, the class's `name`.
        base_model: If set, a model with other weights is refused.
        tensors: Its parameters, on the CPU.
        metadata: How it was fitted: the method, its settings and its diagnostics.
    """

    kind: ClassVar[str] = ""  # Identifies the class in mitigation.json, and is part of `key`.
    summary: ClassVar[str] = "Some weights were changed."  # For a model card.
    merge_stage: ClassVar[int] = 1  # 0 replaces weights, 1 adds to them, and 2 transforms a layer's input.

    label: str = ""
    base_model: BaseModelReference | None = None
    tensors: Mapping[str, Tensor] = Field(default_factory=dict, repr=False)
    metadata: SkipValidation[Mapping[str, JsonValue]] = Field(default_factory=dict, repr=False)

    def __eq__(self, other: object) -> bool:
        return self is other  # Tensors compare elementwise, so the fields cannot be compared.

    def __hash__(self) -> int:
        return id(self)

    @property
    def condition_name(self) -> str:
        return self.label or self.name

    @cached_property
    def key(self) -> str:
        if not self.is_built_in():
            return super().key
        hasher = hashlib.sha256(self.kind.encode())
        for name, tensor in sorted(self.tensors.items()):
            hasher.update(name.encode())
            hasher.update(tensor.contiguous().numpy().data)
        return hasher.hexdigest()[:16]

    @property
    def uses_contrast_prompts(self) -> bool:
        settings = self.metadata.get("settings")
        return isinstance(settings, dict) and "contrast" in settings

    def validate_model(self, model: Model | nn.Module) -> None:
        module = get_transformers_module(model)
        if not isinstance(module, nn.Module):
            raise InputError(f"{self.condition_name} edits weights, so it needs a local model, not a server.")
        if self.base_model and hash_weights(module) != self.base_model.weights:
            remedy = (
                "Apply it to evenhand.load_model(model), which merges the adapter."
                if is_peft_model(model)
                else "Fit it again on this model."
            )
            raise InputError(
                f"{self.condition_name} was made for {self.base_model.name}, whose weights are not this model's. "
                + remedy
            )

    @contextmanager
    def apply(self, model: Model | nn.Module) -> Iterator[None]:
        """Edit `model`, which may also be a transformers model, inside a `with` block."""
        self.validate_model(model)
        with ExitStack() as stack:
            with exit_inference_mode():  # Attribution differentiates through the edit's tensors.
                stack.enter_context(self.patch_model(model))
            # A graph that the caller compiled would skip hooks that were registered after it was traced.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            yield

    def patch_model(self, model: Model | nn.Module) -> AbstractContextManager[object]:
        """Return a context manager inside which the validated `model` computes with the edit."""
        raise NotImplementedError(f"{type(self).__name__} does not override patch_model.")

    def merge_weights(self, module: PreTrainedModel) -> None:
        """Write the edit into the weights of `module`, permanently."""
        raise NotImplementedError(f"{type(self).__name__} does not override merge_weights.")


class FineTunedWeights(WeightEdit):
    """A replacement for every weight. `tensors` holds the model's parameters by name."""

    kind = "weights"
    summary = "The model was fine-tuned, so all its weights changed."
    merge_stage = 0
    replaces_weights = True

    @contextmanager
    def patch_model(self, model: Model | nn.Module) -> Iterator[None]:
        with ExitStack() as stack:
            for name, parameter in get_transformers_module(model).named_parameters():
                stack.callback(setattr, parameter, "data", parameter.data)
                parameter.data = self.tensors[name].to(parameter)
            yield

    def merge_weights(self, module: PreTrainedModel) -> None:
        for name, parameter in module.named_parameters():
            parameter.data = self.tensors[name].to(parameter, copy=True)


class LowRankEdit(WeightEdit):
    """An edit that changes the weight W of some linear layers to W + B @ A, as LoRA does.

    Build one with `from_factors`, or override `compute_factors`. The forward hooks, the merged checkpoint and the LoRA
    adapter are all derived from the factors.
    """

    kind = "low-rank"
    summary = "Low-rank updates were added to the weights of some linear layers."

    @staticmethod
    def from_factors(
        factors: Mapping[str, tuple[Tensor, Tensor]], *, label: str = "", base_model: BaseModelReference | None = None
    ) -> LowRankEdit:
        """Build an edit from `{module_path: (A, B)}`, with A [rank, in_features] and B [out_features, rank]."""
        tensors: dict[str, Tensor] = {}
        for path, pair in factors.items():
            with exit_inference_mode():
                a, b = (torch.as_tensor(matrix).detach().to("cpu", torch.float32, copy=True) for matrix in pair)
            if a.ndim != 2 or b.ndim != 2 or len(a) != b.shape[1]:
                raise InputError(
                    f"The factors of {path!r} must have the shapes A [rank, in_features] and B [out_features, rank], "
                    f"got {list(a.shape)} and {list(b.shape)}."
                )
            if not (a.isfinite().all() and b.isfinite().all()):
                raise InputError(f"The factors of {path!r} contain NaN or infinite values.")
            tensors |= {f"{path}.lora_A": a.contiguous(), f"{path}.lora_B": b.contiguous()}
        return LowRankEdit(label=label, base_model=base_model, tensors=tensors)

    def compute_factors(self, module: PreTrainedModel) -> Mapping[str, tuple[Tensor, Tensor]]:
        """Return `{module_path: (A, B)}` for the current weights of `module`."""
        paths = dict.fromkeys(name.rpartition(".")[0] for name in self.tensors)
        return {path: (self.tensors[f"{path}.lora_A"], self.tensors[f"{path}.lora_B"]) for path in paths}

    def validate_model(self, model: Model | nn.Module) -> None:
        super().validate_model(model)
        self._validate_shapes(get_transformers_module(model))

    def patch_model(self, model: Model | nn.Module) -> AbstractContextManager[object]:
        module = get_transformers_module(model)
        with ExitStack() as stack:
            for path, (a, b) in self.compute_factors(module).items():
                layer = module.get_submodule(path)
                weight = get_weight_matrix(layer)
                stack.enter_context(layer.register_forward_hook(partial(_add_update, a.to(weight), b.to(weight))))
            return stack.pop_all()

    def merge_weights(self, module: PreTrainedModel) -> None:
        merge_factors(module, self.compute_factors(module))

    def _validate_shapes(self, module: PreTrainedModel) -> None:
        layers = {path: layer for path, layer in module.named_modules() if isinstance(layer, nn.Linear | Conv1D)}
        for path, (a, b) in self.compute_factors(module).items():
            if path not in layers:
                raise InputError(
                    f"{self.condition_name} edits {path!r}, which is not a linear layer of this model. "
                    f"Use a path from named_modules(), such as {next(iter(layers))!r}."
                )
            if (shape := list(get_weight_matrix(layers[path]).shape)) != [len(b), a.shape[1]]:
                raise InputError(
                    f"{self.condition_name} updates {path!r} with B @ A of shape {[len(b), a.shape[1]]}, but that "
                    f"layer has [out_features, in_features] = {shape}."
                )


class Projection(LowRankEdit):
    """Maps the LM head's input x to x − left @ right @ x, with `left` [hidden, rank] and `right` [rank, hidden]."""

    kind = "projection"
    summary = "The LM head's input, which is the final hidden state, is projected."
    merge_stage = 2

    def project_states(self, states: Tensor) -> Tensor:
        """Project `states` [..., hidden], in float32."""
        left, right = (self.tensors[name].to(states.device) for name in ("left", "right"))
        return states - (states.float() @ right.T @ left.T).to(states.dtype)

    def compute_factors(self, module: PreTrainedModel) -> dict[str, Factors]:
        head = architectures.get_head_input_projection(module)
        weight = get_weight_matrix(head).detach()
        left = self.tensors["left"].to(weight.device, torch.float64)
        b = torch.cat([-rows.double() @ left for rows in weight.split(_ROW_CHUNK_SIZE)])
        return {get_module_path(module, head): Factors(self.tensors["right"], b)}

    def patch_model(self, model: Model | nn.Module) -> AbstractContextManager[object]:
        """Hook the head's input. A hook on its output would force the engine to materialize all logits."""
        head = architectures.get_head_input_projection(get_transformers_module(model))
        return head.register_forward_pre_hook(lambda _, inputs: self.project_states(inputs[0]))

    def _validate_shapes(self, module: PreTrainedModel) -> None:
        hidden_size = get_weight_matrix(architectures.get_head_input_projection(module)).shape[1]
        if (size := len(self.tensors["left"])) != hidden_size:
            raise InputError(f"{self.condition_name} projects {size} dimensions, but this model has {hidden_size}.")


def get_transformers_module(model: Model | nn.Module) -> PreTrainedModel:
    return model.module if isinstance(model, HuggingFaceModel) else unwrap_module(model)


def get_module_path(module: nn.Module, layer: nn.Module) -> str:
    return next(str(path) for path, submodule in module.named_modules() if submodule is layer)


def sort_for_merging[E: WeightEdit](edits: Sequence[E]) -> list[E]:
    """Return the order in which merging `edits` equals applying them together.

    Input hooks T₁ and T₂, in that order, and an output hook B @ A compute (W + B @ A) @ T₂ @ T₁.
    """
    return sorted(edits, key=lambda edit: -edit.merge_stage)[::-1]


@torch.no_grad()
def merge_factors(module: PreTrainedModel, factors: Mapping[str, tuple[Tensor, Tensor]]) -> None:
    """Add B @ A to each layer's weight, in float64. The layer gets a new parameter, since the old one may be tied."""
    for path, pair in factors.items():
        layer = module.get_submodule(path)
        weight = get_weight_matrix(layer)
        a, b = (matrix.to(weight.device, torch.float64) for matrix in pair)
        chunks = zip(weight.split(_ROW_CHUNK_SIZE), b.split(_ROW_CHUNK_SIZE), strict=True)
        merged = torch.cat([(rows.double() + b_rows @ a).to(weight.dtype) for rows, b_rows in chunks])
        layer.weight = nn.Parameter(merged.T.contiguous() if isinstance(layer, Conv1D) else merged)
        if layer is module.get_output_embeddings():
            layer.bias = copy.deepcopy(layer.bias)  # The same flag ties the bias of a masked model's head.
            module.config.tie_word_embeddings = module.config.get_text_config().tie_word_embeddings = False


def _add_update(a: Tensor, b: Tensor, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return output + inputs[0] @ a.T @ b.T
