"""`evenhand.attribute`: neuron attributions for the caller's prompts, without a run directory."""

from collections.abc import Iterable

import torch
from torch import Tensor

from evenhand.attribution.integrated_gradients import attribute_prompts, get_neuron_grid_shape
from evenhand.attribution.integration_config import IntegrationMethod, validate_recipe
from evenhand.models.base import ModelInput
from evenhand.requests import TargetLogProbs
from evenhand.utils import progress
from evenhand.workflows.loading import resolve_editable_model


def attribute(
    model: ModelInput,
    prompts: str | Iterable[str],
    targets: str | Iterable[str],
    recipe: IntegrationMethod = "converged",
) -> Tensor:
    """Return each FFN neuron's integrated gradient of P(target), as a tensor [prompt, target, layer, neuron].

    Args:
        model: A causal or masked model: a hub id, a directory or a loaded model.
        prompts: Raw text. The target is at a prompt's `{target}` slot or mask token, or else at its end.
        targets: Words of one or more tokens. Each gets the leading space that it would have in ordinary text.
        recipe: `converged` uses adaptive quadrature, and `paper` the published 20-point sum.
    """
    validate_recipe(recipe)
    groups = tuple((target,) for target in ([targets] if isinstance(targets, str) else targets))
    requests = [TargetLogProbs(prompt, groups) for prompt in ([prompts] if isinstance(prompts, str) else prompts)]
    editable_model = resolve_editable_model(model)
    if not requests:
        return torch.empty(0, len(groups), *get_neuron_grid_shape(editable_model))
    with progress.track_stage("Attributing", 1), progress.track_shard(1):
        return attribute_prompts(editable_model, requests, recipe).values
