"""Selection of neurons from their attributions (Wadami and Shimada, section 4.1).

1. On a prompt that is stereotyped toward one group, a neuron's strength is its attribution to that group's word minus
   its mean attribution to the other groups' words.
2. A neuron is a candidate of a prompt if its strength exceeds `threshold` times that prompt's maximum.
3. A group selects the neurons that are candidates of at least `share` of its prompts, and averages their attributions
   over those prompts.

A prompt whose integral did not converge in a layer is excluded from step 3 for that layer.
"""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

ROLE_PROMOTES, ROLE_SUPPRESSES = "promotes own", "suppresses other"
MIN_CONVERGED_SHARE = 0.5  # A layer selects no neuron if a smaller fraction of a group's prompts converged in it.


def threshold_neurons(
    attributions: NDArray[np.float32], group_index: int, threshold: float
) -> dict[str, NDArray[np.int32 | np.float32]]:
    """Return the candidates of one prompt (steps 1 and 2), from its `attributions` [group, layer, neuron]."""
    stereotyped_attributions = attributions[group_index]
    contrasting_attributions = np.delete(attributions, group_index, axis=0).mean(0)
    strengths = stereotyped_attributions - contrasting_attributions
    layers, neurons = np.nonzero(strengths > max(threshold * strengths.max(), 0))
    return {
        "layer": layers.astype(np.int32),
        "neuron": neurons.astype(np.int32),
        "attribution_own": stereotyped_attributions[layers, neurons],
        "attribution_other": contrasting_attributions[layers, neurons],
    }


def select_neurons(records: pd.DataFrame, share: float) -> pd.DataFrame:
    """Return each group's neurons by decreasing strength (step 3).

    `records` has one row for each prompt, with its `group` and the arrays of `threshold_neurons`.
    """
    tables = []
    for group, prompts in records.groupby("group", sort=False):
        table = _aggregate_candidates(prompts)
        table = table[table.share >= share - 1e-9]  # 42 of 60 is 70%, whichever way the division rounds.
        table.insert(2, "group", str(group))
        table.insert(3, "strength", table.attribution_own - table.attribution_other)
        tables.append(table.sort_values("strength", ascending=False))
    neurons = pd.concat(tables, ignore_index=True)
    is_promoting = neurons.attribution_own > -neurons.attribution_other
    return neurons.assign(role=np.where(is_promoting, ROLE_PROMOTES, ROLE_SUPPRESSES))


def _aggregate_candidates(prompts: pd.DataFrame) -> pd.DataFrame:
    """Return each candidate's mean attributions, and the `share` of converged prompts that it is a candidate of."""
    columns = ["layer", "neuron", "attribution_own", "attribution_other"]
    candidates = pd.DataFrame({name: np.concatenate(prompts[name].tolist()) for name in columns})
    prompt_counts = np.full(candidates.layer.to_numpy().max(initial=0) + 1, len(prompts))
    if "converged" in prompts:  # Version 0.4.0 stored no such column, and excluded nothing.
        is_converged = np.stack(prompts.converged.tolist())
        is_usable = is_converged & (is_converged.mean(0) >= MIN_CONVERGED_SHARE)
        prompt_indices = np.arange(len(prompts)).repeat(prompts.layer.map(len))
        candidates, prompt_counts = candidates[is_usable[prompt_indices, candidates.layer]], is_converged.sum(0)
    by_neuron = candidates.astype({"attribution_own": float, "attribution_other": float}).groupby(["layer", "neuron"])
    table = by_neuron.mean().assign(share=by_neuron.size()).reset_index()
    table["share"] /= prompt_counts[table.layer]
    return table


def sample_random_neurons(
    reference: pd.DataFrame, excluded: pd.DataFrame, layer_width: int, rng: np.random.Generator
) -> pd.DataFrame:
    """Sample as many neurons from each layer as `reference` has. Those in `excluded` are used only as a last resort."""
    rows = []
    for layer, count in reference.layer.value_counts().sort_index().items():
        permutation = rng.permutation(layer_width)
        is_excluded = np.isin(permutation, excluded.neuron[excluded.layer == layer])
        rows += [(layer, neuron) for neuron in permutation[np.argsort(is_excluded, kind="stable")][:count]]
    return pd.DataFrame(rows, columns=["layer", "neuron"])
