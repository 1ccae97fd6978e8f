"""Independence from the caller's `torch.inference_mode()`, whose tensors autograd rejects."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def exit_inference_mode() -> Iterator[None]:
    """Create ordinary tensors inside the block. The grad mode is unchanged."""
    is_grad_enabled = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(is_grad_enabled):
        yield


def convert_inference_tensors(module: torch.nn.Module) -> None:
    """Make the tensors of a module that was created in inference mode ordinary, in place and with equal values."""
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.is_inference():
            clone = tensor.detach().clone()
            if isinstance(tensor, torch.nn.Parameter):
                clone = torch.Tensor._make_subclass(type(tensor), clone, tensor.requires_grad)
            vars(clone).update(vars(tensor))  # A quantized parameter keeps its scales in attributes.
            torch.utils.swap_tensors(tensor, clone)
