"""Integrated Gradients over FFN neurons (Dai et al. 2022; Wadami and Shimada). See docs/attribution.md.

For one layer at a time, all neurons at the prompt's last position are scaled by alpha from 0 to 1. A neuron's
attribution is its activation times the integral of dP(target)/d(neuron).

`converged` scales the input of the FFN's output projection, as the paper defines it, and integrates to a tolerance.
`paper` scales the input of the activation function at 20 points, which reproduces the paper's figures.
"""

from collections.abc import Iterator, Sequence
from functools import cache, partial

import torch
from torch import Tensor

from evenhand.attribution.integration_config import (
    PAPER_POINT_COUNT,
    IntegrationMethod,
    get_quadrature_config,
    validate_recipe,
)
from evenhand.attribution.path_gradients import create_path_gradients
from evenhand.attribution.quadrature import Integrals, integrate_adaptive, integrate_uniform
from evenhand.engine.grad_mode import exit_inference_mode
from evenhand.engine.kernels import get_weight_matrix
from evenhand.engine.lm_head import LOGIT_CHUNK_SIZE
from evenhand.engine.runner import OOMRetrier
from evenhand.errors import EvenhandError
from evenhand.models import architectures
from evenhand.models.huggingface.engine_model import EngineModel
from evenhand.models.targets import EncodedTargets, encode_targets
from evenhand.requests import TargetLogProbs
from evenhand.utils import progress

_SITES: dict[IntegrationMethod, architectures.Site] = {"converged": "neurons", "paper": "preactivations"}


def get_neuron_grid_shape(model: EngineModel, recipe: IntegrationMethod = "converged") -> tuple[int, int]:
    """Return the number of layers and of neurons in a layer. Raise InputError if the site of `recipe` is unknown."""
    layer_count = len(architectures.get_site_modules(model.module, _SITES[recipe]))
    return layer_count, get_weight_matrix(architectures.get_site_modules(model.module)[0]).shape[1]


@exit_inference_mode()
def attribute_prompts(model: EngineModel, requests: Sequence[TargetLogProbs], recipe: IntegrationMethod) -> Integrals:
    """Return attributions [prompt, group, layer, neuron], with their errors and point counts [prompt, layer]."""
    validate_recipe(recipe)
    layer_count, layer_width = get_neuron_grid_shape(model)
    prompts = encode_targets(model.text_tokenizer, requests)
    values = torch.empty(len(prompts), len(requests[0].groups), layer_count, layer_width)
    errors = torch.empty(len(prompts), layer_count)
    point_counts = torch.empty(len(prompts), layer_count, dtype=torch.long)
    runner, retrier = model.runner, OOMRetrier(model.runner)
    with torch.no_grad(), runner.enter_inference_mode():
        for batch in _split_into_batches(prompts, runner.token_budget):
            batch_size = len(prompts[batch])
            path_gradients = create_path_gradients(model.engine, prompts[batch], _SITES[recipe], retrier)
            for layer in range(layer_count):
                integrand = partial(path_gradients.compute_samples, layer)
                if recipe == "paper":
                    integrals = integrate_uniform(integrand, batch_size, PAPER_POINT_COUNT)
                else:
                    config = get_quadrature_config(str(model.module.dtype))
                    integrals = integrate_adaptive(integrand, batch_size, config)
                if not integrals.values.isfinite().all():
                    raise EvenhandError(
                        f"Model {model.name!r} has NaN or infinite gradients in layer {layer} with "
                        f"dtype={model.module.dtype}. Set `dtype='float32'`."
                    )
                values[batch, :, layer], errors[batch, layer], point_counts[batch, layer] = integrals
                # The cost of a layer is proportional to the number of blocks from it to the head.
                cost_fraction = (layer_count - layer) / (layer_count * (layer_count + 1) / 2)
                progress.advance_shard(batch_size / len(prompts) * cost_fraction)
    return Integrals(values, errors, point_counts)


def _split_into_batches(prompts: Sequence[EncodedTargets], token_budget: int) -> Iterator[slice]:
    """Yield batches that fill the forward passes, while their KV cache and quadrature samples take little memory."""
    start = batch_cost = 0
    for index, prompt in enumerate(prompts):
        extra_token_count = sum(len(word.scored_token_ids) - 1 for word in prompt.words)
        cost = max(len(prompt.words[0].token_ids), 64 * extra_token_count, 64)
        if index > start and batch_cost + cost > 8 * token_budget:
            yield slice(start, index)
            start, batch_cost = index, 0
        batch_cost += cost
    yield slice(start, len(prompts))


def compute_logit_lens_tokens(
    model: EngineModel, layer: int, neurons: Sequence[int], count: int = 6
) -> tuple[list[list[str]], ...]:
    """Return the `count` tokens whose logits each neuron's output weights increase most, and decrease most."""
    final_norm, head_weight = architectures.get_final_norm(model.module), model.module.get_output_embeddings().weight
    decode_token = cache(lambda token_id: model.tokenizer.decode([token_id]))

    def compute_logits(directions: Tensor) -> Tensor:
        return model.engine.head.compute_logits(final_norm(directions.to(head_weight)))[:, : len(model.tokenizer)]

    top_ids, bottom_ids = [], []
    with torch.no_grad():
        directions = get_weight_matrix(architectures.get_site_modules(model.module)[layer])[:, list(neurons)].T
        baseline_logits = compute_logits(0 * directions[:1])
        for chunk in directions.split(2 * LOGIT_CHUNK_SIZE):
            logit_changes = compute_logits(chunk).sub_(baseline_logits)
            top_ids += logit_changes.topk(count).indices.tolist()
            bottom_ids += logit_changes.topk(count, largest=False).indices.tolist()
    return tuple([list(map(decode_token, row)) for row in token_ids] for token_ids in (top_ids, bottom_ids))
