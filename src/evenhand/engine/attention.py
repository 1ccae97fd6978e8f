"""Attention over a prefix tree, registered with transformers so that each model keeps its own forward pass."""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from evenhand.engine.devices import copy_to_device
from evenhand.engine.kv_cache import KVCache
from evenhand.engine.prefix_tree import Indices, build_attention_mask

ATTENTION_IMPLEMENTATION = "evenhand_tree"


class AttentionBackend(Protocol):
    """The attention of one forward pass, in which each query node attends to itself and its ancestors."""

    def compute_attention(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, sliding_window: int | None, softcap: float | None
    ) -> Tensor:
        """Return [1, query node, head, head_dim].

        `query` is [1, head, query node, head_dim]. `key` and `value` are [1, KV head, node, head_dim].
        """


class TiledAttention:
    """An `AttentionBackend` that splits the queries into tiles, and gathers only the keys that each tile attends to.

    So the cost per token grows with the depth of the tree, not with the number of tokens in the pass.
    """

    def __init__(self, kv_cache: KVCache, query_nodes: Indices, tile_size: int) -> None:
        self._positions = kv_cache.positions
        self._tile_size = tile_size
        self._tiles = [
            (tile_nodes, *build_attention_mask(kv_cache.parents, tile_nodes))
            for tile_nodes in np.split(query_nodes, range(tile_size, len(query_nodes), tile_size))
        ]
        self._mask_cache: dict[tuple[object, ...], list[tuple[Tensor, Tensor]]] = {}

    def compute_attention(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, sliding_window: int | None, softcap: float | None
    ) -> Tensor:
        head_count, kv_head_count = query.shape[1], key.shape[1]
        tile_masks = self.get_tile_masks(query, sliding_window, head_count // kv_head_count)
        outputs = []
        for tile, (key_nodes, mask) in zip(query.split(self._tile_size, dim=2), tile_masks, strict=True):
            # Query heads that share a KV head are stacked as extra rows, which avoids repeating the keys and values.
            queries = tile.reshape(1, kv_head_count, -1, tile.shape[-1])
            keys, values = key.index_select(2, key_nodes), value.index_select(2, key_nodes)
            if softcap is None:
                output = nn.functional.scaled_dot_product_attention(queries, keys, values, mask, scale=scale)
            else:
                scores = torch.tanh(queries @ keys.mT * (scale / softcap)) * softcap + mask
                output = scores.softmax(-1, dtype=torch.float32).to(values.dtype) @ values
            outputs.append(output.reshape(1, head_count, tile.shape[2], -1).transpose(1, 2))
        return torch.cat(outputs, dim=1)

    def get_tile_masks(self, query: Tensor, sliding_window: int | None, group_size: int) -> list[tuple[Tensor, Tensor]]:
        """Return each tile's key nodes [key] and additive mask [group_size * query, key]. Layers share the result."""
        cache_key = (query.device, query.dtype, sliding_window, group_size)
        if cache_key not in self._mask_cache:
            tile_masks = self._mask_cache[cache_key] = []
            for query_nodes, key_nodes, is_visible in self._tiles:
                if sliding_window is not None:
                    distances = self._positions[query_nodes, None] - self._positions[key_nodes]
                    is_visible = is_visible & (distances < sliding_window)
                mask = torch.where(copy_to_device(is_visible, query.device), 0, -torch.inf).to(query.dtype)
                tile_masks.append((copy_to_device(key_nodes, query.device), mask.repeat(group_size, 1)))
        return self._mask_cache[cache_key]


def _compute_tree_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    tree_kv_cache: KVCache,
    tree_attention: AttentionBackend,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    """Implement transformers' attention interface, which passes on the `tree_*` keywords of the model call."""
    key, value = tree_kv_cache.append_key_values(module, key, value)
    return tree_attention.compute_attention(query, key, value, scaling, sliding_window, softcap), None


AttentionInterface.register(ATTENTION_IMPLEMENTATION, _compute_tree_attention)
