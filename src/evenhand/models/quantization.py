"""Quantized checkpoints. They are scored through their backend's layers, and their weights cannot be edited."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from evenhand.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

# The packages that transformers needs for each method. It dequantizes FP8 and MXFP4 itself where it has no kernel.
_BACKEND_PACKAGES = {
    "awq": ["gptqmodel"],
    "bitsandbytes": ["bitsandbytes"],
    "compressed-tensors": ["compressed-tensors"],
    "gptq": ["gptqmodel", "optimum"],
}


def get_quantization_method(config: PreTrainedConfig) -> str | None:
    """Return the `quant_method` of a model's configuration, or None if the model is not quantized."""
    for section in (config, config.get_text_config()):
        if settings := getattr(section, "quantization_config", None):
            settings = settings if isinstance(settings, dict) else settings.to_dict()
            if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
                return "bitsandbytes"
            method = settings.get("quant_method", "an unnamed method")
            return str(getattr(method, "value", method))
    return None


def require_backend(name: str, config: PreTrainedConfig) -> None:
    """Raise if the checkpoint is quantized by a method that cannot be loaded here."""
    from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

    if (method := get_quantization_method(config)) is None:
        return
    # transformers ignores an unknown method, and would load the quantized values without their scales.
    if method not in (*_BACKEND_PACKAGES, *AUTO_QUANTIZATION_CONFIG_MAPPING):
        raise InputError(
            f"{name} is quantized with {method}, which transformers cannot load. "
            "Use the unquantized checkpoint, or serve this one and set `base_url`."
        )
    packages = _BACKEND_PACKAGES.get(method, [])
    if missing_packages := [package for package in packages if find_spec(package.replace("-", "_")) is None]:
        raise InputError(
            f"{name} is quantized with {method}, whose backend is not installed. "
            f"Run: pip install {' '.join(missing_packages)}"
        )


def require_unquantized(name: str, config: PreTrainedConfig) -> None:
    if method := get_quantization_method(config):
        raise InputError(
            f"{name} is quantized with {method}, so it can be scored but not used for neuron attribution, fitting or "
            "export. Use the unquantized checkpoint, and quantize the exported model again."
        )
