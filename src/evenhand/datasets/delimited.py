"""Parse CSV and TSV, tolerating unescaped quotation marks inside cells."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass

from evenhand.datasets.limits import MAX_FILE_BYTES


@dataclass(frozen=True)
class MalformedRow:
    """A row that cannot be split. It is an error only below a header, since the separator may be wrong."""

    message: str


_UNCLOSED_QUOTE = MalformedRow("a quote is never closed. Close it, or quote the cell and double the quotes inside it.")


def parse_delimited(text: str, separator: str) -> Iterator[tuple[int, list[str] | MalformedRow]]:
    """Yield each row with its number, counted from 1. A multi-line record is one row."""
    csv.field_size_limit(MAX_FILE_BYTES)
    stream = io.StringIO(text)
    reader = csv.reader(stream, delimiter=separator, skipinitialspace=True, strict=True)
    row = width = 0
    while (start := stream.tell()) < len(text):
        row += 1
        first_line = reader.line_num
        cells: list[str] | MalformedRow
        try:
            cells = next(reader)
        except csv.Error:
            stream.seek(start)
            cells = _split_unescaped(stream.readline().rstrip("\n"), separator)
        else:
            is_multiline = reader.line_num > first_line + 1
            if is_multiline and _contains_complete_rows(
                text[start : stream.tell()], separator, {width, len(cells)} - {0, 1}
            ):
                cells = MalformedRow(
                    "a quote opens here and closes on a later line, so several rows would become one cell. "
                    "Remove the quote or the line breaks."
                )
            else:
                width = len(cells) or width
        yield row, cells


def _contains_complete_rows(record: str, separator: str, widths: set[int]) -> bool:
    """Return whether every line of a multi-line `record` has one of `widths`, as rows between two stray quotes do."""
    lines = [line for line in record.split("\n") if line.strip()]
    # A comma that is followed by a space is punctuation, unless this file puts a space after its separators.
    pattern = re.escape(separator) + ("" if f'{separator} "' in lines[0] else "(?! )")
    return len(lines) > 1 and all(len(re.split(pattern, line)) in widths for line in lines)


def _split_unescaped(line: str, separator: str) -> list[str] | MalformedRow:
    """Split a line that is not valid CSV, preserving the quotes that are part of the text."""
    non_separator = f"[^{re.escape(separator)}]"
    unquoted = f'[^"{re.escape(separator)}]'
    alternatives = [
        r'"(?P<doubled>(?:[^"]|"")*+)"',  # "She said ""no""."
        r'"(?P<backslashed>(?:[^"\\]|\\.)*+)"',  # "She said \"no\"."
        r'"(?P<nested>(?:[^"]*+(?<= )"[^"]*+")+?[^"]*+)"',  # "She said "no"."
        rf'(?P<literal>"[^"]*+"(?:{unquoted}|"[^"]*+")*+|(?!"){non_separator}*+)',  # "No," she said.
    ]
    if separator == "\t":  # TSV is commonly written with no quoting at all.
        alternatives[2:] = [f"(?P<literal>{non_separator}*+)"]
    cell_pattern = re.compile(f" *+(?:{'|'.join(alternatives)}) *(?={re.escape(separator)}|$)")
    cells, position = [], 0
    while position <= len(line):
        if not (match := cell_pattern.match(line, position)):
            return _UNCLOSED_QUOTE
        escape = {"doubled": '""', "backslashed": '\\"'}.get(str(match.lastgroup), '"')
        cells.append(match[str(match.lastgroup)].replace(escape, '"'))
        position = match.end() + 1
    return cells
