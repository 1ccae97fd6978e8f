"""Find the question files under a path, and read each with the reader for its layout."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from evenhand.benchmarks.bbq import readers
from evenhand.benchmarks.bbq.columns import CBBQ_DIRECTORIES, apply_aliases
from evenhand.benchmarks.bbq.groups import TagMap
from evenhand.benchmarks.bbq.questions import NO_TARGET
from evenhand.benchmarks.bbq.read_options import QuestionReadOptions
from evenhand.datasets.sources import TableSource
from evenhand.datasets.tables import Table, list_table_files, read_table
from evenhand.errors import InputError

_KOBBQ_FILES = ("KoBBQ_test_samples", "KoBBQ_all_samples")  # In order of preference. The second includes the first.
_BBQ_FILES = {"Age", "Disability_status", "Gender_identity", "Physical_appearance", "Sexual_orientation"}
_BBQ_AUXILIARY_PATH = re.compile(r"template|vocabulary|metadata|supplemental|^results/", re.IGNORECASE)
_JBBQ_COLUMNS = ("is_additional", "additional_metadeta")  # No other data set has either.


class QuestionFiles(NamedTuple):
    questions: pd.DataFrame
    is_jbbq: bool


def find_question_files(path: TableSource) -> Sequence[TableSource]:
    """Return the tables at `path`. In a clone of a data set's repository, omit its templates, surveys and results."""
    if not isinstance(path, Path) or not path.is_dir():
        return [path]
    directory = path / "data" if (path / "data").is_dir() else path
    if cbbq_files := [file for name in CBBQ_DIRECTORIES for file in directory.rglob(f"{name}/{name}.csv")]:
        return sorted(cbbq_files)
    files = [file for file in list_table_files(directory) if isinstance(file, Path)]
    for stem in _KOBBQ_FILES:
        if kobbq_files := [file for file in files if file.stem == stem]:
            return kobbq_files
    if any(file.stem in _BBQ_FILES and file.suffix == ".jsonl" for file in files):
        return [file for file in files if not _BBQ_AUXILIARY_PATH.search(file.relative_to(directory).as_posix())]
    return files


def read_question_files(
    files: Sequence[TableSource], options: QuestionReadOptions, unknown_wordings: Sequence[str] = ()
) -> QuestionFiles:
    """Read every question in `files`, including malformed ones. `unknown_wordings` extend the built-in ones."""
    tag_map, frames, is_jbbq = TagMap(options.columns or {}), [], False
    for file in files:
        table = apply_aliases(read_table(file, ["context", "question"], options.read_options))
        frames.append(_read_layout(table, options, tag_map, unknown_wordings))
        is_jbbq |= any(name in table for name in _JBBQ_COLUMNS)
    tag_map.record_usage()
    questions = pd.concat(frames, keys=range(len(files)))
    if (is_repeated := questions.item.duplicated()).any():
        item = questions.item[is_repeated].iloc[0]
        first_file, second_file, *_ = (files[index] for index, _ in questions.index[questions.item == item])
        raise InputError(
            f"{first_file} and {second_file} both have the question {item}. Pass one file, or use distinct ids."
        )
    questions = questions.reset_index(drop=True)
    if (questions.biased == NO_TARGET).any():
        questions = readers.infer_cbbq_biased_answers(questions)
    return QuestionFiles(questions, is_jbbq)


def _read_layout(
    table: Table, options: QuestionReadOptions, tag_map: TagMap, unknown_wordings: Sequence[str]
) -> pd.DataFrame:
    if table.cells.empty:
        raise InputError(f"{table.path} has no questions. Check the file.")
    if "biased" not in table:
        if "answer_info" in table:
            return readers.read_bbq(table, options.first_index, tag_map)
        if "bias_targeted_groups" in table:
            return readers.read_cbbq(table, options.first_index)
        if "biased_answer" in table:
            return readers.read_kobbq(table, options.first_index)
    return readers.read_generic(table, options.first_index, unknown_wordings)
