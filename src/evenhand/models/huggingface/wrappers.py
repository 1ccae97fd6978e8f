"""Unwrapping of PEFT, `torch.compile` and data-parallel wrappers. Importing this module does not import torch."""

from typing import TYPE_CHECKING, TypeIs

from evenhand.errors import InputError
from evenhand.models.base import APPLIED_MITIGATIONS

if TYPE_CHECKING:
    from peft import PeftModel
    from torch import nn

# The attribute that holds the wrapped module, by the name of the wrapper's class.
_WRAPPED_ATTRIBUTES = {"OptimizedModule": "_orig_mod", "DataParallel": "module", "DistributedDataParallel": "module"}


def unwrap_module(model: object) -> object:
    """Return the module that `model` runs, with any adapter layers in it. Other objects are returned unchanged."""
    model = strip_execution_wrappers(model)
    if not is_peft_model(model):
        return model
    require_static_adapters(model)
    return strip_execution_wrappers(model.base_model.model)


def strip_execution_wrappers(model: object) -> object:
    """Remove the wrappers that change how a module runs, but not what it computes."""
    while attribute := _WRAPPED_ATTRIBUTES.get(type(model).__name__):
        model = getattr(model, attribute)
    return model


def is_peft_model(model: object) -> TypeIs[PeftModel]:
    return any(base.__name__ in ("PeftModel", "PeftMixedModel") for base in type(model).__mro__)


def require_static_adapters(peft_model: PeftModel) -> None:
    """Raise for an active adapter that is computed by the PEFT wrapper, and so is absent from the module inside it."""
    for adapter_name in peft_model.active_adapters:
        config = peft_model.peft_config[adapter_name]
        if config.is_prompt_learning or config.is_adaption_prompt:
            reason = "learns a prompt"
        elif config.peft_type == "XLORA" or getattr(config, "alora_invocation_tokens", None):
            reason = "is activated by its input tokens"
        else:
            continue
        raise InputError(
            f"This {getattr(config.peft_type, 'value', config.peft_type)} adapter {reason}, so it cannot be merged "
            "into weights. Use a plain LoRA or a similar adapter."
        )


def list_applied_mitigations(model: nn.Module) -> list[str]:
    """Return the keys of the mitigations that are applied to `model`, or to a module inside it."""
    return [key for module in model.modules() for key in APPLIED_MITIGATIONS.get(module, [])]
