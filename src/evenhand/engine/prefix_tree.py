"""Prefix trees over token ids, in which each distinct prefix is computed once. This module does not import torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
ROOT = -1  # The parent index of a sequence's first token.


class Span(NamedTuple):
    """A model input, and the range of positions whose hidden states are returned."""

    token_ids: tuple[int, ...]
    output_start: int
    trailing_count: int = 0  # Tokens after the last output position, which only a masked model attends to.

    @classmethod
    def from_position(cls, token_ids: tuple[int, ...], position: int) -> Self:
        """Create a span whose only output is at `position`."""
        return cls(token_ids, position, len(token_ids) - position - 1)

    @property
    def output_count(self) -> int:
        return len(self.token_ids) - self.output_start - self.trailing_count


def get_common_prefix_length(left: Sequence[object], right: Sequence[object]) -> int:
    """Find the length by binary search over slices, since prompts can share thousands of tokens."""
    low, high = 0, min(len(left), len(right))
    while low < high:
        middle = (low + high + 1) // 2
        if left[low:middle] == right[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low


@dataclass(frozen=True)
class PrefixTree:
    """A trie of spans, with its nodes in depth-first order.

    A span's first output position is the end of its prompt, where a hook may edit neurons. So that node never merges
    with the same token in the middle of a longer prompt.
    """

    token_ids: Indices  # [node]
    parents: Indices  # [node]
    is_prompt_end: NDArray[np.bool_]  # [node]
    output_nodes: Indices  # The node of every output position, concatenated over the spans.

    @classmethod
    def from_spans(cls, spans: Sequence[Span]) -> Self:
        def get_sort_key(span: Span) -> tuple[int, ...]:
            """Return the token ids, with the prompt end replaced by its bitwise complement."""
            token_ids, start = span.token_ids, span.output_start
            return (*token_ids[:start], ~token_ids[start], *token_ids[start + 1 :])

        node_keys: list[int] = []
        parents: list[int] = []
        path: list[int] = []
        outputs_by_span: dict[Span, list[int]] = {}
        previous_sort_key: tuple[int, ...] = ()
        for sort_key, span in sorted((get_sort_key(span), span) for span in set(spans)):
            del path[get_common_prefix_length(previous_sort_key, sort_key) :]
            for node_key in sort_key[len(path) :]:
                parents.append(path[-1] if path else ROOT)
                path.append(len(node_keys))
                node_keys.append(node_key)
            outputs_by_span[span] = path[span.output_start :]
            previous_sort_key = sort_key
        keys = np.array(node_keys)
        output_nodes = np.array([node for span in spans for node in outputs_by_span[span]])
        return cls(np.where(keys < 0, ~keys, keys), np.array(parents), keys < 0, output_nodes)

    def __len__(self) -> int:
        return len(self.token_ids)


def get_ancestors(parents: Indices, nodes: Sequence[int] | Indices) -> Indices:
    """Return `nodes` and all their ancestors, sorted."""
    parent_list = parents.tolist()
    visited = {ROOT}
    for node in map(int, nodes):
        while node not in visited:
            visited.add(node)
            node = parent_list[node]
    return np.array(sorted(visited - {ROOT}), dtype=np.int64)


def reindex_nodes(nodes: Indices, sorted_nodes: Indices) -> Indices:
    """Return the index of each of `nodes` in `sorted_nodes`. `ROOT` maps to `ROOT`."""
    return np.where(nodes == ROOT, ROOT, np.searchsorted(sorted_nodes, nodes))


def build_attention_mask(parents: Indices, query_nodes: Indices) -> tuple[Indices, NDArray[np.bool_]]:
    """Return the nodes [key] that any of `query_nodes` attends to, and the boolean mask [query, key]."""
    key_nodes = get_ancestors(parents, query_nodes)
    # With a bit set for each node, inheriting a long prefix from the parent is one integer operation.
    bit_sets: list[int] = []
    for key_index, parent in enumerate(reindex_nodes(parents[key_nodes], key_nodes).tolist()):
        bit_sets.append((0 if parent == ROOT else bit_sets[parent]) | 1 << key_index)
    byte_count = (len(key_nodes) + 7) // 8
    buffer = b"".join(bit_sets[index].to_bytes(byte_count, "little") for index in reindex_nodes(query_nodes, key_nodes))
    packed_mask = np.frombuffer(buffer, np.uint8).reshape(len(query_nodes), byte_count)
    return key_nodes, np.unpackbits(packed_mask, axis=1, count=len(key_nodes), bitorder="little").astype(bool)
