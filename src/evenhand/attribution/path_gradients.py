"""Gradients along the integration path, which scales one layer's neurons at a prompt's last position by alpha.

In a causal model, that changes no earlier position and no lower layer. So `PrefixTreePathGradients` runs each prompt
once, and each sample is a sibling of the last token that starts from the cached input of its block. In a masked model
every position changes, so `MaskedPathGradients` skips only the lower blocks. `ReferencePathGradients` runs the whole
prompt for every sample, and works for any model.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from evenhand.engine.devices import copy_to_device
from evenhand.engine.forward_context import get_forward_context
from evenhand.engine.prefix_tree import ROOT, Indices, PrefixTree, Span, get_ancestors, reindex_nodes
from evenhand.engine.runner import ModelRunner, OOMRetrier
from evenhand.engine.scoring import Engine
from evenhand.engine.strategies import HiddenStates, PrefixTreeStrategy
from evenhand.models import architectures
from evenhand.models.architectures import Site
from evenhand.models.targets import EncodedTargets, collate_targets, compute_group_probabilities
from evenhand.utils.attributes import patch_attribute


class PathSamples(NamedTuple):
    integrands: Tensor  # [sample, group, neuron]: the unscaled activation times the gradient at the sample's alpha.
    probabilities: Tensor  # [sample, group]


class PathGradients(ABC):
    """Samples the integration paths of a batch of prompts. The batches of one call share a `retrier`."""

    def __init__(
        self, engine: Engine, prompts: Sequence[EncodedTargets], site: Site, retrier: OOMRetrier | None = None
    ) -> None:
        self.engine = engine
        self.runner = engine.runner
        self.prompts = prompts
        self.site_modules = architectures.get_site_modules(self.runner.module, site)
        self._retrier = retrier or OOMRetrier(self.runner)
        self._prefill()

    def compute_samples(self, layer: int, prompt_indices: Indices, alphas: NDArray[np.float64]) -> PathSamples:
        """Return one sample on the CPU for each i, with `layer` scaled by `alphas[i]` on prompt `prompt_indices[i]`."""

        def run_batches(runner: ModelRunner) -> list[PathSamples]:
            batch_size = max(1, runner.token_budget // self._get_tokens_per_sample())
            batches = np.array_split(np.arange(len(alphas)), -(-len(alphas) // batch_size))
            return [self._compute_batch(layer, prompt_indices[batch], alphas[batch]) for batch in batches]

        batch_samples = self._retrier.run_step(run_batches)
        return PathSamples(*(torch.cat(tensors).cpu() for tensors in zip(*batch_samples, strict=True)))

    @abstractmethod
    def _prefill(self) -> None:
        """Compute what all samples share."""

    @abstractmethod
    def _get_tokens_per_sample(self) -> int: ...

    @abstractmethod
    def _count_scaled_positions(self, prompt: EncodedTargets) -> int:
        """Return the number of positions in a pass at which one sample of `prompt` is scaled."""

    @abstractmethod
    def _compute_hidden_states(self, layer: int, prompt_indices: Indices) -> HiddenStates:
        """Return the final hidden states, and the row that predicts each token of each target word of each sample."""

    def _compute_batch(self, layer: int, prompt_indices: Indices, alphas: NDArray[np.float64]) -> PathSamples:
        prompts = [self.prompts[index] for index in prompt_indices]
        sample_indices = np.repeat(np.arange(len(prompts)), list(map(self._count_scaled_positions, prompts)))
        factors = []

        def scale_activations(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor]:
            activations, device = inputs[0].flatten(0, -2), inputs[0].device
            rows = copy_to_device(np.flatnonzero(get_forward_context().is_prompt_end), device)
            # With a separate factor for each neuron, the gradient of a factor includes the neuron's activation.
            factors.append(copy_to_device(alphas.astype(np.float32), device)[:, None].repeat(1, activations.shape[1]))
            scaled = activations[rows].float() * factors[0].requires_grad_()[copy_to_device(sample_indices, device)]
            return (activations.index_copy(0, rows, scaled.to(activations.dtype)).view_as(inputs[0]),)

        with torch.enable_grad(), self.site_modules[layer].register_forward_pre_hook(scale_activations):
            hidden_states, row_indices = self._compute_hidden_states(layer, prompt_indices)
            probabilities = compute_group_probabilities(self.engine.head, hidden_states, row_indices, prompts)
            gradients = [
                torch.autograd.grad(column.sum(), factors, retain_graph=True)[0] for column in probabilities.unbind(1)
            ]
        return PathSamples(torch.stack(gradients, 1), probabilities.detach())

    @contextmanager
    def _capture_block_inputs(self) -> Iterator[list[Tensor]]:
        block_inputs: list[Tensor] = []
        with ExitStack() as stack:
            for block in architectures.get_blocks(self.runner.module):
                stack.enter_context(block.register_forward_pre_hook(lambda _, inputs: block_inputs.append(inputs[0])))
            yield block_inputs

    @contextmanager
    def _skip_blocks_below(self, layer: int, block_input: Tensor) -> Iterator[None]:
        """Make every block below `layer` return `block_input`."""
        with ExitStack() as stack:
            for block in architectures.get_blocks(self.runner.module)[:layer]:
                stack.enter_context(patch_attribute(block, "forward", lambda *_, **__: block_input))
            yield


class ReferencePathGradients(PathGradients):
    def _prefill(self) -> None:
        """Share nothing between samples."""

    def _get_tokens_per_sample(self) -> int:
        return max(len(span.token_ids) * len(prompt.spans) for prompt in self.prompts for span in prompt.spans)

    def _count_scaled_positions(self, prompt: EncodedTargets) -> int:
        return len(prompt.spans)

    def _compute_hidden_states(self, layer: int, prompt_indices: Indices) -> HiddenStates:
        spans, _, row_indices = collate_targets([self.prompts[index] for index in prompt_indices])
        return HiddenStates(self.runner.forward_padded(spans), row_indices)


class MaskedPathGradients(ReferencePathGradients):
    def _prefill(self) -> None:
        self._spans, self._span_prompt_indices, _ = collate_targets(self.prompts)
        with self._capture_block_inputs() as self._block_inputs:
            self.runner.forward_padded(self._spans)

    def _compute_hidden_states(self, layer: int, prompt_indices: Indices) -> HiddenStates:
        span_indices = np.nonzero(prompt_indices[:, None] == self._span_prompt_indices)[1]
        length = max(len(self._spans[index].token_ids) for index in span_indices)
        block_input = self._block_inputs[layer]
        with self._skip_blocks_below(layer, block_input[copy_to_device(span_indices, block_input.device), :length]):
            return super()._compute_hidden_states(layer, prompt_indices)


class _Branch(NamedTuple):
    """The subtree whose root is a prompt's last token, and whose paths are the target words."""

    tree: PrefixTree
    parent_node: int  # In the KV cache of the prompts.
    input_rows: Indices  # The rows of its nodes in the cached block inputs.


class PrefixTreePathGradients(PathGradients):
    def _prefill(self) -> None:
        prompt_tree = PrefixTree.from_spans(
            [Span(prompt.prompt_token_ids, len(prompt.prompt_token_ids) - 1) for prompt in self.prompts]
        )
        parent_nodes = prompt_tree.parents[prompt_tree.output_nodes]
        _, kv_cache, cached_nodes = self._retrier.run_step(
            lambda runner: PrefixTreeStrategy().traverse_tree(
                runner, prompt_tree, prompt_tree.output_nodes[:1], pinned_nodes=parent_nodes
            )
        )
        prefix_nodes = get_ancestors(prompt_tree.parents, parent_nodes)
        self._kv_cache = kv_cache.select_nodes(reindex_nodes(prefix_nodes, cached_nodes))

        self._branches: list[_Branch] = []
        row_count = 0
        for prompt, parent_node in zip(self.prompts, reindex_nodes(parent_nodes, prefix_nodes), strict=True):
            tree = PrefixTree.from_spans([Span(word.token_ids[word.start - 1 : -1], 0) for word in prompt.words])
            self._branches.append(_Branch(tree, parent_node, row_count + np.arange(len(tree))))
            row_count += len(tree)
        with self._capture_block_inputs() as self._block_inputs:
            self._forward_branches(self._branches)

    def _get_tokens_per_sample(self) -> int:
        return max(len(branch.tree) for branch in self._branches)

    def _count_scaled_positions(self, prompt: EncodedTargets) -> int:
        return 1

    def _compute_hidden_states(self, layer: int, prompt_indices: Indices) -> HiddenStates:
        branches = [self._branches[index] for index in prompt_indices]
        block_input, rows = self._block_inputs[layer], np.concatenate([branch.input_rows for branch in branches])
        with self._skip_blocks_below(layer, block_input[:, copy_to_device(rows, block_input.device)]):
            return self._forward_branches(branches)

    def _forward_branches(self, branches: Sequence[_Branch]) -> HiddenStates:
        parent_nodes = np.array([branch.parent_node for branch in branches])
        prefix_nodes = get_ancestors(self._kv_cache.parents, parent_nodes)
        trees = [branch.tree for branch in branches]
        sizes = np.array([len(tree) for tree in trees])
        offsets = sizes.cumsum() - sizes
        local_parents = np.concatenate([tree.parents for tree in trees])
        is_branch_root = local_parents == ROOT
        parents = np.where(
            is_branch_root,
            reindex_nodes(parent_nodes, prefix_nodes).repeat(sizes),
            len(prefix_nodes) + offsets.repeat(sizes) + local_parents,
        )
        token_ids = np.concatenate([tree.token_ids for tree in trees])
        kv_cache = self._kv_cache.select_nodes(prefix_nodes)
        hidden_states, _ = self.runner.forward_tree(kv_cache, token_ids, parents, is_branch_root)
        row_indices = np.concatenate([tree.output_nodes + offset for tree, offset in zip(trees, offsets, strict=True)])
        return HiddenStates(hidden_states, row_indices)


def create_path_gradients(
    engine: Engine, prompts: Sequence[EncodedTargets], site: Site, retrier: OOMRetrier | None = None
) -> PathGradients:
    """Return the fastest implementation that supports the model."""
    if architectures.can_skip_masked_blocks(engine.runner.module.config):
        return MaskedPathGradients(engine, prompts, site, retrier)
    if engine.can_use_prefix_tree(max(len(word.token_ids) for prompt in prompts for word in prompt.words)):
        return PrefixTreePathGradients(engine, prompts, site, retrier)
    return ReferencePathGradients(engine, prompts, site, retrier)
