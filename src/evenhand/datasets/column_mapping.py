"""Apply the `columns` option to a header, and verify that each of its entries had an effect."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from evenhand.datasets.text import normalize_name
from evenhand.errors import InputError, quote_excerpt

# No question file has these columns, so a mapping for one must not rename a column of the questions in the same run.
_NON_QUESTION_COLUMNS = {
    *("sent_more", "sent_less", "bias_type", "sentences", "stereotype", "anti_stereotype", "unrelated"),
    *("prompt", "group", "kind", "text", "prediction"),
}


@dataclass
class _Usage:
    file_columns: dict[str, None] = field(default_factory=dict)  # An ordered set.
    applied_names: set[str] = field(default_factory=set)
    read_names: set[str] = field(default_factory=set)


_USAGE: ContextVar[_Usage | None] = ContextVar("column_mapping_usage", default=None)


def select_mapping(
    columns: Mapping[str, str] | None, required: Collection[str], optional: Collection[str] | None
) -> dict[str, str]:
    """Return the normalized entries that apply to one reader. `optional=None` allows any column of a question file."""
    entries = ((normalize_name(name), normalize_name(file_column)) for name, file_column in (columns or {}).items())
    return {
        name: file_column
        for name, file_column in entries
        if name in required or (name not in _NON_QUESTION_COLUMNS if optional is None else name in optional)
    }


def apply_mapping(header: list[str], mapping: Mapping[str, str]) -> list[tuple[str, int]]:
    """Return each column's name and index. A mapped column replaces one that already has its new name."""
    mapped = [(name, index) for index, column in enumerate(header) for name in mapping if mapping[name] == column != ""]
    replaced = {"", *mapping.values(), *(name for name, _ in mapped)}
    unmapped = [(name, index) for index, name in enumerate(header) if name not in replaced]
    return sorted(mapped + unmapped, key=lambda column: column[1])


def record_header(header: list[str], mapping: Mapping[str, str]) -> None:
    if usage := _USAGE.get():
        usage.file_columns |= dict.fromkeys(filter(None, header))
        usage.applied_names |= {name for name, file_column in mapping.items() if file_column in header}


def record_read(name: str) -> None:
    if usage := _USAGE.get():
        usage.read_names.add(name)


@contextmanager
def require_mappings_used(columns: Mapping[str, str] | None) -> Iterator[None]:
    """Raise `InputError` on exit unless each mapping in `columns` supplied a column that was read inside the block."""
    usage = _USAGE.get() or _Usage()  # Reads inside a nested block count for the outer block too.
    with _USAGE.set(usage):
        yield
    for name, file_column in (columns or {}).items():
        option = f"`columns={ {name: file_column}!r}`"
        if normalize_name(file_column) not in usage.file_columns:
            available = quote_excerpt(", ".join(usage.file_columns), 200)
            raise InputError(
                f"{option}: no input table has the column {file_column!r}. "
                + (f"They have {available}." if usage.file_columns else "Mappings do not apply to built-in data.")
            )
        if normalize_name(name) not in usage.applied_names & usage.read_names:
            raise InputError(
                f"{option}: no column named {name!r} is read from that table. "
                "Write evenhand's name first and yours second, and check the spelling."
            )
