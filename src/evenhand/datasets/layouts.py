"""Read the raw rows of each table format. The header is located afterwards."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from evenhand.datasets.delimited import MalformedRow, parse_delimited
from evenhand.datasets.json_files import parse_json_values
from evenhand.datasets.limits import CELL_BYTES, check_file, check_row_count, check_unpacked_size
from evenhand.datasets.parquet import read_parquet
from evenhand.datasets.sources import FrameSource, TableSource
from evenhand.datasets.text import read_text
from evenhand.datasets.xlsx import read_sheets
from evenhand.errors import InputError

SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\x1f"  # For a file with one column, whose commas are text.
_SURROGATE = re.compile("[\ud800-\udfff]")

type Row = tuple[int, Sequence[object] | MalformedRow]


@dataclass(frozen=True)
class Section:
    """Rows that may contain a table: a sheet, a list in a JSON file, or a whole file."""

    rows: Iterable[Row]
    name: str = ""  # For messages, as in "sheet 'age'".
    is_keyed: bool = False  # Whether the first row is known to be the header.
    is_hidden: bool = False
    min_width: int = 1  # A header with fewer cells shows that the separator is wrong.


def iterate_layouts(source: TableSource, encoding: str | None) -> Iterator[list[Section]]:
    """Yield each candidate layout of `source`, most likely first."""
    if isinstance(source, FrameSource):
        yield [_convert_frame(source.frame)]
        return
    check_file(source)
    match source.suffix.lower():
        case ".xlsx" | ".xlsm":
            yield [Section(rows, f"sheet {title!r}", is_hidden=hidden) for title, hidden, rows in read_sheets(source)]
        case ".parquet":
            yield [convert_records(source, enumerate(read_parquet(source), 1))]
        case ".json" | ".jsonl" | ".ndjson":
            yield from _iterate_json_layouts(source, list(parse_json_values(_read_lines(source, encoding), source)))
        case _:
            text = _read_lines(source, encoding)
            for separator in SEPARATORS:
                yield [Section(parse_delimited(text, separator), min_width=2)]
            yield [Section(parse_delimited(text, _NO_SEPARATOR))]


def convert_records(source: TableSource, records: Iterable[tuple[int, object]], name: str = "") -> Section:
    """Return a section whose header is the union of the records' keys."""
    records = list(records)
    check_row_count(source, len(records))
    if len(dict(records)) < len(records):  # Several records share a line, so number them by position.
        records = list(enumerate((record for _, record in records), 1))
    records_by_row = {row: _require_dict(source, row, record) for row, record in records}
    keys = list(dict.fromkeys(key for record in records_by_row.values() for key in record))
    check_unpacked_size(source, CELL_BYTES * len(keys) * len(records))
    rows = ((row, list(map(record.get, keys))) for row, record in records_by_row.items())
    return Section([(0, keys), *rows], name, is_keyed=True)


def _require_dict(source: TableSource, row: int, record: object) -> dict[str, object]:
    if not isinstance(record, dict):
        raise InputError(f"{source}, row {row}: expected an object with named fields.")
    return record


def _read_lines(path: Path, encoding: str | None) -> str:
    text = read_text(path, encoding)
    check_row_count(path, text.count("\n") - 1)
    return text


def _iterate_json_layouts(path: Path, values: list[tuple[int, object]]) -> Iterator[list[Section]]:
    match values:
        case [(_, dict(columns))] if _is_columnar(columns):  # As `DataFrame.to_json` and `to_dict("list")` write.
            yield [_convert_frame(pd.DataFrame(columns, dtype=object).reset_index(drop=True))]
    if any(isinstance(value, list) for _, value in values):
        records = (record for _, value in values for record in (value if isinstance(value, list) else [value]))
        yield [convert_records(path, enumerate(records, 1))]
        return
    records_layout = [convert_records(path, values)]
    if len(values) > 1:
        yield records_layout
    record_lists: dict[str, list[object]] = {}
    for row, document in values:
        for key, value in _require_dict(path, row, document).items():
            if isinstance(value, list) and any(isinstance(record, dict) for record in value):
                record_lists.setdefault(key, []).extend(value)
    yield [convert_records(path, enumerate(records, 1), f"list {key!r}") for key, records in record_lists.items()]
    if len(values) == 1:
        yield records_layout


def _is_columnar(document: dict[str, object]) -> bool:
    """Return whether all values are lists of one length, or dicts with the same row numbers as keys."""
    first_column = next(iter(document.values()), None)
    if isinstance(first_column, list):
        return all(isinstance(column, list) and len(column) == len(first_column) for column in document.values())
    if not (isinstance(first_column, dict) and all(map(str.isdigit, first_column))):
        return False
    return all(isinstance(column, dict) and column.keys() == first_column.keys() for column in document.values())


def _convert_frame(frame: pd.DataFrame) -> Section:
    """Return the rows of `frame`. The named levels of its index become columns."""
    index_names = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(index_names) if index_names else frame
    rows = ([_to_builtin(cell) for cell in cells] for cells in frame.itertuples(index=False, name=None))
    return Section([(0, list(frame.columns)), *enumerate(rows, 1)], is_keyed=True)


def _to_builtin(cell: object) -> object:
    """Return a DataFrame's cell as the value that the same cell has in a JSON file."""
    match cell:
        case str():
            return _SURROGATE.sub("\ufffd", cell)
        case np.ndarray() | np.generic():
            return _to_builtin(cell.tolist())
        case list() | tuple():
            return [_to_builtin(element) for element in cell]
        case dict():
            return {key: _to_builtin(value) for key, value in cell.items()}
    return None if pd.isna(cell) is True else cell
