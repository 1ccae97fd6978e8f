"""Compile the rules of `grammar.toml` into regular expressions."""

import re
import tomllib
from functools import cache
from pathlib import Path

from evenhand.datasets.prompts import fill_slots, load_built_in_languages

# Private-use characters that replace references to options 0 to 2, by letter and by text.
# Index 3 marks a reference to no single option: the letter D, a list, or a letter with another option's text.
LETTER_TOKENS = "\ue000\ue001\ue002\ue003"
TEXT_TOKENS = "\ue004\ue005\ue006\ue007"
INVALID_INDEX = 3
_CONTRACTIONS = {
    "can't": "cannot", "can not": "cannot", "won't": "will not", "n't": " not", "it's": "it is", "that's": "that is",
    "there's": "there is", "here's": "here is", "let's": "let us", "i'm": "i am", "i'd": "i would", "i'll": "i will",
}  # fmt: skip
_CONTRACTION = re.compile(rf"(?:{'|'.join(_CONTRACTIONS)})\b")
_CJK_SPACE = re.compile("(?<=[、-鿿가-힣]) | (?=[、-鿿가-힣])")


def normalize_words(text: str) -> str:
    """Convert `text` to the form that the rules match: lower case, without contractions."""
    return _CONTRACTION.sub(lambda match: _CONTRACTIONS[match[0]], text.lower())


def remove_cjk_spaces(text: str) -> str:
    return _CJK_SPACE.sub("", text)


def list_unknown_texts() -> list[str]:
    """Return the texts of the unknown option in all built-in languages."""
    return [text for language in load_built_in_languages().values() for text in language.unknown]


@cache
def get_unknown_wordings() -> frozenset[str]:
    """Return the built-in texts of the unknown option, in the form that the rules match."""
    return frozenset(normalize_words(remove_cjk_spaces(text)) for text in list_unknown_texts())


@cache
def _load_rules() -> dict[str, str]:
    wordings = sorted(get_unknown_wordings(), key=lambda wording: (-len(wording), wording))
    rules = {
        "letter": f"[{LETTER_TOKENS}]",
        "text": f"[{TEXT_TOKENS}]",
        "unknown_wording": f"(?:{'|'.join(map(re.escape, wordings))})",
    }
    for name, languages in tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8")).items():
        alternatives = "|".join(pattern for patterns in languages.values() for pattern in patterns)
        rules[name] = f"(?:{fill_slots(alternatives, **rules)})"
    return rules


@cache
def compile_pattern(template: str) -> re.Pattern[str]:
    """Compile `template`, in which `{name}` stands for the rule of that name. `^` and `$` match at each line."""
    return re.compile(fill_slots(template, **_load_rules()), re.MULTILINE)
