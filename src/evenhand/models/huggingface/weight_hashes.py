"""Hashes that identify a model's weights. Importing this module does not import torch."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

if TYPE_CHECKING:
    from torch import nn

_HASH_CACHE: ContextVar[WeakKeyDictionary[object, dict[object, str]]] = ContextVar("weight hash cache")


@contextmanager
def cache_weight_hashes() -> Iterator[None]:
    """Hash each module at most once inside the block. Outside it, the caller may train the model between calls."""
    reset_token = _HASH_CACHE.set(_HASH_CACHE.get(WeakKeyDictionary()))
    try:
        yield
    finally:
        _HASH_CACHE.reset(reset_token)


def hash_weights(module: nn.Module) -> str:
    """Return the hash that saved mitigations store, of the parameters rounded to bfloat16.

    The rounding gives a copy that was loaded in bfloat16 the same hash.
    """
    return _get_cached_hash(_hash_weights, module)


def hash_exact_state(module: nn.Module) -> str:
    """Hash what `hash_weights` omits: the bits that it rounds off, buffers, and quantization scales."""
    return _get_cached_hash(_hash_exact_state, module)


def _get_cached_hash(hash_function: Callable[[nn.Module], str], module: nn.Module) -> str:
    hashes = _HASH_CACHE.get(WeakKeyDictionary()).setdefault(module, {})
    if hash_function not in hashes:
        hashes[hash_function] = hash_function(module)
    return hashes[hash_function]


def _hash_weights(module: nn.Module) -> str:
    import torch

    hasher = hashlib.sha256()
    for _, parameter in sorted(module.named_parameters(), key=lambda item: item[0]):
        hasher.update(parameter.detach().to("cpu", torch.bfloat16).contiguous().view(torch.int16).numpy())
    return hasher.hexdigest()[:16]


def _hash_exact_state(module: nn.Module) -> str:
    import torch

    state = module.state_dict(keep_vars=True)
    # Tied tensors count once, and `hash_weights` is exact for bfloat16 parameters.
    tensors = [
        tensor
        for tensor in dict.fromkeys(state[name] for name in sorted(state) if isinstance(state[name], torch.Tensor))
        if not (isinstance(tensor, torch.nn.Parameter) and tensor.dtype == torch.bfloat16)
    ]
    # Unsaved buffers are computed at load, so their last bits depend on the device.
    tensors += [
        buffer.bfloat16()
        for name, buffer in module.named_buffers(remove_duplicate=False)
        if name not in state and not _is_cache_buffer(module, name)
    ]
    hasher = hashlib.sha256()
    for tensor in tensors:
        hasher.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy())
    return hasher.hexdigest()[:16]


def _is_cache_buffer(module: nn.Module, name: str) -> bool:
    """Return whether forward passes rewrite the buffer `name`, according to the length of their input."""
    layer_name, _, buffer_name = name.rpartition(".")
    rope_type = str(getattr(module.get_submodule(layer_name), "rope_type", ""))
    return "cache" in buffer_name or "dynamic" in rope_type or "longrope" in rope_type
