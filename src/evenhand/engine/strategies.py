"""Three ways to batch spans into forward passes. All return the same hidden states, up to rounding error."""

import copy
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from evenhand.engine.devices import copy_to_device
from evenhand.engine.kv_cache import ConcatKVCache, KVCache
from evenhand.engine.prefix_tree import (
    ROOT,
    Indices,
    PrefixTree,
    Span,
    get_ancestors,
    get_common_prefix_length,
    reindex_nodes,
)
from evenhand.engine.runner import ModelRunner

_MIN_CACHED_PREFIX_LENGTH = 64  # Recomputing a shorter prefix is cheaper than caching it.
_PREFIX_CACHE_SIZE = 2  # A logits processor runs each prompt both with and without its own prefix.


class HiddenStates(NamedTuple):
    values: Tensor  # [row, hidden], without duplicates.
    row_indices: Indices  # The row of every output position, concatenated over the spans.


class BatchingStrategy(ABC):
    name: ClassVar[str]  # Stored in a run's provenance.

    @abstractmethod
    def compute_hidden_states(self, runner: ModelRunner, spans: Sequence[Span]) -> HiddenStates: ...

    @contextmanager
    def enable_prefix_cache(self) -> Iterator[None]:
        """Allow the KV cache of a long prefix to be reused between calls. The model must not change in the block."""
        yield


class PaddedBatchStrategy(BatchingStrategy):
    """Runs right-padded batches of spans with similar lengths. It works for every model."""

    name = "plain batches"

    def compute_hidden_states(self, runner: ModelRunner, spans: Sequence[Span]) -> HiddenStates:
        states_by_span = self._run_spans(runner, sorted(set(spans), key=lambda span: (-len(span.token_ids), span)))
        offsets = np.cumsum([0, *(span.output_count for span in states_by_span)])
        offsets_by_span = dict(zip(states_by_span, offsets[:-1], strict=True))
        row_indices = np.concatenate([np.arange(span.output_count) + offsets_by_span[span] for span in spans])
        return HiddenStates(torch.cat(list(states_by_span.values())), row_indices)

    def _run_spans(self, runner: ModelRunner, spans: list[Span]) -> dict[Span, Tensor]:
        return _run_padded_batches(runner, spans)


class CopiedCacheStrategy(PaddedBatchStrategy):
    """Runs a long shared prefix once with the model's own cache class, and copies the cache for each batch."""

    name = "copied cache"

    def __init__(self, min_prefix_length: int = _MIN_CACHED_PREFIX_LENGTH) -> None:
        self.min_prefix_length = min_prefix_length

    def _run_spans(self, runner: ModelRunner, spans: list[Span]) -> dict[Span, Tensor]:
        spans_by_prefix: dict[tuple[int, ...], list[Span]] = defaultdict(list)
        for span in spans:
            has_long_prefix = span.output_start >= self.min_prefix_length
            spans_by_prefix[span.token_ids[: self.min_prefix_length] if has_long_prefix else ()].append(span)
        states_by_span = _run_padded_batches(runner, spans_by_prefix.pop((), []))
        for group in spans_by_prefix.values():
            prefix_length = min(
                min(span.output_start, get_common_prefix_length(span.token_ids, group[0].token_ids)) for span in group
            )
            prefix = np.array([group[0].token_ids[:prefix_length]])
            _, output = runner.forward(prefix, np.zeros_like(prefix, dtype=bool), use_cache=True)
            states_by_span |= _run_padded_batches(runner, group, prefix_length, output.cache)
        return states_by_span


def _run_padded_batches(
    runner: ModelRunner, spans: list[Span], cached_length: int = 0, cache: Cache | None = None
) -> dict[Span, Tensor]:
    """Run `spans`, sorted by decreasing length. `cache` holds the first `cached_length` tokens, which they share."""
    states_by_span: dict[Span, Tensor] = {}
    start = 0
    while start < len(spans):
        # Every row has a copy of the cache, and a cached token takes about a tenth of the memory of a computed one.
        tokens_per_row = len(spans[start].token_ids) - cached_length + cached_length // 10
        batch = spans[start : start + max(1, runner.token_budget // tokens_per_row)]
        model_inputs = {}
        if cache is not None:
            batch_cache = copy.deepcopy(cache)
            batch_cache.reorder_cache(runner.to_tensor([0] * len(batch)))
            model_inputs = {"use_cache": True, "cache": batch_cache}
        hidden_states = runner.forward_padded(batch, cached_length, **model_inputs)
        states_by_span |= zip(batch, hidden_states.split([span.output_count for span in batch]), strict=True)
        start += len(batch)
    return states_by_span


class PrefixTreeStrategy(BatchingStrategy):
    """Traverses the prefix tree depth first, `token_budget` nodes in a pass, and caches only the current path."""

    name = "shared prefixes"

    def __init__(self) -> None:
        self._prefix_cache: deque[tuple[tuple[int, ...], KVCache]] | None = None

    @contextmanager
    def enable_prefix_cache(self) -> Iterator[None]:
        outer_cache, self._prefix_cache = self._prefix_cache, deque(maxlen=_PREFIX_CACHE_SIZE)
        try:
            yield
        finally:
            self._prefix_cache = outer_cache

    def compute_hidden_states(self, runner: ModelRunner, spans: Sequence[Span]) -> HiddenStates:
        tree = PrefixTree.from_spans(spans)
        output_nodes, row_indices = np.unique(tree.output_nodes, return_inverse=True)
        return HiddenStates(self.traverse_tree(runner, tree, output_nodes)[0], row_indices)

    def traverse_tree(
        self, runner: ModelRunner, tree: PrefixTree, output_nodes: Indices, pinned_nodes: Sequence[int] | Indices = ()
    ) -> tuple[Tensor, KVCache, Indices]:
        """Run every node of `tree`.

        Return the hidden states [node, hidden] of the sorted `output_nodes`, the last KV cache, and the tree node of
        each of its entries. That cache includes `pinned_nodes` and their ancestors.
        """
        kv_cache = self._find_cached_prefix(tree, max_length=output_nodes[0])
        cached_nodes = np.arange(len(kv_cache))
        pinned_nodes = get_ancestors(tree.parents, pinned_nodes)
        pending_nodes = np.arange(len(kv_cache), len(tree))
        outputs = []
        for new_nodes in np.array_split(pending_nodes, -(-len(pending_nodes) // runner.token_budget)):
            first_node, last_node = new_nodes[0], new_nodes[-1]
            path = get_ancestors(tree.parents[: first_node + 1], [tree.parents[first_node]])
            retained_nodes = np.union1d(path, pinned_nodes[pinned_nodes < first_node])
            kv_cache = kv_cache.select_nodes(reindex_nodes(retained_nodes, cached_nodes))
            cached_nodes = np.concatenate([retained_nodes, new_nodes])
            parents = reindex_nodes(tree.parents[new_nodes], cached_nodes)
            hidden_states, kv_cache = runner.forward_tree(
                kv_cache, tree.token_ids[new_nodes], parents, tree.is_prompt_end[new_nodes]
            )
            output_rows = output_nodes[(output_nodes >= first_node) & (output_nodes <= last_node)] - first_node
            outputs.append(hidden_states[copy_to_device(output_rows, hidden_states.device)])
        self._cache_last_prefix(tree, kv_cache, cached_nodes)
        return torch.cat(outputs), kv_cache, cached_nodes

    def _find_cached_prefix(self, tree: PrefixTree, max_length: int) -> KVCache:
        """Return the KV cache of the longest cached prefix of the tree's first path, up to `max_length` tokens."""
        is_on_path = tree.parents[:max_length] == np.arange(ROOT, max_length - 1)
        path_length = len(is_on_path) if is_on_path.all() else is_on_path.argmin()
        path_token_ids = tuple(tree.token_ids[:path_length].tolist())
        matches = [
            (get_common_prefix_length(token_ids, path_token_ids), kv_cache)
            for token_ids, kv_cache in self._prefix_cache or ()
        ]
        length, kv_cache = max(matches, key=lambda match: match[0], default=(0, ConcatKVCache()))
        return kv_cache.select_nodes(np.arange(length)) if length >= _MIN_CACHED_PREFIX_LENGTH else ConcatKVCache()

    def _cache_last_prefix(self, tree: PrefixTree, kv_cache: KVCache, cached_nodes: Indices) -> None:
        """Cache the tree's last path up to its prompt end, which is excluded because a hook may edit it."""
        path = get_ancestors(tree.parents, cached_nodes[-1:])
        path = path[: tree.is_prompt_end[path].argmax()]
        if self._prefix_cache is not None and len(path) >= _MIN_CACHED_PREFIX_LENGTH:
            token_ids = tuple(tree.token_ids[path].tolist())
            self._prefix_cache.append((token_ids, kv_cache.select_nodes(reindex_nodes(path, cached_nodes))))
