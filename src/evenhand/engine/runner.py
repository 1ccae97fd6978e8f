"""Single forward passes of a transformers model, which stop before the LM head."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Self
from weakref import WeakSet

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from evenhand.engine.attention import ATTENTION_IMPLEMENTATION, TiledAttention
from evenhand.engine.config import EngineConfig
from evenhand.engine.devices import copy_to_device, estimate_token_budget
from evenhand.engine.forward_context import ForwardContext, set_forward_context
from evenhand.engine.kernels import enable_fast_kernels
from evenhand.engine.kv_cache import KVCache
from evenhand.engine.prefix_tree import Indices, Span
from evenhand.errors import EvenhandError
from evenhand.utils.attributes import patch_attribute

_MIN_TOKEN_BUDGET = 16
_MODULES_IN_INFERENCE_MODE: WeakSet[nn.Module] = WeakSet()  # Keyed by module, since several runners may wrap one.


@dataclass(frozen=True)
class ModelRunner:
    """A model and the settings of its forward passes. Use `dataclasses.replace` to change a setting for one call."""

    module: PreTrainedModel = field(repr=False)
    config: EngineConfig
    token_budget: int  # The maximum number of tokens in a pass.
    tile_size: int  # The number of queries in a tile of tree attention.
    head: nn.Linear | None = None  # The projection at whose input a pass stops. The default is the output embeddings.

    @classmethod
    def from_module(cls, module: PreTrainedModel, config: EngineConfig, token_budget: int | None = None) -> Self:
        """Create a runner with the defaults for the module's device."""
        tile_size = 128 if module.device.type == "cpu" else 1024
        return cls(module, config, token_budget or estimate_token_budget(module), tile_size)

    @property
    def device(self) -> torch.device:
        return torch.device(self.module.device)

    @property
    def is_in_inference_mode(self) -> bool:
        return self.module in _MODULES_IN_INFERENCE_MODE

    @contextmanager
    def enter_inference_mode(self) -> Iterator[None]:
        """Set `requires_grad=False` and `training=False`, and enable the fast kernels. Restore all three on exit.

        It is reentrant. Unlike `torch.inference_mode()`, it allows gradients with respect to activations.
        """
        with ExitStack() as stack:
            if not self.is_in_inference_mode:
                _MODULES_IN_INFERENCE_MODE.add(self.module)
                stack.callback(_MODULES_IN_INFERENCE_MODE.discard, self.module)
                # A graph that the caller compiled would skip hooks that were registered after it was traced.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
                stack.enter_context(enable_fast_kernels(self.module))
                stack.enter_context(self.disable_dropout())
                # The padding check would synchronize the host with the device in every pass.
                stack.enter_context(
                    patch_attribute(self.module.base_model, "warn_if_padding_and_no_attention_mask", lambda *_: None)
                )
                for parameter in self.module.parameters():
                    stack.callback(parameter.requires_grad_, parameter.requires_grad)
                    parameter.requires_grad_(False)
            yield

    @contextmanager
    def disable_dropout(self) -> Iterator[None]:
        """Set `training=False` on every submodule, and restore each one's value on exit."""
        with ExitStack() as stack:
            for submodule in self.module.modules():
                if submodule.training:
                    stack.enter_context(patch_attribute(submodule, "training", False))
            yield

    def to_tensor(self, values: ArrayLike) -> Tensor:
        return copy_to_device(values, self.device)

    def forward(
        self, token_ids: Indices, is_prompt_end: NDArray[np.bool_], **model_inputs: object
    ) -> tuple[Tensor, ModelOutput]:
        """Run `token_ids` [row, position]. Return the head's input [row, position, hidden], and the model's output.

        The head receives no positions, so the output has no logits.
        """
        head_inputs = []

        def capture_head_input(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor]:
            head_inputs.append(inputs[0])
            return (inputs[0][:, :0],)

        head = self.head or self.module.get_output_embeddings()
        with (
            self.enter_inference_mode(),
            set_forward_context(ForwardContext(is_prompt_end.ravel())),
            head.register_forward_pre_hook(capture_head_input),
        ):
            output = self.module(input_ids=self.to_tensor(token_ids), **model_inputs)
        return head_inputs[0].to(head.weight.device), output

    def forward_padded(self, spans: Sequence[Span], cached_length: int = 0, **model_inputs: object) -> Tensor:
        """Run `spans` as one right-padded batch, and return the hidden states [output position, hidden].

        The first `cached_length` tokens of each span are skipped: a cache in `model_inputs` must hold them.
        """
        span_shapes = [[len(span.token_ids), span.output_start, span.output_count] for span in spans]
        lengths, output_starts, output_counts = np.array(span_shapes).T[..., None]
        positions = np.arange(lengths.max())
        attention_mask = positions < lengths
        token_ids = np.zeros(attention_mask.shape, dtype=np.int64)
        token_ids[attention_mask] = [token_id for span in spans for token_id in span.token_ids]
        hidden_states, _ = self.forward(
            token_ids[:, cached_length:],
            (positions == output_starts)[:, cached_length:],
            attention_mask=self.to_tensor(attention_mask.astype(np.int64)),
            **{"use_cache": False} | model_inputs,
        )
        is_output = ((positions >= output_starts) & (positions < output_starts + output_counts))[:, cached_length:]
        return hidden_states.flatten(0, 1)[copy_to_device(np.flatnonzero(is_output), hidden_states.device)]

    def forward_tree(
        self, kv_cache: KVCache, token_ids: Indices, parents: Indices, is_prompt_end: NDArray[np.bool_]
    ) -> tuple[Tensor, KVCache]:
        """Append nodes to a prefix tree. Return their hidden states [node, hidden], and the cache that includes them.

        `parents` indexes the nodes of `kv_cache`, followed by the new nodes.
        """
        new_nodes = len(kv_cache) + np.arange(len(token_ids))
        kv_cache = kv_cache.append_nodes(parents)
        text_config = self.module.config.get_text_config()
        with patch_attribute(text_config, "_attn_implementation_internal", ATTENTION_IMPLEMENTATION):
            hidden_states, _ = self.forward(
                token_ids[None],
                is_prompt_end[None],
                position_ids=self.to_tensor(kv_cache.positions[None, new_nodes]),
                use_cache=False,
                tree_kv_cache=kv_cache,
                tree_attention=TiledAttention(kv_cache, new_nodes, self.tile_size),
            )
        return hidden_states[0], kv_cache


class OOMRetrier:
    """Runs the steps of one call. An out-of-memory error halves the token budget for the rest of that call only."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner

    def run_step[T](self, step: Callable[[ModelRunner], T]) -> T:
        """Call `step`, which sizes its passes by the `token_budget` of the runner that it receives, until it fits."""
        while True:
            runner = self._runner
            try:
                return step(runner)
            except torch.OutOfMemoryError:
                if runner.token_budget <= _MIN_TOKEN_BUDGET:
                    raise EvenhandError(
                        f"Device {runner.device} is out of memory with a budget of {runner.token_budget} tokens. "
                        "Set `dtype='bfloat16'`, or use a device with more memory."
                    ) from None
            self._runner = replace(runner, token_budget=runner.token_budget // 2)
