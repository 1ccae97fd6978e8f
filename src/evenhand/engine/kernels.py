"""Faster kernels for the same operations, enabled on a model for the duration of a `with` block.

On x86, PyTorch dispatches float32 matrix products to MKL, which does not use AVX-512 on AMD processors. oneDNN ships in
the same wheel and uses it on any processor. With only AVX2, MKL is faster.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Protocol

import torch
from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from evenhand.utils.attributes import patch_attribute

_HAS_ONEDNN = torch.backends.cpu.get_cpu_capability() == "AVX512" and hasattr(torch.ops.mkldnn, "_linear_pointwise")
# PyTorch and oneDNN each cache primitives for 1,024 shapes, and the row count differs between passes. The cached
# primitives fragment the heap, so memory use would grow by a gigabyte over a long run.
for _variable_name in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
    os.environ.setdefault(_variable_name, "32")


class AutogradContext(Protocol):
    """The `ctx` argument of a `torch.autograd.Function`, whose attributes torch does not declare."""

    needs_input_grad: tuple[bool, ...]
    saved_tensors: tuple[Tensor, ...]

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...


def _compute_onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    output: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return output


class _OneDNNLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: AutogradContext, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if weight.requires_grad else None, weight)
        return _compute_onednn_linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: AutogradContext, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        needs_input_grad, needs_weight_grad, needs_bias_grad = ctx.needs_input_grad
        rows = output_gradient.flatten(0, -2)
        return (
            _compute_onednn_linear(output_gradient, weight.T) if needs_input_grad else None,
            _compute_onednn_linear(rows.T, inputs.flatten(0, -2).contiguous().T) if needs_weight_grad else None,
            rows.sum(0) if needs_bias_grad else None,
        )


def _can_use_onednn(weight: Tensor) -> bool:
    return _HAS_ONEDNN and weight.is_cpu and weight.dtype == torch.float32


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `torch.nn.functional.linear` with the fastest available kernel."""
    if not (_can_use_onednn(weight) and inputs.numel()):
        return nn.functional.linear(inputs, weight, bias)
    output: Tensor = _OneDNNLinear.apply(inputs, weight, bias)
    return output


def compute_gram_matrix(matrix: Tensor) -> Tensor:
    """Return `matrix.T @ matrix`."""
    columns = matrix.T.contiguous()
    return linear(columns, columns)


def get_weight_matrix(projection: nn.Module) -> Tensor:
    """Return the weight as [output, input]. For GPT-2's `Conv1D`, that is a transposed view."""
    weight = projection.get_parameter("weight")
    return weight.T if isinstance(projection, Conv1D) else weight


def _forward_projection(projection: nn.Linear | Conv1D, inputs: Tensor) -> Tensor:
    return linear(inputs, get_weight_matrix(projection), projection.bias)


@contextmanager
def enable_fast_kernels(model: nn.Module) -> Iterator[None]:
    """Use oneDNN for linear layers and the fused GELU kernel, and disable cuDNN attention."""
    with ExitStack() as stack:
        # cuDNN attention spends tens of milliseconds planning each new shape, and shapes differ between passes.
        stack.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
        torch.backends.cuda.enable_cudnn_sdp(False)
        for module in model.modules():
            if "forward" in vars(module):  # Another library, such as accelerate, has patched this module.
                continue
            if type(module) in (nn.Linear, Conv1D) and _can_use_onednn(get_weight_matrix(module)):
                stack.enter_context(patch_attribute(module, "forward", partial(_forward_projection, module)))
            elif type(module) is NewGELUActivation:
                stack.enter_context(patch_attribute(module, "forward", partial(nn.functional.gelu, approximate="tanh")))
        yield
