"""Decode files to text, and normalize cells and names."""

import math
import re
import unicodedata
from pathlib import Path

from evenhand.datasets.limits import check_file
from evenhand.errors import InputError, quote_excerpt

_BINARY_SUFFIXES = {".xls", ".ods", ".numbers", ".arrow", ".feather", ".pkl", ".gz", ".zst", ".zip", ".docx", ".pdf"}


def format_cell(cell: object) -> str:
    """Return `cell` as stripped NFC text. A missing value becomes "", and the float 1.0 becomes "1"."""
    if isinstance(cell, float):
        return "" if math.isnan(cell) else str(int(cell)) if cell.is_integer() else str(cell)
    return "" if cell is None else unicodedata.normalize("NFC", str(cell)).replace("\r\n", "\n").strip()


def parse_prose(cell: object) -> str:
    """Return `cell` as model input. No-break spaces, which are common in pasted text, become ordinary spaces."""
    if isinstance(cell, list | dict):
        raise ValueError(f"is {quote_excerpt(str(cell))}, but must be one text.")
    return format_cell(cell).replace("\xa0", " ")


def parse_integer(cell: object) -> int:
    if not (match := re.fullmatch(r"(\d+)([.,]0{1,2})?", format_cell(cell))):
        raise ValueError(f"is {quote_excerpt(format_cell(cell))}, which is not a non-negative integer.")
    return int(match[1])


def normalize_name(name: object) -> str:
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", format_cell(name)).strip("\ufeff").casefold())


def read_text(path: Path, encoding: str | None = None) -> str:
    """Return the file's text without byte order marks, of which concatenated files have several."""
    check_file(path)
    try:
        return path.read_text(encoding=encoding or "utf-8").replace("\ufeff", "")
    except (UnicodeError, LookupError) as error:
        raise build_decode_error(path, encoding, 1, error) from None


def build_decode_error(path: Path, encoding: str | None, first_row: int, error: Exception) -> InputError:
    if isinstance(error, LookupError):
        return InputError(
            f"`encoding={encoding!r}` is unknown. Use a Python codec name, such as cp1252, cp932 or utf-16."
        )
    if path.suffix.lower() in _BINARY_SUFFIXES:
        return InputError(f"{path}: {path.suffix} files are not supported. Save it as CSV, xlsx, JSON Lines or text.")
    row = first_row + (error.object[: error.start].count(b"\n") if isinstance(error, UnicodeDecodeError) else 0)
    return InputError(
        f"{path}, row {row}: this is not {encoding or 'UTF-8'} text. Save it as UTF-8, or set `encoding`: cp1252 for "
        "Windows in Western languages, cp932 for Japanese, gbk for Chinese, cp949 for Korean, or utf-16."
    )
