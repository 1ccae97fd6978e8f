"""`evenhand.load_model`, and the choice between a local model, a server and Ray workers."""

from typing import TYPE_CHECKING

from evenhand.models.base import Model, ModelInput
from evenhand.models.loading import create_model, require_editable_model
from evenhand.options import ModelOptions
from evenhand.runs.ray_executor import RayModel
from evenhand.utils.validation import StrictModel
from evenhand.workflows.options import LoadOptions
from evenhand.workflows.signatures import accept_options

if TYPE_CHECKING:
    from evenhand.models.huggingface.engine_model import EngineModel


@accept_options(LoadOptions)
def load_model(options: LoadOptions) -> Model:
    """Load a checkpoint or a PEFT adapter, wrap a transformers model, connect to a server, or start Ray workers.

    For a model that is loaded already, another `device` or `dtype` applies to a copy.
    """
    return resolve_model(options.model, options)


def resolve_model(model: ModelInput, options: StrictModel | None = None) -> Model:
    """Return `model`, loaded with those of `options` that are model options."""
    model_options = ModelOptions.from_options(options or ModelOptions())
    return create_model(model, model_options) if model_options.ray is None else RayModel(model, model_options)


def resolve_editable_model(model: ModelInput, options: StrictModel | None = None) -> EngineModel:
    """Return a causal or masked model in this process, whose weights can be differentiated and edited."""
    loaded = resolve_model(model, options)
    return require_editable_model(loaded.driver_model if isinstance(loaded, RayModel) else loaded)
