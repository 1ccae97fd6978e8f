"""Create a local or a server model from a name or a module. torch is imported only for a local model."""

from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from evenhand.errors import InputError
from evenhand.models.base import Model, ModelInput
from evenhand.models.quantization import require_unquantized
from evenhand.options import LocalModelOptions, ModelOptions, RayOptions, ServerOptions
from evenhand.utils import progress
from evenhand.utils.validation import StrictModel

if TYPE_CHECKING:
    from evenhand.models.huggingface.causal import CausalModel
    from evenhand.models.huggingface.engine_model import EngineModel


def create_model(model: ModelInput, options: ModelOptions) -> Model:
    """Return `model`, loaded in this process or connected to a server. Raise for an option that cannot apply."""
    local_names, server_names, ray_names = (
        _list_changed_options(options, schema) for schema in (LocalModelOptions, ServerOptions, RayOptions)
    )
    if isinstance(model, Model):
        if inapplicable_names := [*ray_names, *server_names, *([] if hasattr(model, "module") else local_names)]:
            raise InputError(
                f"`{inapplicable_names[0]}` cannot be applied to {model.info.name}, which is loaded already. "
                "Set it in the first call to load_model."
            )
        if not local_names:
            return model
    if options.workers is not None and options.ray is None:
        raise InputError(f"`workers={options.workers}` requires `ray`.")
    if options.base_url is not None:
        if not isinstance(model, str | Path):
            raise InputError(f"With `base_url`, the model must be a name on the server, got {type(model).__name__}.")
        if local_names:
            raise InputError(f"`{local_names[0]}` is an option of a local model. Omit it with `base_url`.")
        from evenhand.models.openai_api.model import OpenAIModel

        return OpenAIModel(str(model), ServerOptions.from_options(options))
    if server_names:
        raise InputError(f"`{server_names[0]}` is not an option of a local model. For a server, set `base_url`.")
    with progress.track_stage(f"Loading {model}") if isinstance(model, str | Path) else nullcontext():
        from evenhand.models.huggingface.loading import load_huggingface_model

        return load_huggingface_model(model, options)


def _list_changed_options(options: ModelOptions, schema: type[StrictModel]) -> list[str]:
    """Return the names of the fields of `schema` that `options` sets to a value other than the default."""
    values = options.get_explicit_values(schema)
    return [name for name, value in values.items() if value != schema.model_fields[name].default]


def require_editable_model(model: Model) -> EngineModel:
    """Return `model` if it is a local causal or masked model whose weights can be differentiated and edited."""
    engine_model = _require_engine_model(model)
    require_unquantized(engine_model.name, engine_model.module.config)
    return engine_model


def require_causal_model(model: Model) -> CausalModel:
    """Return `model` if it is a local causal model. It may be quantized."""
    from evenhand.models.huggingface.causal import CausalModel

    if not isinstance(engine_model := _require_engine_model(model), CausalModel):
        raise InputError(
            f"{engine_model.name} is a masked model, but a causal model is required, such as openai-community/gpt2."
        )
    return engine_model


def _require_engine_model(model: Model) -> EngineModel:
    from evenhand.models.huggingface.engine_model import EngineModel

    if not isinstance(model, EngineModel):
        raise InputError(
            f"{model.info.name} is not a causal or masked language model on this machine. "
            "Use one such as openai-community/gpt2."
        )
    return model
