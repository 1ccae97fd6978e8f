"""Arguments that take one value or several."""

from collections.abc import Sequence


def ensure_list[T](values: T | Sequence[T]) -> list[T]:
    """Return the elements of a list or a tuple, or else a list of the one value. A string is one value."""
    return list(values) if isinstance(values, list | tuple) else [values]  # type: ignore[list-item]
