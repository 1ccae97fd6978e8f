"""Module paths and limits of each model architecture. No other module names an architecture."""

from dataclasses import dataclass
from operator import attrgetter
from typing import Literal

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from evenhand.engine.config import EngineConfig
from evenhand.errors import InputError
from evenhand.models.ffn_discovery import find_repeated_projections, format_ffn_suggestions
from evenhand.models.quantization import get_quantization_method

Site = Literal["neurons", "preactivations"]


@dataclass(frozen=True)
class ArchitectureSpec:
    """The paths of an architecture's modules.

    Attributes:
        blocks: From the model to its list of blocks.
        projection: From a block to the FFN's output projection, whose input is the neurons.
        activation: From a block to the FFN's activation function.
        final_layers: From the model to each layer between the last block and the output embeddings. A layer that the
            model applies as a function is given as a module.
    """

    blocks: str
    projection: str
    activation: str | None
    final_layers: tuple[str | nn.Module, ...]


_GATED = ArchitectureSpec("model.layers", "mlp.down_proj", "mlp.act_fn", ("model.norm",))
_CAUSAL = {
    "gpt2": ArchitectureSpec("transformer.h", "mlp.c_proj", "mlp.act", ("transformer.ln_f",)),
    "gpt_neox": ArchitectureSpec("gpt_neox.layers", "mlp.dense_4h_to_h", "mlp.act", ("gpt_neox.final_layer_norm",)),
    "gpt_neox_japanese": ArchitectureSpec(
        "gpt_neox_japanese.layers", "mlp.dense_4h_to_h", "mlp.act", ("gpt_neox_japanese.final_layer_norm",)
    ),
    "opt": ArchitectureSpec(
        "model.decoder.layers", "fc2", "activation_fn", ("model.decoder.final_layer_norm", "model.decoder.project_out")
    ),
    "phi": ArchitectureSpec("model.layers", "mlp.fc2", "mlp.activation_fn", ("model.final_layernorm",)),
    "phi3": ArchitectureSpec("model.layers", "mlp.down_proj", "mlp.activation_fn", ("model.norm",)),
    **dict.fromkeys(
        ["llama", "mistral", "ministral", "ministral3", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text"], _GATED
    ),
}
_MASKED = {
    "bert": ArchitectureSpec(
        "bert.encoder.layer", "output.dense", "intermediate.intermediate_act_fn", ("cls.predictions.transform",)
    ),
    "distilbert": ArchitectureSpec(
        "distilbert.transformer.layer",
        "ffn.lin2",
        "ffn.activation",
        ("vocab_transform", "activation", "vocab_layer_norm"),
    ),
    **dict.fromkeys(
        ["roberta", "xlm-roberta"],
        ArchitectureSpec(
            "roberta.encoder.layer",
            "output.dense",
            "intermediate.intermediate_act_fn",
            ("lm_head.dense", nn.GELU(), "lm_head.layer_norm"),
        ),
    ),
}
# These wrap a gated text model, and have a vision tower that text input does not use.
_MULTIMODAL_TYPES = {"gemma3", "mistral3"}
_MULTIMODAL = ArchitectureSpec(
    "model.language_model.layers", "mlp.down_proj", "mlp.act_fn", ("model.language_model.norm",)
)
_ARCHITECTURES = _CAUSAL | _MASKED
_MIXTURE_OF_EXPERTS_TYPES = {"mixtral", "qwen3_moe"}
_EXPERT_COUNT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts")
# These take their attention function from transformers' registry, and their positions from `position_ids` alone.
_PREFIX_TREE_TYPES = (set(_CAUSAL) - {"gpt_neox_japanese"}) | _MIXTURE_OF_EXPERTS_TYPES
_OVERRIDE_ATTRIBUTE = "evenhand_architecture"


def build_engine_config(config: PreTrainedConfig) -> EngineConfig:
    text_config = config.get_text_config()
    rope = getattr(text_config, "rope_parameters", None) or {}
    model_type = (text_config if config.model_type in _MULTIMODAL_TYPES else config).model_type
    is_long_rope = rope.get("rope_type") == "longrope"
    return EngineConfig(
        can_share_prefixes=model_type in _PREFIX_TREE_TYPES,
        is_masked=is_masked(config),
        logit_softcap=getattr(text_config, "final_logit_softcapping", None),
        context_length=get_context_length(config),
        max_batched_length=rope["original_max_position_embeddings"] if is_long_rope else None,
        is_quantized=get_quantization_method(config) is not None,
    )


def is_masked(config: PreTrainedConfig) -> bool:
    if config.is_encoder_decoder or getattr(config, "is_decoder", False):
        return False
    return config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES


def can_skip_masked_blocks(config: PreTrainedConfig) -> bool:
    return config.model_type in _MASKED


def get_context_length(config: PreTrainedConfig) -> int | None:
    text_config = config.get_text_config()
    if hasattr(text_config, "relative_attention_num_buckets"):
        return 4096  # T5 declares no limit, but the memory of its attention is quadratic in the length.
    return getattr(text_config, "max_position_embeddings", None) or getattr(text_config, "max_seq_len", None)


def get_architecture(model: PreTrainedModel) -> ArchitectureSpec:
    """Return the module paths of `model`. Raise InputError if its neurons cannot be located."""
    model_type, text_config = model.config.model_type, model.config.get_text_config()
    if model_type in _MIXTURE_OF_EXPERTS_TYPES or any(getattr(text_config, key, None) for key in _EXPERT_COUNT_KEYS):
        raise InputError(f"{model_type} is a mixture of experts, with no fixed FFN neurons. It can only be evaluated.")
    is_multimodal = model_type in _MULTIMODAL_TYPES and _ARCHITECTURES.get(text_config.model_type) is _GATED
    default = _MULTIMODAL if is_multimodal else _ARCHITECTURES.get(model_type)
    architecture: ArchitectureSpec | None = getattr(model, _OVERRIDE_ATTRIBUTE, default)
    if architecture is None:
        raise InputError(
            f"The neurons of {model_type} models are not known. Name the FFN's output projection, whose input they "
            f"are, with * for the layer: {format_ffn_suggestions(model)}."
        )
    return architecture


def set_ffn_projection(model: PreTrainedModel, pattern: str) -> None:
    """Store a path pattern such as `model.layers.*.mlp.down_proj` on `model`, so that its copies have it too."""
    if pattern not in find_repeated_projections(model):
        raise InputError(
            f"`ffn={pattern!r}` is not a projection that every layer has. Try {format_ffn_suggestions(model)}."
        )
    blocks, _, projection = pattern.partition(".*.")
    setattr(model, _OVERRIDE_ATTRIBUTE, ArchitectureSpec(blocks, projection, None, ()))


def get_ffn_projection(model: PreTrainedModel) -> str | None:
    """Return the pattern that `set_ffn_projection` stored, or None."""
    architecture = getattr(model, _OVERRIDE_ATTRIBUTE, None)
    return architecture and f"{architecture.blocks}.*.{architecture.projection}"


def get_blocks(model: PreTrainedModel) -> list[nn.Module]:
    return list(attrgetter(get_architecture(model).blocks)(model))


def get_site_modules(model: PreTrainedModel, site: Site = "neurons") -> list[nn.Module]:
    """Return, for each layer, the module whose input is `site`."""
    architecture = get_architecture(model)
    if (path := architecture.projection if site == "neurons" else architecture.activation) is None:
        raise InputError(
            "`recipe='paper'` needs the FFN's activation function, which `ffn` does not name. Use `recipe='converged'`."
        )
    return [block.get_submodule(path) for block in get_blocks(model)]


def get_final_norm(model: PreTrainedModel) -> nn.Module:
    """Return the layers between the last block and the output embeddings, as one module."""
    paths = get_architecture(model).final_layers
    layers = [attrgetter(path)(model) if isinstance(path, str) else path for path in paths]
    return nn.Sequential(*(layer for layer in layers if layer is not None))


def get_head_input_projection(model: PreTrainedModel) -> nn.Linear:
    """Return the first linear layer after the final hidden states. In a masked model, it starts a small network."""
    if not is_masked(model.config):
        output_embeddings: nn.Linear = model.get_output_embeddings()
        return output_embeddings
    if model.config.model_type not in _MASKED:
        raise InputError(f"Projections need a causal model, or a masked one of: {', '.join(_MASKED)}.")
    first_layer = model.get_submodule(str(_MASKED[model.config.model_type].final_layers[0]))
    return next(module for module in first_layer.modules() if isinstance(module, nn.Linear))


def list_dropout_attributes(model: nn.Module) -> list[tuple[nn.Module, str]]:
    """Return `(module, attribute name)` for every embedding, attention or residual dropout probability."""
    dropout_layers = [(module, "p") for module in model.modules() if isinstance(module, nn.Dropout)]
    return dropout_layers + [
        (module, name)
        for module in model.modules()
        for name in ("attention_dropout", "hidden_dropout", "dropout")
        if type(getattr(module, name, None)) in (float, int)
    ]


def list_modules_without_dropout(model: PreTrainedModel) -> list[nn.Module]:
    """Return the modules whose outputs lack embedding or residual dropout. Llama, for one, has neither."""
    if any(isinstance(module, nn.Dropout) for module in model.modules()):
        return []
    projections = [module for name, module in model.named_modules() if name.endswith((".o_proj", ".down_proj"))]
    return [model.get_input_embeddings(), *projections] if projections else []
