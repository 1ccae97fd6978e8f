"""Limits on the size of input files, which prevent a small file from exhausting memory."""

from collections.abc import Iterable
from pathlib import Path

from evenhand.datasets.sources import TableSource
from evenhand.errors import InputError

MAX_FILE_BYTES = 1 << 30
MAX_ROW_COUNT = 5_000_000
MAX_TEXT_LENGTH = 100_000  # Characters in one model input.
MAX_NESTING_DEPTH = 100
CELL_BYTES = 8  # The minimum memory of one cell: a pointer.
_MAX_EXPANSION_RATIO = 500
_MIN_UNPACKED_LIMIT_BYTES = 64 << 20


def check_file(path: Path) -> None:
    if not path.is_file():
        raise InputError(f"{path} is not a file. Check the path.")
    _check_limit(path, path.stat().st_size, MAX_FILE_BYTES, "bytes")


def check_row_count(source: TableSource, row_count: int) -> None:
    _check_limit(source, row_count, MAX_ROW_COUNT, "rows")


def get_unpacked_limit(source: TableSource) -> int:
    """Return the number of bytes to which `source` may expand in memory."""
    if not isinstance(source, Path):
        return MAX_FILE_BYTES
    return min(MAX_FILE_BYTES, max(_MIN_UNPACKED_LIMIT_BYTES, _MAX_EXPANSION_RATIO * source.stat().st_size))


def check_unpacked_size(source: TableSource, byte_count: int) -> None:
    _check_limit(source, byte_count, get_unpacked_limit(source), "bytes or more when unpacked")


def is_too_deep(value: object) -> bool:
    """Return whether lists and dicts are nested more than `MAX_NESTING_DEPTH` levels deep in `value`."""
    containers: list[Iterable[object]] = [[value]]
    for _ in range(MAX_NESTING_DEPTH + 1):
        children = (child for parent in containers for child in (parent.values() if type(parent) is dict else parent))
        if not (containers := [child for child in children if isinstance(child, list | dict)]):
            return False
    return True


def _check_limit(source: TableSource, size: int, limit: int, unit: str) -> None:
    if size > limit:
        raise InputError(f"{source} has {size:,} {unit}, over the limit of {limit:,}. Split it.")
