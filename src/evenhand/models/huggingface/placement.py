"""Selection of a model's device and dtype, and conversion of a loaded model to others."""

import copy
from collections.abc import Callable
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from evenhand.errors import InputError
from evenhand.models.huggingface.wrappers import list_applied_mitigations
from evenhand.models.quantization import get_quantization_method
from evenhand.options import DeviceInput, DtypeInput

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_MAX_FLOAT32_PARAMETERS = 2e9  # Up to this size float32 is fast enough, and keeps scores and neuron sets exact.
_WEIGHT_MEMORY_FRACTION = 0.75  # The fraction of a GPU's free memory that weights may use.


class Placement(NamedTuple):
    """Keywords of `from_pretrained`."""

    dtype: torch.dtype
    device_map: str | torch.device


def resolve_placement(
    device: DeviceInput | None, dtype: DtypeInput | None, count_parameters: Callable[[], int]
) -> Placement:
    """Fill in the defaults: one GPU, or all GPUs if the weights need them, and bfloat16 for a large model on a GPU."""
    requested_dtype = None if dtype is None else _parse_dtype(dtype)
    primary_device = _parse_device(None if device == "auto" else device)
    if primary_device.type != "cuda":
        return Placement(requested_dtype or torch.float32, primary_device)
    parameter_count = count_parameters()
    available_bytes = _WEIGHT_MEMORY_FRACTION * torch.cuda.mem_get_info(primary_device)[0]
    is_large = parameter_count > _MAX_FLOAT32_PARAMETERS or torch.float32.itemsize * parameter_count > available_bytes
    prefers_bfloat16 = is_large and torch.cuda.is_bf16_supported(including_emulation=False)
    resolved_dtype = requested_dtype or (torch.bfloat16 if prefers_bfloat16 else torch.float32)
    is_sharded = device == "auto" or (device is None and parameter_count * resolved_dtype.itemsize > available_bytes)
    return Placement(resolved_dtype, "balanced" if is_sharded and torch.cuda.device_count() > 1 else primary_device)


def convert_module(module: PreTrainedModel, device: DeviceInput | None, dtype: DtypeInput | None) -> PreTrainedModel:
    """Return a caller's `module` if it has this `device` and `dtype` already, and otherwise a converted copy."""
    if device == "auto":
        raise InputError("`device='auto'` cannot be applied to a model that is loaded already. Name one device.")
    target_dtype = module.dtype if dtype is None else _parse_dtype(dtype)
    target_device = module.device if device is None else torch.empty(0, device=_parse_device(device)).device
    devices = {parameter.device for parameter in module.parameters()}
    if target_dtype == module.dtype and (device is None or devices == {target_device}):
        return module
    blocking_conditions = {
        "is quantized": get_quantization_method(module.config),
        "is sharded across several devices": len(devices) > 1,
        "has a mitigation applied": list_applied_mitigations(module),
    }
    for reason, is_present in blocking_conditions.items():
        if is_present:
            raise InputError(
                f"This model {reason}, so it cannot be converted to {target_dtype} on {target_device}. "
                "Set `dtype` and `device` when you first load it."
            )
    # As in `from_pretrained`, these layers and unsaved buffers, such as rotary frequencies, are not rounded.
    float32_layers = set(module._keep_in_fp32_modules_strict or ())
    if target_dtype == torch.float16:
        float32_layers.update(module._keep_in_fp32_modules or ())
    replacements: dict[int, object] = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and id(tensor) not in replacements:
            is_float32 = any(layer_name in name for layer_name in float32_layers)
            data = tensor.detach().to(target_device, torch.float32 if is_float32 else target_dtype, copy=True)
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            replacements[id(tensor)] = torch.nn.Parameter(data, tensor.requires_grad) if is_parameter else data
    converted: PreTrainedModel = copy.deepcopy(module, replacements).to(target_device)
    converted.config.dtype = converted.config.get_text_config().dtype = target_dtype
    return converted


def _parse_dtype(dtype: DtypeInput) -> torch.dtype:
    if (name := str(dtype).removeprefix("torch.")) not in _DTYPES:
        raise InputError(f"Unknown dtype: `dtype={name!r}`. Use one of: {', '.join(_DTYPES)}.")
    return _DTYPES[name]


def _parse_device(device: DeviceInput | None) -> torch.device:
    try:
        parsed = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        if parsed.type == "cuda":
            torch.cuda.mem_get_info(parsed)
            return parsed
        return torch.empty(0, device=parsed).device
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        raise InputError(
            f"`device={str(device)!r}` is not available here. Use cpu, or cuda on a machine with a GPU."
        ) from error
