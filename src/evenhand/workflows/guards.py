"""A check for the workflows whose output describes a model's stored weights."""

from evenhand.errors import InputError
from evenhand.models.base import APPLIED_MITIGATIONS, ModelInput


def require_no_mitigation(model: ModelInput, workflow_name: str) -> None:
    """Raise InputError inside a mitigation's `apply` block, where the weights alone do not determine the output.

    `model` must be the caller's argument, since loading can copy it together with its hooks.
    """
    module = getattr(model, "module", model)
    if hasattr(module, "modules") and any(map(APPLIED_MITIGATIONS.get, module.modules())):
        raise InputError(
            f"{workflow_name}() cannot run inside a mitigation's apply() block, because its output would not include "
            "that mitigation. Call it outside the block, or export the mitigation first and use the exported model."
        )
