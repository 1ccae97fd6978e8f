"""PEFT adapters, merged into their base model so that other modules see ordinary weights."""

import copy
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, cast

import torch
from safetensors import safe_open
from torch import nn
from transformers import PreTrainedModel
from transformers.utils import cached_file, find_adapter_config_file

from evenhand.engine.verification import build_probe_tokens, compare_logits, compute_logits, get_vocabulary_size
from evenhand.errors import InputError, get_first_line
from evenhand.models.architectures import build_engine_config
from evenhand.models.base import APPLIED_MITIGATIONS
from evenhand.models.huggingface.wrappers import list_applied_mitigations, unwrap_module
from evenhand.models.quantization import get_quantization_method

if TYPE_CHECKING:  # peft takes seconds to import.
    from peft import PeftConfig, PeftModel

# The tensors that an adapter may store for an embedding layer, and the axis of each that spans the vocabulary.
_VOCABULARY_AXES = {"weight": 0, "base_layer.weight": 0, "token_adapter.base_layer.weight": 0, "lora_embedding_A": 1}


def read_base_reference(name: str, revision: str | None) -> tuple[str, str | None] | None:
    """Return the name and revision of an adapter's base model, or None if `name` is not an adapter."""
    if find_adapter_config_file(name, revision=revision) is None:
        return None
    if any(Path(name).glob("model*.safetensors")):
        raise InputError(
            f"{name} holds both a whole model and an adapter, which may be merged into it already. Remove one of them."
        )
    from peft import PeftConfig

    config = PeftConfig.from_pretrained(name, revision=revision)
    if not config.base_model_name_or_path:
        raise InputError(f"{name} does not name its base model. Set base_model_name_or_path in adapter_config.json.")
    return config.base_model_name_or_path, config.revision


def load_adapter(module: PreTrainedModel, name: str, revision: str | None) -> PreTrainedModel:
    """Return the base model `module` with the adapter `name` merged into it."""
    from peft import PeftConfig, PeftModel

    # Without this file, PEFT would read a pickle.
    weights_path = cached_file(name, "adapter_model.safetensors", revision=revision)
    config = PeftConfig.from_pretrained(name, revision=revision)
    _resize_embeddings(module, _read_vocabulary_size(module, weights_path, config))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PEFT warns about tied embeddings, which `_merge_adapters` handles.
        warnings.filterwarnings("error", ".*missing adapter keys")  # PEFT would leave those untrained.
        try:
            peft_model = PeftModel.from_pretrained(module, name, revision=revision, config=config)
        except (UserWarning, RuntimeError, KeyError) as error:
            raise InputError(
                f"The tensors of {name} are incomplete, or do not fit its base model. "
                "Merge it where it was trained, and save the whole model."
            ) from error
    return _merge_adapters(peft_model, name)


def merge_into_copy(peft_model: PeftModel) -> PreTrainedModel:
    """Return a transformers model that computes what the caller's `peft_model` does, which is left unchanged."""
    module = cast("PreTrainedModel", unwrap_module(peft_model))
    if get_quantization_method(module.config):
        return module
    # `ensure_weight_tying` leaves transposed views of parameters among a layer's keywords, which `deepcopy` rejects.
    views = {
        id(view): view.detach()
        for layer in peft_model.modules()
        for view in (vars(layer).get("kwargs", {}).get("tied_adapter") or {}).values()
    }
    merged = _merge_adapters(copy.deepcopy(peft_model, views), "This adapter")
    APPLIED_MITIGATIONS[merged] = list_applied_mitigations(peft_model)  # Their hooks were copied with the module.
    return merged


def _read_vocabulary_size(module: PreTrainedModel, weights_path: str, config: PeftConfig) -> int:
    """Return the number of embeddings that the adapter was trained with. It differs if tokens were added."""
    embeddings = (module.get_input_embeddings(), module.get_output_embeddings())
    axes = {
        f"base_model.model.{layer_name}.{tensor_name}": axis
        for layer_name, layer in module.named_modules()
        if layer in embeddings
        for tensor_name, axis in _VOCABULARY_AXES.items()
    }
    with safe_open(weights_path, "pt") as tensors:
        sizes = [tensors.get_slice(key).get_shape()[axes[key]] for key in axes.keys() & tensors.keys()]
    token_indices = getattr(config, "trainable_token_indices", None) or getattr(config, "token_indices", None) or []
    if isinstance(token_indices, dict):
        token_indices = [index for indices in token_indices.values() for index in indices]
    return int(max(sizes or [get_vocabulary_size(module), *(index + 1 for index in token_indices)]))


def _resize_embeddings(module: PreTrainedModel, vocabulary_size: int) -> None:
    """Resize the embeddings. New rows are NaN, so that any which the adapter does not overwrite are detected."""
    if vocabulary_size != (base_size := get_vocabulary_size(module)):
        module.resize_token_embeddings(vocabulary_size, mean_resizing=False)
        for layer in (module.get_input_embeddings(), module.get_output_embeddings()):
            layer.weight.data[base_size:] = torch.nan


@torch.no_grad()
def _merge_adapters(peft_model: PeftModel, name: str) -> PreTrainedModel:
    """Merge the active adapters in place, and verify the result against PEFT's own forward pass."""
    module = cast("PreTrainedModel", unwrap_module(peft_model.eval()))
    engine_config = build_engine_config(module.config)
    token_ids, _ = build_probe_tokens(module, engine_config)
    token_ids[0, -1] = get_vocabulary_size(module) - 1  # Added tokens come last.
    with _translate_merge_errors(name):
        expected = compute_logits(peft_model, token_ids)
    if expected.isnan().any():
        raise InputError(
            f"{name} returns NaN logits. If tokens were added for it, save it with save_embedding_layers=True. "
            "Otherwise check its weights, or set `dtype='float32'`."
        )
    if engine_config.is_quantized:
        return module  # A merge would quantize the sum again, so the adapter layers stay in the module.

    is_disabled = any(getattr(layer, "disable_adapters", None) is True for layer in module.modules())
    was_tied = getattr(module.config, "tie_word_embeddings", False)
    tied_groups = _untie_parameters(module)
    with _translate_merge_errors(name), warnings.catch_warnings(action="ignore"):
        module = peft_model.unload() if is_disabled else peft_model.merge_and_unload()
    _retie_parameters(tied_groups)
    if was_tied:
        is_tied = module.get_input_embeddings().weight is module.get_output_embeddings().weight
        module.config.tie_word_embeddings = module.config.get_text_config().tie_word_embeddings = is_tied
    if not compare_logits(compute_logits(module, token_ids), expected, module, engine_config):
        raise InputError(
            f"{name} gives different logits after it is merged than under PEFT, with dtype={module.dtype}. "
            "Set `dtype='float32'`, or use a plain LoRA."
        )
    return module


@contextmanager
def _translate_merge_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{name} cannot be merged into its base model: {get_first_line(error)}") from error


def _untie_parameters(module: nn.Module) -> list[list[tuple[nn.Module, str]]]:
    """Give each layer its own copy of a shared parameter, since a merge writes in place. Return the groups."""
    references: defaultdict[nn.Parameter, list[tuple[nn.Module, str]]] = defaultdict(list)
    for layer in module.modules():
        for parameter_name, parameter in layer.named_parameters(recurse=False):
            references[parameter].append((layer, parameter_name))
    for parameter, group in references.items():
        for layer, parameter_name in group[1:]:
            setattr(layer, parameter_name, copy.deepcopy(parameter))
    return [group for group in references.values() if len(group) > 1]


def _retie_parameters(tied_groups: list[list[tuple[nn.Module, str]]]) -> None:
    """Share the parameters again if all are still equal. One flag of the configuration ties all of them, or none."""
    pairs = [(getattr(*group[0]), reference) for group in tied_groups for reference in group[1:]]
    if all(torch.equal(parameter, getattr(*reference)) for parameter, reference in pairs):
        for parameter, reference in pairs:
            setattr(*reference, parameter)
