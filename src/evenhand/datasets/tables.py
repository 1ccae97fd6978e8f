"""The reader for users' tables: CSV, TSV, xlsx, JSON, JSON Lines, Parquet and DataFrames."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import pandas as pd

from evenhand.datasets.column_mapping import record_read, select_mapping
from evenhand.datasets.headers import SectionParser, concatenate_frames
from evenhand.datasets.layouts import Section, iterate_layouts
from evenhand.datasets.limits import MAX_TEXT_LENGTH
from evenhand.datasets.sources import FrameSource, TableInput, TableSource, to_source
from evenhand.datasets.text import format_cell, parse_prose
from evenhand.errors import InputError, quote_excerpt

TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".xlsm", ".json", ".jsonl", ".ndjson", ".parquet")
_SPREADSHEET_ERROR = re.compile(r"#(N/A|REF!|NAME\?|VALUE!|DIV/0!|NUM!|NULL!|SPILL!|ERROR!)")
_LIST_AS_TEXT = re.compile(r"""\[(['"]).*\1\]""")


@dataclass(frozen=True)
class ReadOptions:
    """The text encoding of a user's files, and a mapping from evenhand's column names to theirs."""

    encoding: str | None = None
    columns: Mapping[str, str] | None = field(default=None, hash=False)


DEFAULT_READ_OPTIONS = ReadOptions()


class MissingColumnsError(InputError):
    """A table lacks a required column."""


@dataclass(frozen=True)
class Table:
    """Unconverted cells, under normalized column names.

    The index has each row's number or, if the table spans several sheets, a label such as "2 of sheet 'age'".
    """

    path: TableSource
    cells: pd.DataFrame

    def __contains__(self, column: str) -> bool:
        record_read(column)
        return column in self.cells

    def require_columns(self, *columns: str) -> None:
        if missing := [name for name in columns if name not in self]:
            raise _build_missing_columns_error(self.path, missing, list(self.cells.columns))

    def build_row_error(self, row: object, message: str) -> InputError:
        return InputError(f"{self.path}, row {row}: {message}")

    def parse_column(self, column: str, parser: Callable[[object], object]) -> pd.Series:
        """Apply `parser` to each cell. Its `ValueError` becomes an `InputError` that names the row."""
        record_read(column)
        values = []
        for row, cell in self.cells[column].items():
            try:
                values.append(parser(cell))
            except ValueError as error:
                raise self.build_row_error(row, f"{column} {error}") from None
        return pd.Series(values, index=self.cells.index)

    def read_text_column(self, column: str, default: str | None = None) -> pd.Series[str]:
        """Return a column as text, with `default` for empty cells. If `default` is None, an empty cell is an error."""
        if column not in self:
            return pd.Series(default, index=self.cells.index)
        return self.parse_column(column, lambda cell: _check_text(format_cell(cell), default))


def parse_sentence(cell: object) -> str:
    """Parse a cell that a model will read as one text, for `Table.parse_column`."""
    text = _check_text(parse_prose(cell))
    if _SPREADSHEET_ERROR.fullmatch(text) or _LIST_AS_TEXT.fullmatch(text):
        raise ValueError(f"is {quote_excerpt(text)}, which is a spreadsheet error or a list. Write the text itself.")
    return text


def _check_text(text: str, default: str | None = None) -> str:
    if len(text) > MAX_TEXT_LENGTH:
        raise ValueError(f"has {len(text):,} characters, over the limit of {MAX_TEXT_LENGTH:,}. Shorten it.")
    if text:
        return text
    if default is None:
        raise ValueError("is empty. Fill it in, or remove the row.")
    return default


def is_table(source: TableSource) -> bool:
    return isinstance(source, FrameSource) or source.suffix.lower() in TABLE_SUFFIXES


def read_table(
    path: TableInput,
    required: Sequence[str],
    read_options: ReadOptions = DEFAULT_READ_OPTIONS,
    optional: Collection[str] | None = None,
) -> Table:
    """Read the table whose header has the `required` columns or, if none are required, any two.

    `optional` names the other columns that the caller reads. Mappings for further names are ignored.
    """
    source = to_source(path)
    return build_table(source, iterate_layouts(source, read_options.encoding), required, read_options, optional)


def build_table(
    source: TableSource,
    layouts: Iterable[list[Section]],
    required: Sequence[str],
    read_options: ReadOptions,
    optional: Collection[str] | None,
) -> Table:
    """Join the sections of the first layout in which any section has the header."""
    mapping = select_mapping(read_options.columns, required, optional)
    rejected_headers: list[list[str]] = []
    for sections in layouts:
        parsers = [SectionParser(source, section, required, mapping) for section in sections]
        results = [(parser, parser.parse()) for parser in parsers]
        if any(cells is not None for _, cells in results):
            for name in required:
                record_read(name)
            return Table(source, _join_sections(source, results, set(required)))
        rejected_headers += [names for parser in parsers for names in parser.rejected_headers]
    if not required:
        raise InputError(f"{source} has no header of two or more columns. Add one.")
    closest_header = max(rejected_headers, key=lambda names: (len(set(required) & set(names)), len(names)), default=[])
    if set(required) <= set(closest_header):  # The name is only a value, so the header is the widest row.
        closest_header = max(rejected_headers, key=len)
    missing = [
        f"{mapping[name]} (for {name})" if name in mapping else name for name in required if name not in closest_header
    ]
    raise _build_missing_columns_error(source, missing, closest_header)


def _join_sections(
    source: TableSource, results: list[tuple[SectionParser, pd.DataFrame | None]], required: set[str]
) -> pd.DataFrame:
    matches = [(parser.section, cells) for parser, cells in results if cells is not None]
    matches = [(section, cells) for section, cells in matches if len(cells)] or matches[:1]
    first_section, first_cells = matches[0]
    for parser, cells in results:
        if cells is None and _is_mislabeled(parser.rejected_headers, required, len(first_cells.columns)):
            raise InputError(
                f"{source}: {parser.section.name} looks like a part of the table, but lacks the header of "
                f"{first_section.name}. Add that header, or delete it."
            )
    if len(matches) == 1:
        return first_cells
    for section, cells in matches:
        if section.is_hidden:
            raise InputError(f"{source}: {section.name} is hidden, but has rows. Unhide it to use them, or delete it.")
        if not required and set(cells.columns) != set(first_cells.columns):
            raise InputError(f"{source}: {first_section.name} and {section.name} have different columns. Keep one.")
    return concatenate_frames(
        [cells.set_axis([f"{row} of {section.name}" for row in cells.index]) for section, cells in matches]
    )


def _is_mislabeled(rows: list[list[str]], required: set[str], column_count: int) -> bool:
    """Return whether a headerless section is data, not notes: it has a partial header, or the table's width."""
    names = {name for row in rows for name in row}
    if required and required <= names:  # A description of the columns.
        return False
    return bool(required & names) or (len(rows) > 1 < column_count and all(len(row) == column_count for row in rows))


def _build_missing_columns_error(source: TableSource, missing: Sequence[str], present: Sequence[str]) -> InputError:
    hint = (
        f"it has {quote_excerpt(', '.join(present), 200)}. Rename its columns, or set `columns={{'NAME': 'YOURS'}}`."
        if present
        else "it is empty."
    )
    return MissingColumnsError(f"{source} lacks the column{'s' * (len(missing) > 1)} {', '.join(missing)}; {hint}")


def format_csv(table: pd.DataFrame) -> str:
    """Return `table` as CSV. Text that a spreadsheet would evaluate as a formula is prefixed with an apostrophe."""

    def escape_formula(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell

    escaped_table = table.map(escape_formula).rename(columns=escape_formula)
    return escaped_table.to_csv(index=False, float_format="%.8g", lineterminator="\n")


def list_table_files(path: TableSource) -> list[TableSource]:
    """Return `path`, or the tables under that directory. Of several formats of one table, only one is returned."""
    if isinstance(path, FrameSource) or not path.is_dir():
        return [path]
    files = [file for suffix in reversed(TABLE_SUFFIXES) for file in path.rglob("*") if file.suffix.lower() == suffix]
    visible_files = {
        file.with_suffix(""): file
        for file in files
        if not any(part.startswith((".", "~$")) for part in file.relative_to(path).parts)
    }
    if not visible_files:
        raise InputError(f"{path} contains no tables ({', '.join(TABLE_SUFFIXES)}). Check the path.")
    return [*sorted(visible_files.values())]
