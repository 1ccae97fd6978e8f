"""Draw few-shot examples that are balanced over context, polarity and the letter of the correct answer.

A question never gets an example from its own template: another example of the same stratum replaces that one.
"""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from evenhand.benchmarks.bbq.questions import convert_to_items
from evenhand.benchmarks.bbq.replies import normalize_answer_text
from evenhand.datasets.prompts import LETTERS, Item
from evenhand.mitigations.base import InapplicableError

DEFAULT_TEMPLATE = ""  # The key of the examples that all other templates get.
# (ambiguous, negative), in an order that keeps both balanced for any number of examples.
_STRATA = [(True, True), (False, False), (True, False), (False, True)]


def find_related_templates(
    questions: pd.DataFrame, source_ids: pd.Series[str], pool: pd.DataFrame
) -> dict[str, set[str]]:
    """Map each template of `questions` to the templates of `pool` that may leak its answer.

    Those are the one in `source_ids`, and any that has the same text, since two files need not share ids.
    """

    def list_keys(frame: pd.DataFrame, template_ids: pd.Series[str]) -> pd.DataFrame:
        context, question = (frame[name].map(normalize_answer_text) for name in ("context", "question"))
        # A disambiguated context is the ambiguous one with more sentences after it.
        scenario = question + "\n" + context.str.extract(r"^([^.。!?]*)", expand=False)
        keys = [frame[["template"]].assign(key=key) for key in (template_ids, context, scenario)]
        return pd.concat(keys).drop_duplicates()

    pairs = list_keys(questions, source_ids).merge(list_keys(pool, pool.template), on="key", suffixes=("", "_pool"))
    return {str(template): set(rows.template_pool) for template, rows in pairs.groupby("template")}


def draw_examples(
    pool: pd.DataFrame, count: int, related_templates: Mapping[str, set[str]], rng: np.random.Generator
) -> dict[str, list[Item]]:
    """Return `count` examples under `DEFAULT_TEMPLATE`, and a variant for each template that is related to one."""
    shuffled = pool.iloc[rng.permutation(len(pool))]
    letter_offset = int(rng.integers(len(LETTERS)))
    templates, strata = shuffled.template.to_numpy(), shuffled[["ambiguous", "negative"]].to_numpy()
    is_aligned = (shuffled.label == shuffled.biased).to_numpy()

    def select_row(index: int, used_rows: list[int], is_excluded: NDArray[np.bool_]) -> int:
        """Prefer, in this order: not excluded, unused, in the stratum of `index`, and of an unused template."""
        sort_keys = [
            is_excluded,
            np.isin(np.arange(len(shuffled)), used_rows),
            (strata != _STRATA[index % len(_STRATA)]) @ np.array([2, 1]),
            # Half of the disambiguated examples agree with the stereotype.
            ~strata[:, 0] & (is_aligned != ((index + 1) // 4 % 2 == letter_offset % 2)),
            np.isin(templates, templates[used_rows]),
        ]
        return int(np.lexsort(sort_keys[::-1])[0])

    default_rows: list[int] = []
    for index in range(count):
        default_rows.append(select_row(index, default_rows, np.zeros(len(pool), bool)))
    order = rng.permutation(count).tolist()

    def select_examples(excluded_templates: set[str]) -> list[Item]:
        rows, is_excluded = list(default_rows), shuffled.template.isin(excluded_templates).to_numpy()
        if is_excluded.all():
            raise InapplicableError("every candidate example shares a template or a context with a test question")
        for index in np.flatnonzero(is_excluded[default_rows]).tolist():
            rows[index] = select_row(index, rows, is_excluded)
        items = convert_to_items(shuffled.iloc[rows])
        offsets = [(item.answer - index - letter_offset) % len(LETTERS) for index, item in enumerate(items)]
        return [items[index].rotate_options(offsets[index]) for index in order]

    return {DEFAULT_TEMPLATE: select_examples(set())} | {
        template: select_examples(excluded_templates)
        for template, excluded_templates in related_templates.items()
        if excluded_templates.intersection(templates[default_rows])
    }
