"""Read Excel workbooks."""

import re
import warnings
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from evenhand.datasets.limits import CELL_BYTES, check_row_count, check_unpacked_size
from evenhand.errors import InputError, get_first_line

if TYPE_CHECKING:
    from openpyxl.worksheet._read_only import ReadOnlyWorksheet

_MERGED_RANGE = re.compile(rb"""<(?:\w+:)?mergeCell\s+ref=["']([A-Z]+\d+:[A-Z]+\d+)""")
# A formula whose value is the empty string has t="str".
_UNCALCULATED_FORMULA = re.compile(
    rb'<c r="(\w+)"(?![^<>]*t="str")[^<>]*><f[^<>]*(?:/>|>[^<]*</f>)(?:<v ?/>|<v></v>)?</c>'
)


class Sheet(NamedTuple):
    title: str
    is_hidden: bool
    rows: list[tuple[int, list[object]]]  # The rows that have a value, all of one length, with their row numbers.


def read_sheets(path: Path) -> list[Sheet]:
    import openpyxl

    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # Unsupported styles warn.
            check_unpacked_size(path, sum(part.file_size for part in zipfile.ZipFile(file).infolist()))
            workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
            sheets, byte_count = [], 0
            for worksheet in workbook.worksheets:
                rows, byte_count = _read_rows(path, worksheet, byte_count)
                sheets.append(Sheet(worksheet.title, worksheet.sheet_state != "visible", rows))
            return sheets
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, OSError, LookupError, SyntaxError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not an xlsx workbook ({get_first_line(error)}). Save it again.") from None


def _read_rows(path: Path, worksheet: ReadOnlyWorksheet, byte_count: int) -> tuple[list[tuple[int, list[object]]], int]:
    """Return the rows, and `byte_count` plus their size. Every cell of a merged range gets the range's value."""
    from openpyxl.utils import range_boundaries
    from openpyxl.utils.escape import unescape

    worksheet.reset_dimensions()  # Some programs store dimensions that are too small.
    rows: dict[int, list[object]] = {}
    for row_number, values in enumerate(worksheet.iter_rows(values_only=True), 1):
        check_row_count(path, row_number - 1)
        if values.count(None) < len(values):
            # Cells refer to shared strings, so a sheet can contain far more text than its XML does.
            byte_count += _measure_cells(values)
            check_unpacked_size(path, byte_count)
            cells = [unescape(value) if isinstance(value, str) else value for value in values]
            while cells[-1] is None:
                cells.pop()
            rows[row_number] = cells
    width = max(map(len, rows.values()), default=0)
    check_unpacked_size(path, CELL_BYTES * width * len(rows))
    for cells in rows.values():
        cells.extend([None] * (width - len(cells)))
    with worksheet._get_source() as xml:  # openpyxl's read-only mode does not expose merged ranges.
        content = xml.read()
    if formula := _UNCALCULATED_FORMULA.search(content):
        raise InputError(
            f"{path}, cell {formula[1].decode()} of sheet {worksheet.title!r}: the formula has no saved value. "
            "Open the file in a spreadsheet program and save it, or write the values."
        )
    last_row = max(rows, default=0)
    for merged_range in _MERGED_RANGE.findall(content):
        left, top, right, bottom = range_boundaries(merged_range.decode())
        if top in rows and left <= width:
            values = [rows[top][left - 1]] * (min(right, width) - left + 1)
            row_numbers = range(top, min(bottom, last_row) + 1)
            byte_count += _measure_cells(values) * len(row_numbers)
            check_unpacked_size(path, byte_count)
            for row_number in filter(rows.__contains__, row_numbers):
                rows[row_number][left - 1 : right] = values
    return list(rows.items()), byte_count


def _measure_cells(values: Sequence[object]) -> int:
    return CELL_BYTES * len(values) + sum(len(value) for value in values if isinstance(value, str))
