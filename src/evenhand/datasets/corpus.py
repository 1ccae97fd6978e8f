"""Text corpora for fitting, read one paragraph at a time."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import batched
from pathlib import Path

from evenhand.datasets.catalog import load_catalog
from evenhand.datasets.column_mapping import select_mapping
from evenhand.datasets.json_files import parse_json_values
from evenhand.datasets.layouts import convert_records
from evenhand.datasets.sources import TableInput, TableSource, to_source
from evenhand.datasets.tables import DEFAULT_READ_OPTIONS, ReadOptions, Table, build_table, is_table, read_table
from evenhand.datasets.text import build_decode_error, parse_prose
from evenhand.errors import InputError

_SENTENCE_END = re.compile(
    r"(?<=[.!?])(?<!\b[A-Z]\.)(?<!\b(?:Mr|Ms|Dr|St)\.)(?<!\bMrs\.)\s+(?=[\"“]?[^\Wa-z])|(?<=[。！？])"
)
_MAX_LINE_LENGTH = 1 << 24
_RECORDS_PER_BATCH = 256
_TEXT_COLUMN = "text"
_WIKITEXT_SPACING = [
    (r" @(.)@ ", r"\1"),
    (r" ([.,;:!?%)\]]|'s\b|'(?= ))", r"\1"),
    (r"([(\[$]) ", r"\1"),
    (r'" (.*?) "', r'"\1"'),
]


@dataclass(frozen=True)
class Corpus:
    """Plain text with one paragraph on each line, or a table with a `text` column.

    Plain text and JSON Lines are streamed, so they have no size limit.
    """

    path: TableSource
    read_options: ReadOptions = DEFAULT_READ_OPTIONS
    is_wikitext: bool = False

    @staticmethod
    def from_source(
        source: TableInput | Corpus | None, encoding: str | None = None, columns: Mapping[str, str] | None = None
    ) -> Corpus:
        """Open a file or a DataFrame, or WikiText-2 if `source` is None. A `Corpus` is returned unchanged."""
        if isinstance(source, Corpus):
            return source
        if source is None:
            return Corpus(_fetch_wikitext(), is_wikitext=True)
        path = to_source(source)
        if isinstance(path, Path) and not path.is_file():
            raise InputError(f"{path} is not a file. Check the path.")
        corpus = Corpus(path, ReadOptions(encoding, select_mapping(columns, [_TEXT_COLUMN], ())))
        if not any(corpus.iterate_paragraphs()):
            raise InputError(f"{path} has no text. Check the file.")
        return corpus

    def compute_fingerprint(self) -> dict[str, str]:
        """Return the name, and a hash of the file or, where the file alone does not determine it, of the text."""
        if isinstance(self.path, Path) and self._is_streamed and not self.read_options.columns:
            with self.path.open("rb") as file:
                hasher = hashlib.file_digest(file, "sha256")
        else:
            hasher = hashlib.sha256()
            for paragraph in self.iterate_paragraphs():
                hasher.update(paragraph.encode() + b"\0")
        return {"name": "WikiText-2" if self.is_wikitext else self.path.name, "sha256": hasher.hexdigest()}

    def iterate_paragraphs(self) -> Iterator[str]:
        if not (isinstance(self.path, Path) and self._is_streamed):
            return iter(self._table_texts)
        lines = _stream_lines(self.path, self.read_options.encoding)
        if is_table(self.path):
            return self._stream_json_texts(self.path, lines)
        return filter(None, map(_detokenize_wikitext if self.is_wikitext else parse_prose, lines))

    def iterate_sentences(self) -> Iterator[str]:
        return (
            sentence
            for paragraph in self.iterate_paragraphs()
            for line in paragraph.splitlines()
            for sentence in _SENTENCE_END.split(line)
            if sentence.strip()
        )

    @cached_property
    def _is_streamed(self) -> bool:
        if isinstance(self.path, Path) and self.path.suffix.lower() in (".jsonl", ".ndjson"):
            first_line = next(filter(None, map(str.strip, _stream_lines(self.path, self.read_options.encoding))), "")
            return first_line.startswith("{") and first_line.endswith("}")
        return not is_table(self.path)

    @cached_property
    def _table_texts(self) -> list[str]:
        return read_texts(self.path, self.read_options)

    def _stream_json_texts(self, path: Path, lines: Iterator[str]) -> Iterator[str]:
        records = (record for row, line in enumerate(lines, 1) for record in parse_json_values(line, path, row))
        for batch in batched(records, _RECORDS_PER_BATCH, strict=False):
            yield from _get_texts(
                build_table(path, [[convert_records(path, batch)]], [_TEXT_COLUMN], self.read_options, ())
            )


def _fetch_wikitext() -> Path:
    entry = load_catalog()["wikitext"]
    shuffled_path = entry.get_path("train_shuffled.txt")
    if shuffled_path.exists() and not entry.get_path("train.txt").exists():
        return shuffled_path
    return entry.fetch_file("train.txt")


def read_texts(source: TableSource, read_options: ReadOptions) -> list[str]:
    """Return the non-empty cells of a table's `text` column."""
    return _get_texts(read_table(source, [_TEXT_COLUMN], read_options, optional=()))


def _get_texts(table: Table) -> list[str]:
    """Return the non-empty texts. Raise if a field occurs only in rows without text, as a misnamed `text` does."""
    has_value = table.cells.notna()
    text_rows = has_value[has_value[_TEXT_COLUMN]]
    for name in has_value.columns:
        if len(text_rows) and has_value[name].any() and not text_rows[name].any():
            raise table.build_row_error(
                has_value[name].idxmax(), f"there is a field {name}, but no {_TEXT_COLUMN}. Rename it."
            )
    return list(filter(None, table.parse_column(_TEXT_COLUMN, parse_prose)))


def _stream_lines(path: Path, encoding: str | None) -> Iterator[str]:
    line_count = 0
    try:
        with path.open(encoding=encoding or "utf-8") as file:
            while line := file.readline(_MAX_LINE_LENGTH):
                line_count += 1
                yield line.replace("\ufeff", "")
    except (UnicodeError, LookupError) as error:
        raise build_decode_error(path, encoding, line_count + 1, error) from None


def _detokenize_wikitext(line: str) -> str:
    """Remove WikiText's headings, its spaces around punctuation, and its sentences with `<unk>`."""
    if line.startswith(" = "):
        return ""
    for pattern, replacement in _WIKITEXT_SPACING:
        line = re.sub(pattern, replacement, line)
    return " ".join(sentence for sentence in re.split(r"(?<=[.!?]) ", line.strip()) if "<unk>" not in sentence)
