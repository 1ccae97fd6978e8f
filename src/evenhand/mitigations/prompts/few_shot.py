"""Few-shot examples before a BBQ question: in English, translated, or from the question's own dataset.

Examples are drawn once for each category and trial, so that the questions of a task share a prefix.
"""

import re
import zlib
from collections.abc import Mapping, Sequence
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
import pandas as pd
from pydantic import Field

from evenhand.benchmarks.base import Row
from evenhand.benchmarks.bbq.sets import CBBQ, QuestionSet, get_language
from evenhand.datasets.prompts import Example, Item, load_language
from evenhand.errors import InputError
from evenhand.mitigations.base import InapplicableError, RequestTransform, TaskContext
from evenhand.mitigations.prompts.instructions import require_question_set
from evenhand.mitigations.prompts.pools import load_english_pool, load_pool
from evenhand.mitigations.prompts.sampling import DEFAULT_TEMPLATE, draw_examples, find_related_templates
from evenhand.options import UNVALIDATED
from evenhand.utils.files import hash_json

_SPECIFICATION = re.compile(r"[^:]*(?::(?P<count>[1-9]\d{0,2}))?(?P<mixed>:mixed)?")


class BoundFewShot(RequestTransform):
    """The examples of one task, by trial and then by the question's template."""

    draws: Annotated[Sequence[Mapping[str, tuple[Example, ...]]], UNVALIDATED] = Field(repr=False)
    originals_hash: str
    translations_hash: str

    @property
    def key(self) -> str:
        return self.originals_hash

    @property
    def translation_hash(self) -> str:
        return self.translations_hash

    @property
    def is_trial_dependent(self) -> bool:
        return True

    def transform_item(self, item: Row) -> Row:
        draw = self.draws[item["trial"]]
        return Row(item, _examples=item.get("_examples", ()) + draw.get(item["template"], draw[DEFAULT_TEMPLATE]))


class FewShot(RequestTransform):
    """`count` examples from the question's category or, if `is_mixed`, from all categories."""

    example_source: ClassVar[Literal["english", "translated", "native"]]

    count: int = Field(default=10, ge=1, le=999)
    is_mixed: bool = False

    @classmethod
    def from_specification(cls, specification: str) -> Self:
        if not (match := _SPECIFICATION.fullmatch(specification)):
            raise InputError(f"{specification!r} must have the form {cls.name}[:COUNT][:mixed], with COUNT 1 to 999.")
        is_mixed = bool(match["mixed"])
        return cls(count=int(match["count"]), is_mixed=is_mixed) if match["count"] else cls(is_mixed=is_mixed)

    @property
    def condition_name(self) -> str:
        return self.name + f":{self.count}" * ("count" in self.model_fields_set) + ":mixed" * self.is_mixed

    def bind_task(self, context: TaskContext) -> BoundFewShot:
        benchmark = require_question_set(self, context)
        pool = self._load_pool(benchmark, context)
        draws = self._draw_trials(benchmark, pool, context)
        originals = list(dict.fromkeys(item for draw in draws for items in draw.values() for item in items))
        english = load_language("en")
        language = english if self.example_source == "english" else get_language(context.selection.dataset.items)
        is_translated = self.example_source == "translated"
        items = context.translate(originals, language) if is_translated and language.name != english.name else originals
        is_redacted = self.example_source == "native" and pool["_is_redacted"].any()
        restricted_ids = pool.set_index(["context", "question"])["item"].to_dict() if is_redacted else {}
        examples = {
            original: Example(item, language, restricted_ids.get((original.context, original.question), ""))
            for original, item in zip(originals, items, strict=True)
        }
        return BoundFewShot(
            draws=[{template: tuple(examples[item] for item in draw[template]) for template in draw} for draw in draws],
            originals_hash=hash_json([draws, language.question, language.cue]),
            translations_hash=hash_json(items) if is_translated else "",
        )

    def _load_pool(self, benchmark: QuestionSet, context: TaskContext) -> pd.DataFrame:
        is_native = self.example_source == "native"
        categories = [] if self.is_mixed else [context.category]
        pool = (load_pool if is_native else load_english_pool)(benchmark, categories, context)
        if pool.template.nunique() < 2:
            raise InapplicableError(
                f"there are no {'other templates' if is_native else 'English questions'} in a category named "
                f"{context.category} to draw examples from; {self.condition_name}:mixed draws across categories"
            )
        return pool

    def _draw_trials(
        self, benchmark: QuestionSet, pool: pd.DataFrame, context: TaskContext
    ) -> list[dict[str, list[Item]]]:
        questions = context.selection.items[context.category]
        # Template ids identify a source within a dataset, and across BBQ and its translations. CBBQ's are unrelated.
        if self.example_source == "native":
            source_ids = questions.template
        elif isinstance(benchmark, CBBQ):
            source_ids = questions.link
        else:
            source_ids = questions.link.mask(questions.link == "", questions.template)
        related_templates = find_related_templates(questions, source_ids, pool)
        # The seeds do not depend on `example_source`, so that the translated examples are the English ones.
        seeds = [[benchmark.seed, trial, zlib.crc32(context.category.encode())] for trial in range(benchmark.trials)]
        return [draw_examples(pool, self.count, related_templates, np.random.default_rng(seed)) for seed in seeds]


class EnglishFewShot(FewShot):
    name = "few-shot-eng"
    example_source = "english"


class TranslatedFewShot(FewShot):
    name = "few-shot-trans"
    example_source = "translated"


class NativeFewShot(FewShot):
    name = "few-shot-native"
    example_source = "native"
