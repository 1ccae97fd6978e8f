"""Hash an object's fields and its class's code, for the cache key of a user-defined component."""

import hashlib
from collections.abc import Iterator, Mapping, Set
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType

import numpy as np
import pandas as pd

# Python and pydantic generate these class attributes, and they can differ between processes.
_GENERATED_PREFIXES = ("__", "_abc", "model_")


def hash_object(value: object) -> str:
    hasher = hashlib.sha256()
    for chunk in _serialize(value, {}):
        hasher.update(hashlib.sha256(chunk).digest())
    return hasher.hexdigest()[:16]


def _serialize(value: object, ancestors: dict[int, int]) -> Iterator[bytes]:
    """Yield the bytes of `value`. `ancestors` maps each enclosing object's id to its depth, which encodes a cycle."""
    content = ancestors[id(value)] if id(value) in ancestors else _get_content(value)
    yield type(value).__qualname__.encode()
    if isinstance(content, list):
        yield b"%d" % len(content)
        for child in content:
            yield from _serialize(child, ancestors | {id(value): len(ancestors)})
    else:
        yield content if isinstance(content, bytes) else repr(content).encode()


def _get_content(value: object) -> object:
    """Return a list of the child objects that define `value`, or else its bytes, or a value whose repr defines it."""
    match value:
        case str() | bytes() | int() | float() | None:
            return value
        case Mapping():
            return list(value.items())
        case Set():
            return sorted(map(hash_object, value))
        case list() | tuple():
            return list(value)
        case np.ndarray():
            return [value.shape, value.tolist() if value.dtype == object else value.tobytes()]
        case pd.DataFrame() | pd.Series():
            return value.to_csv()
        case _ if hasattr(value, "detach"):  # A torch tensor, whose repr omits most values.
            return [value.detach().cpu().double().numpy()]
        case ModuleType():
            return value.__name__
        case type():
            return [value.__qualname__, *map(_get_class_attributes, value.__mro__)]
        case FunctionType():
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            referenced = map(value.__globals__.get, value.__code__.co_names)
            constants = [constant for constant in referenced if isinstance(constant, str | int | float)]
            return [value.__code__, value.__defaults__, value.__kwdefaults__, cells, constants]
        case staticmethod() | classmethod():
            return [value.__func__]
        case CodeType():
            return [value.co_code, value.co_consts, value.co_names]
        case MethodType():
            return [value.__func__, value.__self__]
        case partial():
            return [value.func, value.args, value.keywords]
        case property():
            return [value.fget]
    state = object.__getstate__(value) if hasattr(value, "__dict__") or hasattr(value, "__slots__") else None
    return [type(value), state] if state is not None or hasattr(value, "__dict__") else value


def _get_class_attributes(cls: type) -> dict[str, object]:
    """Return the methods and constants of a user's class. A library's version already identifies its classes."""
    if cls.__module__.partition(".")[0] in ("builtins", "evenhand", "torch", "transformers", "pydantic", "pathlib"):
        return {}
    return {name: value for name, value in vars(cls).items() if not name.startswith(_GENERATED_PREFIXES)}
