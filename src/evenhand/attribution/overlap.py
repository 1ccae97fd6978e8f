"""The overlap of two neuron sets, compared with that of random sets that have the same size in each layer."""

import numpy as np
import pandas as pd


def compute_overlap(left: pd.DataFrame, right: pd.DataFrame, layer_width: int) -> dict[str, float]:
    """Count the rows of `layer` and `neuron` that both tables have.

    `chance` is the mean of the null distribution, `chance_low` and `chance_high` bound its central 95%, and `p` is the
    one-sided p-value.
    """
    from scipy.stats import hypergeom

    left, right = (table[["layer", "neuron"]].drop_duplicates() for table in (left, right))
    layer_counts = pd.concat([table.layer.value_counts() for table in (left, right)], axis=1).dropna().astype(int)
    null_pmf = np.ones(1)
    for left_count, right_count in layer_counts.to_numpy():
        support = np.arange(min(left_count, right_count) + 1)
        null_pmf = np.convolve(null_pmf, hypergeom.pmf(support, layer_width, left_count, right_count))
    shared_count = len(left.merge(right))
    low, high = np.searchsorted(null_pmf.cumsum(), [0.025, 0.975])
    return {
        "neurons": len(left),
        "other_neurons": len(right),
        "shared": shared_count,
        "chance": float(null_pmf @ np.arange(len(null_pmf))),
        "chance_low": int(low),
        "chance_high": int(high),
        "p": min(1.0, float(null_pmf[shared_count:].sum())),
    }
