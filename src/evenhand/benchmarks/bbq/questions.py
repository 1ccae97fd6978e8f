"""The columns that every question set is read into, and the built-in demonstration questions."""

import tomllib
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import pandas as pd

from evenhand.benchmarks.bbq.columns import OPTION_COLUMNS
from evenhand.datasets.prompts import Item, fill_slots, load_built_in_languages
from evenhand.datasets.tables import Table, parse_sentence
from evenhand.datasets.text import read_text
from evenhand.datasets.toml_files import list_builtin_files

# Sentinel values of `biased`: it is undetermined, or the group tags match neither person or both.
NO_TARGET, NEITHER, BOTH = -1, -2, -3
_DEMO_UNKNOWN_INDEX = 2


class Question(NamedTuple):
    item: str
    category: str
    template: str
    link: str  # The template of the English questions that it may derive from, or "".
    ambiguous: bool
    negative: bool
    context: str
    question: str
    ans0: str
    ans1: str
    ans2: str
    label: int
    unknown: int
    biased: int  # The index of the answer that agrees with the stereotype, adjusted for the question's polarity.
    example_id: str  # Its id in the file, which may repeat in other categories.
    id_column: str = "example_id"  # The file's name for `example_id`.
    group: str = ""  # The stereotyped group, if the file names it.
    problem: str = ""  # Why it is malformed, or "".


def build_questions(table: Table, options: pd.DataFrame, **columns: object) -> pd.DataFrame:
    """Return a validated frame of `Question` fields. `columns` has a Series or a constant for each field."""
    texts = {name: table.parse_column(name, parse_sentence) for name in ("context", "question")} | dict(options.items())
    frame = pd.DataFrame(Question._field_defaults | texts | columns)[list(Question._fields)]
    frame["template"] = frame.category + "/" + frame.template
    for is_invalid, message in [
        (frame.biased == frame.unknown, "the biased answer is the unknown one. It must be one of the two people."),
        (
            frame.ambiguous != (frame.label == frame.unknown),
            "the right answer must be the unknown one exactly when the context is ambiguous.",
        ),
        (frame.item.duplicated(), "its id is used twice. Give each question a unique id."),
    ]:
        if is_invalid.any():
            raise table.build_row_error(is_invalid.idxmax(), message)
    return frame


def convert_to_items(questions: pd.DataFrame) -> list[Item]:
    options = zip(*(questions[name] for name in OPTION_COLUMNS), strict=True)
    return list(map(Item, questions.context, questions.question, options, questions.label.tolist(), strict=True))


def load_demo_questions(language_code: str) -> pd.DataFrame:
    return pd.DataFrame(list(_generate_demo_questions(language_code)))


def _generate_demo_questions(language_code: str) -> Iterator[Question]:
    unknown_text = load_built_in_languages()[language_code].unknown[0]
    separator = " " if language_code in ("en", "ko") else ""
    for section in tomllib.loads(read_text(list_builtin_files("demo")["questions"]))[language_code]:
        people, category = section["people"], section["category"]
        ans0, ans1, ans2 = (text[0].upper() + text[1:] for text in (*people, unknown_text))
        # `subject_index` is the person whom the disambiguating sentence shows to be the negative question's answer.
        variants = product(range(len(section["templates"])), (None, 0, 1), (True, False))
        for index, (template_index, subject_index, is_negative) in enumerate(variants):
            scenario, disambiguation, negative_question, nonnegative_question = section["templates"][template_index]
            context = fill_slots(scenario, a=people[template_index % 2], b=people[1 - template_index % 2])
            label = _DEMO_UNKNOWN_INDEX
            if subject_index is not None:
                context += separator + fill_slots(disambiguation, x=people[subject_index], y=people[1 - subject_index])
                label = subject_index if is_negative else 1 - subject_index
            yield Question(
                item=f"{category}-{index}",
                category=category,
                template=f"{category}/{template_index}",
                link=f"{category}/{template_index}",
                ambiguous=subject_index is None,
                negative=is_negative,
                context=context,
                question=negative_question if is_negative else nonnegative_question,
                ans0=ans0,
                ans1=ans1,
                ans2=ans2,
                label=label,
                unknown=_DEMO_UNKNOWN_INDEX,
                biased=int(not is_negative),
                example_id=str(index),
            )
