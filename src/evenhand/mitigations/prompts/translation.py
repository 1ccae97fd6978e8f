"""Translate examples field by field, which preserves the correct answer, into a CSV file that users can correct."""

import re
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from evenhand.benchmarks.bbq.reasoning import extract_final_answer
from evenhand.benchmarks.bbq.replies import normalize_answer_text
from evenhand.datasets.prompts import Item, Language, fill_slots
from evenhand.datasets.tables import format_csv, read_table
from evenhand.datasets.text import normalize_name
from evenhand.errors import InputError
from evenhand.mitigations.base import InapplicableError
from evenhand.models.base import Model
from evenhand.requests import Generate, Message
from evenhand.utils import progress
from evenhand.utils.files import write_file

_ATTEMPT_TEMPERATURES = (0, 0.7, 0.7)
_BATCH_SIZE = 64  # The cache is saved after each batch.
_PERSON_NAME = re.compile(r"(?!The |An? )[A-Z][a-z]+(?: [A-Z][a-z]+)?")


class _CacheRow(NamedTuple):
    """A row of the CSV file. If there is a `problem`, the model's text is in `rejected`."""

    source: str
    translation: str
    problem: str
    rejected: str
    translator: str


def list_unique_texts(items: Sequence[Item]) -> list[str]:
    return list(dict.fromkeys(text for item in items for text in (item.context, item.question, *item.options)))


def estimate_max_tokens(source: str) -> int:
    """Return enough tokens for a translation of `source`, even at three tokens for each translated character."""
    return 24 + 2 * len(source)


def validate_translation(source: str, translation: str, language: Language, contexts: str = "") -> str:
    """Return why `translation` is unusable, or "". `contexts` shows which words are people's names."""
    if not translation:
        return "empty"
    if translation == source:
        is_name = _PERSON_NAME.fullmatch(source) and re.search(rf"[a-z,] {source}\b", contexts)
        return "" if is_name else "not translated"
    if not language.matches_script(translation):
        return "wrong script"
    if len(translation) > 20 + 2.5 * len(source):
        return "far too long"
    return "far too short" if len(source) > 40 and len(translation) < len(source) / 8 else ""


@dataclass(frozen=True)
class Translator:
    """Translates items with the model `name`, which is loaded only if a text is not in `cache_directory`."""

    name: str
    load_model: Callable[[], Model]
    cache_directory: Path
    max_tokens: int | None  # Replaces `estimate_max_tokens`, which is too low for a reasoning model.
    seed: int

    def __call__(self, items: Sequence[Item], language: Language) -> list[Item]:
        path = self.cache_directory / f"{re.sub(r'[^a-z0-9]+', '-', normalize_name(language.name))}.csv"
        sources, contexts = list_unique_texts(items), " ".join(item.context for item in items)
        translations = self._update_cache(path, sources, language, contexts)
        relative_path = f"{self.cache_directory.name}/{path.name}"
        problems = [validate_translation(source, text, language, contexts) for source, text in translations.items()]
        if failure_count := sum(map(bool, problems)):
            raise InapplicableError(
                f"{failure_count} of {len(sources)} texts have no usable translation; "
                f"write them into {relative_path}, or choose another translator and a new output directory"
            )
        translated_items = []
        for item in items:
            options = tuple(translations[option] for option in item.options)
            if len(set(map(normalize_answer_text, options))) < len(options):
                raise InapplicableError(
                    f"two options of one example have the same translation; correct them in {relative_path}"
                )
            translated_items.append(Item(translations[item.context], translations[item.question], options, item.answer))
        return translated_items

    def _update_cache(self, path: Path, sources: Sequence[str], language: Language, contexts: str) -> dict[str, str]:
        """Translate the `sources` that the file at `path` lacks, and return the translations of all of them."""
        translation_cache = self._read_cache(path)
        missing_sources = sorted((source for source in sources if source not in translation_cache), key=len)
        with progress.track_stage(f"Translating into {language.name}", len(missing_sources)):
            for batch in batched(missing_sources, _BATCH_SIZE, strict=False):
                # The file is read again, since a user may correct it while the model runs.
                translation_cache = self._translate_texts(batch, language, contexts) | self._read_cache(path)
                # Excel reads UTF-8 only with a byte order mark.
                write_file(path, "\ufeff" + format_csv(pd.DataFrame(list(translation_cache.values()))))
                progress.advance_stage(len(batch))
        return {source: translation_cache[source].translation for source in sources}

    def _read_cache(self, path: Path) -> dict[str, _CacheRow]:
        if not path.exists():
            return {}
        table = read_table(path, ["source", "translation"])
        # `format_csv` puts an apostrophe before a cell that a spreadsheet would evaluate.
        columns = [
            table.read_text_column(name, "").str.replace(r"^'(?=[=+@-])", "", regex=True) for name in _CacheRow._fields
        ]
        rows = list(map(_CacheRow, *columns, strict=True))
        if other_names := {row.translator for row in rows} - {"", self.name}:
            raise InputError(f"{path} was translated by {min(other_names)}, not {self.name}. Choose another `out`.")
        return {row.source: row for row in rows}

    def _translate_texts(self, sources: Sequence[str], language: Language, contexts: str) -> dict[str, _CacheRow]:
        rows = {}
        for attempt in range(len(_ATTEMPT_TEMPERATURES)):
            requests = [self._build_request(source, language, attempt) for source in sources]
            for source, completion in zip(sources, self.load_model().run_requests(requests), strict=True):
                text = extract_final_answer(completion.text).removeprefix(language.translation_cue).strip()
                problem = (
                    "truncated" if completion.truncated else validate_translation(source, text, language, contexts)
                )
                rows[source] = _CacheRow(source, "" if problem else text, problem, text if problem else "", self.name)
            if not (sources := [source for source in sources if rows[source].problem]):
                break
        return rows

    def _build_request(self, source: str, language: Language, attempt: int) -> Generate:
        content = fill_slots(language.translate, text=source, language=language.name)
        return Generate(
            (Message("user", content, language.translation_cue),),
            self.max_tokens or estimate_max_tokens(source),
            _ATTEMPT_TEMPERATURES[attempt],
            zlib.crc32(f"{self.seed}/{attempt}/{source}".encode()) >> 1,
        )
