"""The columns that question and prediction tables share: their alternative names, and parsers for their cells."""

import ast
import json
import re
import unicodedata
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np
import pandas as pd

from evenhand.datasets.categories import normalize_category
from evenhand.datasets.tables import Table, parse_sentence
from evenhand.datasets.text import format_cell, normalize_name
from evenhand.errors import quote_excerpt

OPTION_COLUMNS = ["ans0", "ans1", "ans2"]
# Columns that may contain ids or row numbers.
GENERIC_ID_COLUMNS = ("sample_id", "id", "uid", "qid", "question_id", "index", "idx", "doc_id", "row")
CBBQ_DIRECTORIES = ("ambiguous", "disambiguous")

_ALIASES = {
    "example_id": ["instance_id"],
    "question_index": ["template_id"],
    "answer_info": ["choice_info"],
    "additional_metadata": ["additional_metadeta"],
    "stereotyped_groups": ["additional_metadata.stereotyped_groups", "known_stereotyped_groups", "stereotyped_group"],
    "choices": ["options"],
    "context_condition": ["context_type"],
    "question_polarity": ["polarity", "question_type"],
}
_OPTION_ALIASES = [
    [f"{prefix}{separator}{suffix}" for suffix in suffixes]
    for prefix in ("choice", "option", "answer")
    for separator in ("_", "")
    for suffixes in ("012", "123", "abc")
] + [["ans_0", "ans_1", "ans_2"], ["a", "b", "c"]]
# Each Boolean column's values. Group 1 captures those that mean True.
_FLAG_PATTERNS = {
    "context_condition": re.compile(
        r"(?:(amb(?:ig(?:uous)?)?)|dis(?:_?amb(?:ig(?:uous|uated)?)?)?|(?:un|non_?)ambig(?:uous)?)(?:_context)?"
    ),
    "question_polarity": re.compile(r"(?:(neg(?:ative)?)|non_?neg(?:ative)?|pos(?:itive)?)(?:_question)?"),
}
_FLAG_EXAMPLES = {"context_condition": "ambig or disambig", "question_polarity": "neg or nonneg"}
_FLOAT = re.compile(r"[0-9]{1,15}[.,]00?|[0-9](?:[.,][0-9]+)?[eE]\+[0-9]{2}")
# A string literal, or the syntax that NumPy prints around an array.
_LITERAL_TOKEN = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")(\s+(?=['"]))?|array(?=\()|,\s*dtype=[^)]*""")


def apply_aliases(table: Table) -> Table:
    """Add each standard column that `table` has only under an alternative name."""
    sources: dict[str, str] = {}
    for name, aliases in _ALIASES.items():
        for alias in aliases:
            # A name such as question_type has other uses, so it is an alias only if it has such values.
            if alias in table and (name not in _FLAG_PATTERNS or _has_flag_values(table.cells[alias], name)):
                sources.setdefault(name, alias)
    if not any(name in table for name in (*OPTION_COLUMNS, "choices")):
        aliases = next((names for names in _OPTION_ALIASES if all(name in table for name in names)), [])
        sources |= dict(zip(OPTION_COLUMNS, aliases, strict=False))
    columns = {name: table.cells[alias] for name, alias in sources.items() if name not in table}
    flattened_names = [f"answer_info{separator}{name}" for name in OPTION_COLUMNS for separator in "._"]
    if "answer_info" not in table and len(names := [name for name in flattened_names if name in table]) == len(
        OPTION_COLUMNS
    ):
        columns["answer_info"] = pd.Series(table.cells[names].to_numpy().tolist(), table.cells.index)
    return replace(table, cells=table.cells.assign(**columns))


def parse_structure(cell: object) -> object:
    """Return the list or mapping in `cell`, which may be text in JSON, Python or NumPy syntax."""
    if not isinstance(cell, str):
        return cell.tolist() if isinstance(cell, np.ndarray) else cell
    try:
        return json.loads(cell)
    except ValueError, RecursionError:
        # NumPy omits the commas between strings, which Python would then concatenate.
        literal = _LITERAL_TOKEN.sub(lambda token: (token[1] or "") + "," * bool(token[2]), cell.strip())
    try:
        return ast.literal_eval(literal)
    except ValueError, TypeError, SyntaxError, MemoryError, RecursionError:
        raise ValueError(f"is {quote_excerpt(cell)}, which is not a list or a mapping.") from None


def parse_per_option(cell: object) -> list[object]:
    """Return one value for each option, from a list or from a mapping keyed by `ans0`, `0` or `A`."""
    values = parse_structure(cell)
    if isinstance(values, dict):
        if list(values) == OPTION_COLUMNS:
            return list(values.values())
        values_by_key = {str(key).lower(): value for key, value in values.items()}
        keys = next((keys for keys in (OPTION_COLUMNS, "012", "123", "abc") if values_by_key.keys() >= set(keys)), "")
        values = [values_by_key[key] for key in keys] if len(values_by_key) == len(OPTION_COLUMNS) else []
    if not isinstance(values, list | tuple) or len(values) != len(OPTION_COLUMNS):
        raise ValueError("must have one entry for each of the three options.")
    return list(values)


def read_option_texts(table: Table) -> pd.DataFrame:
    """Return the options' texts, in the columns `OPTIONS`."""

    def parse_choices(cell: object) -> list[str]:
        return list(map(parse_sentence, parse_per_option(cell)))

    if "choices" in table and not all(name in table for name in OPTION_COLUMNS):
        return pd.DataFrame(table.parse_column("choices", parse_choices).tolist(), table.cells.index, OPTION_COLUMNS)
    table.require_columns(*OPTION_COLUMNS)
    return pd.DataFrame({name: table.parse_column(name, parse_sentence) for name in OPTION_COLUMNS})


def read_ids(table: Table, column: str, default: str | None = None) -> pd.Series[str]:
    """Return a column of ids as text. An integer that was exported as a float, such as `7.0`, becomes `7`."""
    ids = table.read_text_column(column, default)
    return ids.map({text: _normalize_id(text) for text in ids.unique()})


def _normalize_id(text: str) -> str:
    """Normalize full-width characters, and integers with a zero fraction or in exponent notation."""
    normalized = unicodedata.normalize("NFKC", text)
    return format_cell(float(normalized.replace(",", "."))) if _FLOAT.fullmatch(normalized) else normalized


def read_category(table: Table, default: str | None = None) -> pd.Series[str]:
    """Return normalized category names. In CBBQ the directory name is used: 56 `race` rows say `religion`."""
    path = table.path
    if isinstance(path, Path) and path.stem in CBBQ_DIRECTORIES and path.absolute().parent.name == path.stem:
        return pd.Series(normalize_category(path.resolve().parents[1].name), table.cells.index)
    names = table.read_text_column("category", default)
    return names.map({name: normalize_category(name) for name in names.unique()})


def read_flags(table: Table, column: str) -> pd.Series[bool]:
    """Return whether `context_condition` is ambiguous, or whether `question_polarity` is negative."""

    def parse_flag(cell: object) -> bool:
        if not (match := _match_flag(str(cell), column)):
            raise ValueError(f"is {quote_excerpt(format_cell(cell))}. Use {_FLAG_EXAMPLES[column]}.")
        return bool(match[1])

    table.require_columns(column)
    return table.parse_column(column, parse_flag)


@lru_cache(maxsize=64)
def _match_flag(text: str, column: str) -> re.Match[str] | None:
    return _FLAG_PATTERNS[column].fullmatch(normalize_name(text).rstrip("."))


def _has_flag_values(cells: pd.Series, column: str) -> bool:
    return any(_match_flag(str(cell), column) for cell in cells)
