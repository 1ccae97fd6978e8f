"""KV caches whose entries are the nodes of a prefix tree."""

from dataclasses import dataclass, field
from typing import Protocol, Self

import numpy as np
import torch
from torch import Tensor, nn

from evenhand.engine.devices import copy_to_device
from evenhand.engine.prefix_tree import ROOT, Indices, reindex_nodes


class KVCache(Protocol):
    """A tree of computed tokens, with each attention layer's keys and values as [1, head, node, head_dim]."""

    @property
    def parents(self) -> Indices:
        """The parent of each node, or `ROOT`."""

    @property
    def positions(self) -> Indices:
        """The position id of each node, which is its depth."""

    def __len__(self) -> int: ...

    def select_nodes(self, nodes: Indices) -> Self:
        """Return a cache of only `nodes`, which are sorted and include their ancestors."""

    def append_nodes(self, parents: Indices) -> Self:
        """Return the cache for a forward pass over new nodes. `parents` indexes the cached nodes, then the new ones."""

    def append_key_values(self, layer: nn.Module, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Store the keys and values of the new nodes, and return those of all nodes."""


def _create_empty_indices() -> Indices:
    return np.empty(0, dtype=np.int64)


@dataclass(frozen=True)
class ConcatKVCache:
    """A `KVCache` that grows by concatenation. It is differentiable, and a pass leaves the previous cache valid."""

    parents: Indices = field(default_factory=_create_empty_indices)
    positions: Indices = field(default_factory=_create_empty_indices)
    layers: dict[nn.Module, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.parents)

    def select_nodes(self, nodes: Indices) -> Self:
        layers = {}
        for layer, (keys, values) in self.layers.items():
            indices = copy_to_device(nodes, keys.device)
            layers[layer] = keys.index_select(2, indices), values.index_select(2, indices)
        return type(self)(reindex_nodes(self.parents[nodes], nodes), self.positions[nodes], layers)

    def append_nodes(self, parents: Indices) -> Self:
        positions = self.positions.tolist()
        for parent in parents.tolist():
            positions.append(0 if parent == ROOT else positions[parent] + 1)
        layers = dict(self.layers) if len(self) else {}
        return type(self)(np.concatenate([self.parents, parents]), np.array(positions), layers)

    def append_key_values(self, layer: nn.Module, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        if layer in self.layers:
            cached_keys, cached_values = self.layers[layer]
            keys, values = torch.cat([cached_keys, keys], dim=2), torch.cat([cached_values, values], dim=2)
        self.layers[layer] = keys, values
        return keys, values
