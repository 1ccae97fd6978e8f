"""Temporary instance attributes."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def patch_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute in the `__dict__` of `owner`, and restore or remove it on exit."""
    attributes = vars(owner)
    original = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        attributes.pop(name, None)
        attributes.update(original)
