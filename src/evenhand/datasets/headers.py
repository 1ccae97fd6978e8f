"""Find the header of a section, and assign the cells below it to columns."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice

import pandas as pd

from evenhand.datasets.column_mapping import apply_mapping, record_header
from evenhand.datasets.delimited import MalformedRow
from evenhand.datasets.layouts import SEPARATORS, Row, Section
from evenhand.datasets.limits import CELL_BYTES, check_row_count, check_unpacked_size
from evenhand.datasets.sources import TableSource
from evenhand.datasets.text import format_cell, normalize_name
from evenhand.errors import InputError

_MAX_HEADER_ROW = 30  # Titles and notes may precede the header.
_MAX_HEADER_CELL_LENGTH = 200
_CODE_FENCE = ["```"]  # The last row of a table that was pasted from Markdown.


@dataclass
class SectionParser:
    """Parses one section whose header has the `required` columns or, if none are required, any two."""

    source: TableSource
    section: Section
    required: Sequence[str]
    mapping: Mapping[str, str]
    rejected_headers: list[list[str]] = field(default_factory=list)  # The names in each row that is not the header.

    def parse(self) -> pd.DataFrame | None:
        """Return the cells, indexed by row number, or `None` if the section has no header."""
        rows = iter(self.section.rows)
        for row, cells in islice(rows, 1 if self.section.is_keyed else _MAX_HEADER_ROW):
            if not isinstance(cells, MalformedRow):
                names = self._get_names(cells)
                if len(cells) >= self.section.min_width and self._is_header(names):
                    return self._parse_body(row, cells, rows)
                self.rejected_headers.append(names)
        return None

    def _get_names(self, cells: Sequence[object]) -> list[str]:
        return [name for name, _ in apply_mapping(list(map(normalize_name, cells)), self.mapping)]

    def _is_header(self, names: list[str]) -> bool:
        if not self.required:
            return len(set(names)) > 1 and not any("," in name or name.startswith("#_") for name in names)
        # One required name, such as "text", may also be a value in a table whose header lacks it.
        previous_names = self.rejected_headers[-1] if self.rejected_headers else []
        is_value = len(self.required) == 1 and len(set(previous_names)) >= max(2, len(names))
        return set(self.required) <= set(names) and not is_value

    def _parse_body(self, header_row: int, header: Sequence[object], rows: Iterator[Row]) -> pd.DataFrame:
        """Return the cells below `header`. Concatenated exports repeat it, possibly with reordered columns."""
        frames: list[pd.DataFrame] = []
        body: dict[int, Sequence[object]] = {}
        for row, cells in rows:
            if isinstance(cells, MalformedRow):
                raise self._build_error(row, cells.message)
            if self._is_repeated_header(row, cells, header):
                if body and (any(self.rejected_headers) or len(body[max(body)]) < len(header)):
                    raise self._build_error(row, "this is a second header, and titles may precede it. Remove them.")
                frames.append(self._build_frame(header_row, header, body))
                header_row, header, body = row, cells, {}
            elif len(cells) > len(header) and any(map(format_cell, cells[len(header) :])):
                raise self._build_error(row, "there are more cells than headers. Quote text that has the separator.")
            elif any(map(format_cell, cells)) and cells != _CODE_FENCE:
                body[row] = cells
        return concatenate_frames([*frames, self._build_frame(header_row, header, body)])

    @cached_property
    def _header_keyword(self) -> str:
        """A substring of every header, so that most rows need no normalization."""
        first_name = self.required[0] if self.required else ""
        return self.mapping.get(first_name, first_name).partition("_")[0]

    def _is_repeated_header(self, row: int, cells: Sequence[object], header: Sequence[object]) -> bool:
        keyword = self._header_keyword
        texts = [cell for cell in cells if type(cell) is str and len(cell) < _MAX_HEADER_CELL_LENGTH]
        if keyword not in " ".join(texts).casefold():
            return False
        names, header_names = self._get_names(texts), self._get_names(header)
        if not self.required:  # In a word list, "male, female" is a row of words too.
            return names != header_names and sorted(names) == sorted(header_names)
        if len(cells) == 1 < len(header):
            resplit_names = self._get_names(re.split(f"[{SEPARATORS}]", texts[0].replace('"', "")) if texts else [])
            if len(resplit_names) > 1 and set(self.required) <= set(resplit_names):
                raise self._build_error(row, "this is a second header with another separator. Use one separator.")
        return set(self.required) <= set(names) and len(set(names) & set(header_names)) >= min(2, len(header_names))

    def _build_frame(
        self, header_row: int, header: Sequence[object], body: dict[int, Sequence[object]]
    ) -> pd.DataFrame:
        file_columns = list(map(normalize_name, header))
        if not file_columns[0] and any(format_cell(cells[0]) for cells in body.values()):
            file_columns[0] = "unnamed:_0"  # A DataFrame's index, under the name that `read_csv` gives it.
        columns = apply_mapping(file_columns, self.mapping)
        for name, count in Counter(name for name, _ in columns).items():
            if count > 1:
                raise self._build_error(header_row, f"two columns are named {name}. Rename one.")
        record_header(file_columns, self.mapping)
        check_row_count(self.source, len(body))
        check_unpacked_size(self.source, CELL_BYTES * len(columns) * len(body))
        rows = [[cells[index] if index < len(cells) else None for _, index in columns] for cells in body.values()]
        return pd.DataFrame(rows, index=list(body), columns=[name for name, _ in columns], dtype=object)

    def _build_error(self, row: int, message: str) -> InputError:
        return InputError(f"{self.source}, row {row}{self.section.name and ' of '}{self.section.name}: {message}")


def concatenate_frames(frames: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Stack `frames`, with `None` in the columns that some of them lack."""
    if len(frames) == 1:
        return frames[0]
    combined = pd.concat(frames).astype(object)
    return combined.where(combined.notna(), None)
