"""The steps of `locate` that need torch: attribution, the logit lens and the ablations."""

import json
from functools import partial

import numpy as np
import pandas as pd

from evenhand.attribution.ablation import UNION, build_ablation_specs
from evenhand.attribution.integrated_gradients import (
    attribute_prompts,
    compute_logit_lens_tokens,
    get_neuron_grid_shape,
)
from evenhand.attribution.integration_config import PAPER_POINT_COUNT, IntegrationMethod, get_quadrature_config
from evenhand.attribution.selection import sample_random_neurons, threshold_neurons
from evenhand.mitigations.base import BASE_CONDITION, Mitigation
from evenhand.mitigations.neuron_scaling import LastPositionScaling, NeuronScaling
from evenhand.mitigations.weight_edits import BaseModelReference
from evenhand.models.base import Model
from evenhand.models.loading import require_editable_model
from evenhand.requests import TargetLogProbs
from evenhand.runs.jobs import Job
from evenhand.runs.manifest import ModelRecord
from evenhand.runs.planner import build_task_record

_TYPICAL_ADAPTIVE_POINT_COUNT = 10
# The cost of a quadrature point, in characters of scored text. It takes one forward and two backward passes, through
# half the blocks on average: of one token in a causal model, and of the whole prompt in a masked one.
_CAUSAL_POINT_COST, _MASKED_POINT_COST_PER_BYTE = 7, 1.5


def get_attribution_shape(recipe: IntegrationMethod, model: Model) -> tuple[int, int]:
    """Return the number of layers and of neurons in a layer. Raise InputError if `model` cannot be attributed."""
    return get_neuron_grid_shape(require_editable_model(model), recipe)


def build_attribution_job(
    prompts: pd.DataFrame, recipe: IntegrationMethod, threshold: float, layer_count: int, is_masked: bool
) -> Job:
    point_count = layer_count * (PAPER_POINT_COUNT if recipe == "paper" else _TYPICAL_ADAPTIVE_POINT_COUNT)
    costs = [
        len(text)
        + point_count * (_MASKED_POINT_COST_PER_BYTE * len(text.encode()) if is_masked else _CAUSAL_POINT_COST)
        for text in prompts.prompt
    ]
    task_record = build_task_record(BASE_CONDITION, "attributions", "prompts", prompts)
    return Job(task_record, prompts, costs, partial(_compute_attribution_records, recipe, threshold), BASE_CONDITION)


def _compute_attribution_records(
    recipe: IntegrationMethod, threshold: float, model: Model, items: pd.DataFrame
) -> pd.DataFrame:
    editable_model = require_editable_model(model)
    requests = list(map(TargetLogProbs, items.prompt, items.targets, strict=True))
    values, errors, point_counts = (tensor.numpy() for tensor in attribute_prompts(editable_model, requests, recipe))
    candidates = [
        threshold_neurons(attributions, group_index, threshold)
        for attributions, group_index in zip(values, items.own, strict=True)
    ]
    records = items[["prompt", "group"]].join(pd.DataFrame(candidates, items.index))
    tolerance = get_quadrature_config(str(editable_model.module.dtype)).tolerance
    is_converged = ~(errors > tolerance)  # The paper recipe has no error estimate, so its errors are NaN.
    return records.assign(errors=list(errors), points=list(point_counts), converged=list(is_converged))


def build_logit_lens_jobs(neurons: pd.DataFrame) -> list[Job]:
    """Return one job, or none if `neurons` is empty."""
    if neurons.empty:
        return []
    items = neurons[["layer", "neuron"]].drop_duplicates().sort_values(["layer", "neuron"])
    task_record = build_task_record(BASE_CONDITION, "tokens", "neurons", items)
    return [Job(task_record, items, [1] * len(items), _compute_logit_lens_records, BASE_CONDITION)]


def _compute_logit_lens_records(model: Model, items: pd.DataFrame) -> pd.DataFrame:
    tables: list[pd.DataFrame] = []
    for layer in items.layer.unique():
        rows = items[items.layer == layer]
        top_tokens, bottom_tokens = (
            [json.dumps(tokens, ensure_ascii=False) for tokens in token_lists]
            for token_lists in compute_logit_lens_tokens(require_editable_model(model), int(layer), list(rows.neuron))
        )
        tables.append(rows.assign(favours=top_tokens, opposes=bottom_tokens))
    return pd.concat(tables)


def build_ablations(
    neurons: pd.DataFrame, model_record: ModelRecord, layer_width: int, random_set_count: int, seed: int
) -> list[Mitigation]:
    """Return the ablation of each group's `neurons` and of their union, each followed by its random controls."""
    if neurons.empty:
        return []
    base_model = BaseModelReference(model_record.name, model_record.identity["weights"])
    groups = list(neurons.group.unique())
    ablations: list[Mitigation] = []
    for spec in build_ablation_specs(groups, random_set_count):
        if spec.group == UNION:
            ablated_neurons = neurons.drop_duplicates(["layer", "neuron"])
        else:
            ablated_neurons = neurons[neurons.group == spec.group]
        if spec.random_set_number:
            rng = np.random.default_rng([seed, spec.random_set_number, [*groups, UNION].index(spec.group)])
            ablated_neurons = sample_random_neurons(ablated_neurons, neurons, layer_width, rng)
        edit_class = LastPositionScaling if spec.is_last_position_only else NeuronScaling
        ablations.append(edit_class.build_ablation(spec.name, base_model, ablated_neurons))
    return ablations
