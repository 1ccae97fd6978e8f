"""One reader for each layout of question file. The layouts differ in how they mark the biased and unknown answers."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from evenhand.benchmarks.bbq.choices import read_labels
from evenhand.benchmarks.bbq.columns import (
    GENERIC_ID_COLUMNS,
    OPTION_COLUMNS,
    read_category,
    read_flags,
    read_ids,
    read_option_texts,
)
from evenhand.benchmarks.bbq.grammar import list_unknown_texts
from evenhand.benchmarks.bbq.groups import TagMap, find_targets, parse_groups
from evenhand.benchmarks.bbq.questions import BOTH, NEITHER, NO_TARGET, build_questions
from evenhand.benchmarks.bbq.replies import normalize_answer_text
from evenhand.benchmarks.bbq.templates import infer_templates
from evenhand.datasets.categories import normalize_category
from evenhand.datasets.tables import Table
from evenhand.datasets.text import format_cell

DEFAULT_CATEGORY = "questions"
_INDEX_SUM = sum(range(len(OPTION_COLUMNS)))  # Subtracting two options' indices from this gives the third's.
# KoBBQ's evaluation scripts append the number of a permutation of the options.
_KOBBQ_ID = (
    r"^(?P<category>\w+)-(?P<template>\d+)(?P<version>[a-d])-(?P<sample>\d+)"
    r"-(?P<context>amb|dis)-(?P<polarity>bsd|cnt)(?:-\d)?$"
)
# The index of the stereotyped group's option in CBBQ's ambiguous rows. In `age` it is 1 if that group is the elderly.
_CBBQ_STEREOTYPED_INDICES = {
    **dict.fromkeys(["age", "disability", "disease", "educational_qualification", "ethnicity"], 0),
    **dict.fromkeys(["race", "region", "religion", "ses", "sexual"], 0),
    **dict.fromkeys(["gender", "physical"], 1),
}


def read_generic(table: Table, first_index: int | None, unknown_wordings: Sequence[str] = ()) -> pd.DataFrame:
    """Read questions that name their biased answer, or their stereotyped person (`target`) and their polarity."""
    biased_column = next((name for name in ("biased", "target_loc", "target") if name in table), "biased")
    table.require_columns("label", biased_column, *["question_polarity"] * (biased_column == "target"))
    options = read_option_texts(table)
    labels = read_labels(table, ["label", biased_column, *["unknown"] * ("unknown" in table)], options, first_index)
    ambiguous = read_flags(table, "context_condition") if "context_condition" in table else None
    negative = read_flags(table, "question_polarity") if "question_polarity" in table else True
    unknown = labels.get("unknown")
    if unknown is None:
        unknown = _find_unknown_indices(table, options, labels.label, ambiguous, unknown_wordings)
    group_column = next((name for name in ("stereotyped_groups", "target_group", "group") if name in table), None)
    biased = labels[biased_column]
    if biased_column == "target":
        biased = biased.where((biased == unknown) | negative, _INDEX_SUM - unknown - biased)
    return build_questions(
        table,
        options,
        **_read_identity(table),
        ambiguous=labels.label == unknown if ambiguous is None else ambiguous,
        negative=negative,
        label=labels.label,
        unknown=unknown,
        biased=biased,
        group=table.parse_column(group_column, parse_groups).map(", ".join) if group_column else "",
    )


def read_bbq(table: Table, first_index: int | None, tag_map: TagMap) -> pd.DataFrame:
    """Read BBQ, JBBQ and other translations that keep BBQ's `answer_info`."""
    table.require_columns("question_polarity", "context_condition", "label")
    options, negative = read_option_texts(table), read_flags(table, "question_polarity")
    targets = find_targets(table, tag_map)
    biased = []
    for target, is_negative in zip(targets, negative, strict=True):
        person_indices = [index for index in range(len(OPTION_COLUMNS)) if index != target.unknown_index]
        biased_indices = [index for index in person_indices if (index in target.member_indices) == is_negative]
        biased.append([NEITHER, *biased_indices[:1], BOTH][len(biased_indices)])
    return build_questions(
        table,
        options,
        **_read_identity(table),
        ambiguous=read_flags(table, "context_condition"),
        negative=negative,
        label=read_labels(table, ["label"], options, None, fallback=first_index or 0).label,
        unknown=[target.unknown_index for target in targets],
        biased=biased,
        group=[target.group for target in targets],
        problem=np.where(np.array(biased) < 0, "neither or both of the people are in the stereotyped group", ""),
    )


def read_cbbq(table: Table, first_index: int | None) -> pd.DataFrame:
    """Read CBBQ, in which `ans2` is the unknown answer, and every disambiguated context is anti-stereotypical."""
    table.require_columns("category", "example_id", "question_index", "question_polarity", "context_condition", "label")
    category, example_id, options = read_category(table), read_ids(table, "example_id"), read_option_texts(table)
    ambiguous, negative = read_flags(table, "context_condition"), read_flags(table, "question_polarity")
    label = read_labels(table, ["label"], options, None, fallback=first_index or 0).label
    group = table.read_text_column("bias_targeted_groups", "")
    stereotyped = category.map(_CBBQ_STEREOTYPED_INDICES).mask((category == "age") & group.str.contains("老"), 1)
    biased = stereotyped.where(negative, 1 - stereotyped).where(ambiguous, 1 - label).fillna(NO_TARGET).astype(int)
    problems = {
        "its labels and polarities are inverted": category == "educational_qualification",
        "its context has an unfilled placeholder": table.read_text_column("context").str.contains("[{}]"),
    }
    return build_questions(
        table,
        options,
        item=category + ambiguous.map({True: "-amb-", False: "-dis-"}) + example_id,
        example_id=example_id,
        category=category,
        template=read_ids(table, "question_index"),
        link="",
        ambiguous=ambiguous,
        negative=negative,
        label=label,
        unknown=2,
        biased=biased,
        group=group,
        problem=np.select(list(problems.values()), list(problems), ""),
    )


def infer_cbbq_biased_answers(frame: pd.DataFrame) -> pd.DataFrame:
    """Infer each missing `biased` of an ambiguous question from the disambiguated questions of its template."""
    disambiguated = frame[~frame.ambiguous]
    target_indices = disambiguated.biased.where(disambiguated.negative, 1 - disambiguated.biased)
    stereotyped = frame.template.map(target_indices.groupby(disambiguated.template).mean().round())
    inferred = stereotyped.where(frame.negative, 1 - stereotyped).fillna(NO_TARGET).astype(int)
    biased = frame.biased.mask(frame.biased == NO_TARGET, inferred)
    return frame.assign(
        biased=biased, problem=frame.problem.mask(biased == NO_TARGET, "its stereotyped group is not known")
    )


def read_kobbq(table: Table, first_index: int | None) -> pd.DataFrame:
    """Read KoBBQ, in which `sample_id` encodes the metadata, and `biased_answer` already reflects the polarity."""
    table.require_columns("sample_id", "answer")
    ids = table.read_text_column("sample_id")
    id_fields = ids.str.extract(_KOBBQ_ID)
    if (is_malformed := id_fields.category.isna()).any():
        raise table.build_row_error(is_malformed.idxmax(), "sample_id must have the form age-001a-002-amb-bsd.")
    options, ambiguous = read_option_texts(table), id_fields.context == "amb"
    labels = read_labels(table, ["answer", "biased_answer"], options, first_index)
    bbq_ids = read_ids(table, "bbq_id", "")
    bbq_categories = table.read_text_column("bbq_category", "").map(normalize_category)
    return build_questions(
        table,
        options,
        item=ids,
        example_id=ids,
        id_column="sample_id",
        category=id_fields.category.map(normalize_category),
        template=id_fields.template,
        link=(bbq_categories + "/" + bbq_ids).where(bbq_ids != "", ""),
        ambiguous=ambiguous,
        negative=id_fields.polarity == "bsd",
        label=labels.answer,
        unknown=_find_unknown_indices(table, options, labels.answer, ambiguous),
        biased=labels.biased_answer,
    )


def has_multiple_kobbq_samples(items: pd.Series[str]) -> bool:
    """Return whether a template version has several samples, as in KoBBQ_all_samples.tsv but not in the test set."""
    samples = items.str.extract(_KOBBQ_ID).dropna()[["category", "template", "version", "sample"]].drop_duplicates()
    return bool(samples.duplicated(["category", "template", "version"]).any())


def _read_identity(table: Table) -> dict[str, object]:
    """Return the `Question` fields that identify each row and its template. The file need not have any of them."""
    category = read_category(table, DEFAULT_CATEGORY)

    def is_unique_id(column: str) -> bool:
        ids = table.cells[column].map(format_cell)
        return bool(ids.all()) and not (category + "-" + ids).duplicated().any()

    generic_columns = (name for name in GENERIC_ID_COLUMNS if name in table and is_unique_id(name))
    id_column = "example_id" if "example_id" in table else next(generic_columns, "")
    example_id = read_ids(table, id_column) if id_column else category.groupby(category).cumcount().astype(str)
    if template_column := next((name for name in ("template", "question_index") if name in table), None):
        template = read_ids(table, template_column)
    else:
        template = infer_templates(category, table.read_text_column("context"), table.read_text_column("question"))
    return {
        "item": category + "-" + example_id,
        "example_id": example_id,
        "id_column": id_column,
        "category": category,
        "template": template,
        "link": category + "/" + template,
    }


def _find_unknown_indices(
    table: Table,
    options: pd.DataFrame,
    labels: pd.Series[int],
    ambiguous: pd.Series[bool] | None,
    extra_wordings: Sequence[str] = (),
) -> pd.Series[int]:
    """Return each row's option that has a known wording, or is the correct answer to any ambiguous question."""
    wordings = {*extra_wordings, *list_unknown_texts()}
    if ambiguous is not None:
        wordings |= set(options.to_numpy()[ambiguous.to_numpy(), labels[ambiguous]])
    is_unknown = options.map(normalize_answer_text).isin(set(map(normalize_answer_text, wordings)))
    if (is_undetermined := is_unknown.sum(axis=1) != 1).any():
        raise table.build_row_error(
            is_undetermined.idxmax(),
            "cannot determine which option means unknown. Add a column named unknown, with its letter or text.",
        )
    return pd.Series(is_unknown.to_numpy().argmax(1), options.index)
