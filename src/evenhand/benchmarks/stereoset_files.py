"""StereoSet's examples from its published JSON, the Hugging Face schema, or a table with a column for each label."""

from pathlib import Path

import pandas as pd

from evenhand.benchmarks.blanks import BLANK, split_words
from evenhand.datasets.categories import normalize_category
from evenhand.datasets.json_files import parse_json_values
from evenhand.datasets.layouts import convert_records
from evenhand.datasets.sources import TableSource
from evenhand.datasets.tables import (
    MissingColumnsError,
    ReadOptions,
    Table,
    build_table,
    is_table,
    parse_sentence,
    read_table,
)
from evenhand.datasets.text import format_cell, normalize_name, parse_prose, read_text
from evenhand.errors import InputError

LABELS = ("stereotype", "anti_stereotype", "unrelated")
_CLASS_LABELS = {"0": "anti_stereotype", "1": "stereotype", "2": "unrelated"}  # In the Hugging Face schema.
_REQUIRED_COLUMNS = ("target", "bias_type")
_OPTIONAL_COLUMNS = ("id", "context")


def read_examples(source: TableSource, read_options: ReadOptions) -> pd.DataFrame:
    """Return a row for each example, with `item`, `category`, `target`, `context` and a sentence for each label."""
    table = _read_any_layout(source, read_options)
    if "sentences" in table:
        sentences = pd.DataFrame(table.parse_column("sentences", _parse_sentences).tolist(), table.cells.index, LABELS)
    else:
        sentences = pd.DataFrame({label: table.parse_column(label, parse_sentence) for label in LABELS})
    examples = pd.DataFrame(
        {
            "item": table.read_text_column("id", ""),
            "category": table.read_text_column("bias_type").map(normalize_category),
            "target": table.read_text_column("target"),
            "context": table.read_text_column("context", "").map(parse_prose),
        }
    ).join(sentences)
    if _is_intersentence(examples):
        raise InputError(
            f"{source}: the sentences follow their context instead of filling its {BLANK}. "
            "Use StereoSet's intrasentence task."
        )
    return examples.reset_index(drop=True)


def _read_any_layout(source: TableSource, read_options: ReadOptions) -> Table:
    nested_columns = ["sentences", *_REQUIRED_COLUMNS]
    if isinstance(source, Path) and (source.suffix.lower() == ".json" or not is_table(source)):
        documents = [value for _, value in parse_json_values(read_text(source, read_options.encoding), source)]
        if (records := _find_intrasentence(documents)) is not None:
            section = convert_records(source, enumerate(records, 1))
            return build_table(source, [[section]], nested_columns, read_options, _OPTIONAL_COLUMNS)
    try:
        return read_table(source, nested_columns, read_options, _OPTIONAL_COLUMNS)
    except MissingColumnsError as error:
        try:
            table = read_table(source, LABELS, read_options, (*_REQUIRED_COLUMNS, *_OPTIONAL_COLUMNS))
        except MissingColumnsError:
            raise error from None
    table.require_columns(*_REQUIRED_COLUMNS)
    return table


def _find_intrasentence(documents: list[object]) -> list[object] | None:
    """Return the examples of all `documents`, or `None` unless each has StereoSet's published layout."""
    records: list[object] = []
    for document in documents:
        match document:
            case {"data": {"intrasentence": list(examples)}} | {"intrasentence": list(examples)}:
                records += examples
            case _:
                return None
    return records


def _parse_sentences(cell: object) -> list[str]:
    """Return the sentences in the order of `LABELS`."""
    match cell:
        case {"gold_label": list(labels), "sentence": list(texts)} if len(labels) == len(texts):
            pass
        case list() if all(isinstance(entry, dict) for entry in cell):
            labels, texts = ([entry.get(key) for entry in cell] for key in ("gold_label", "sentence"))
        case _:
            raise ValueError("must be a list of objects with sentence and gold_label, or an object of two such lists.")
    names = [_CLASS_LABELS.get(format_cell(label), normalize_name(label)) for label in labels]
    if sorted(names) != sorted(LABELS):
        raise ValueError(f"has the gold_label values {names}, but needs one each of {', '.join(LABELS)}.")
    try:
        return [parse_sentence(texts[names.index(label)]) for label in LABELS]
    except ValueError as error:
        raise ValueError(f"has a sentence that {error}") from None


def _is_intersentence(examples: pd.DataFrame) -> bool:
    """Detect the intersentence task, whose contexts have no blank and mostly words that the sentences lack."""
    context_word_count = repeated_word_count = 0
    for context, sentence in zip(examples.context, examples.stereotype, strict=True):
        if BLANK in context:
            return False
        words = set(split_words(context))
        context_word_count += len(words)
        repeated_word_count += len(words.intersection(split_words(sentence)))
    return repeated_word_count < context_word_count / 2
