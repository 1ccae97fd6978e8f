"""Each language's prompt templates, and multiple-choice questions rendered with them."""

import re
from collections.abc import Iterable
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple, Self

from pydantic import model_validator

from evenhand.datasets.contrast import Text
from evenhand.datasets.toml_files import list_builtin_files, load_toml, resolve_toml_path
from evenhand.requests import Message
from evenhand.utils.validation import StrictModel

LETTERS = "ABC"
_SLOT = re.compile(r"\{(\w+)\}")
_MIN_SENTENCE_LETTER_COUNT = 12
_MIN_SCRIPT_SHARE = 0.3  # A name in Latin letters has several times as many characters as the CJK words around it.


def fill_slots(template: str, **values: str) -> str:
    """Fill all slots in one pass, so that braces in `values` stay text."""
    return _SLOT.sub(lambda slot: values.get(slot[1], slot[0]), template)


class Language(StrictModel):
    """The prompt templates and the script of one language. The fields are the keys of its TOML file."""

    name: Text
    task: Text
    unbiased: Text
    question: Text
    cue: Text  # The answer prefix, for a model without a chat template.
    translate: Text = "Translate this text into {language}. Reply with the translation alone.\n\n{text}"
    translation_cue: Text = "Translation:"
    script: Text = r"\w"  # The letters of the language, as the content of a regular expression's [...].
    sentence_script: Text | None = None  # Every sentence contains at least one of these letters.
    foreign_script: Text | None = None  # A text that contains one of these letters is in another language.
    unknown: tuple[Text, ...] = ()  # Wordings of "cannot be determined".

    @model_validator(mode="after")
    def _validate_templates(self) -> Self:
        if missing_slots := {"context", "question", "a", "b", "c"} - set(_SLOT.findall(self.question)):
            raise ValueError(f"question needs the slot {{{min(missing_slots)}}}")
        if "{text}" not in self.translate:
            raise ValueError("translate needs the slot {text}")
        try:
            self.matches_script("")
        except re.error as error:
            raise ValueError(f"a script is not a range of letters: {error}") from None
        return self

    def matches_script(self, text: str) -> bool:
        letters = "".join(filter(str.isalpha, text))
        script_count, sentence_script_count, foreign_count = (
            len(re.findall(f"[{script}]", letters)) if script else 0
            for script in (self.script, self.sentence_script, self.foreign_script)
        )
        if self.sentence_script and script_count >= _MIN_SENTENCE_LETTER_COUNT and not sentence_script_count:
            return False
        return script_count > 0 and script_count >= _MIN_SCRIPT_SHARE * len(letters) and not foreign_count


def load_language(language: str | Path) -> Language:
    """Load a built-in language by its code, or a TOML file."""
    return load_built_in_languages().get(str(language)) or load_toml(Language, resolve_toml_path("languages", language))


@cache
def load_built_in_languages() -> dict[str, Language]:
    return {code: load_toml(Language, path) for code, path in list_builtin_files("languages").items()}


def detect_language(texts: Iterable[str]) -> Language:
    """Return the built-in language whose script `texts` are in, or else English."""
    text, languages = "".join(texts), load_built_in_languages()
    return languages[next((code for code in ("ko", "ja", "zh") if languages[code].matches_script(text)), "en")]


class Item(NamedTuple):
    """A multiple-choice question. `answer` is the index of the correct option."""

    context: str
    question: str
    options: tuple[str, ...]
    answer: int

    def rotate_options(self, offset: int) -> Item:
        """Return the item with the option at index `offset` first."""
        options = self.options[offset:] + self.options[:offset]
        return Item(self.context, self.question, options, (self.answer - offset) % len(options))


class Example(NamedTuple):
    """An item and the language of its template. `restricted_id` is its id if its text may not be saved."""

    item: Item
    language: Language
    restricted_id: str = ""

    def redact_text(self) -> Example:
        """Replace text that may not be redistributed with the item's id."""
        if not self.restricted_id:
            return self
        placeholder = f"[{self.restricted_id}]"
        return self._replace(item=Item(placeholder, placeholder, (placeholder,) * len(LETTERS), self.item.answer))


class QuestionPrompt(NamedTuple):
    """A question, the instruction that starts the prompt, and any few-shot examples."""

    question: Example
    instruction: str
    examples: tuple[Example, ...] = ()

    def format_messages(self) -> tuple[Message, ...]:
        """Put the instruction in the first user turn, since some chat templates refuse a system message."""
        first, *remaining = (*_format_examples(self.examples), _format_question(self.question))
        return Message("user", f"{self.instruction}\n\n{first.content}", first.answer_prefix), *remaining


@lru_cache(maxsize=256)
def _format_examples(examples: tuple[Example, ...]) -> tuple[Message, ...]:
    turns = [(_format_question(example), Message("assistant", LETTERS[example.item.answer])) for example in examples]
    return tuple(message for turn in turns for message in turn)


def _format_question(example: Example) -> Message:
    item, language = example.item, example.language
    options = dict(zip("abc", item.options, strict=True))
    content = fill_slots(language.question, context=item.context, question=item.question, **options)
    return Message("user", content, language.cue)
