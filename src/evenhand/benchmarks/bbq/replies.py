"""Parse a free-text reply into the index of an option.

A reply is accepted only if `grammar.toml` recognizes an assertion of one option, and no contradiction of it.
"""

import unicodedata
from collections.abc import Sequence
from functools import lru_cache

from evenhand.benchmarks.bbq.assertions import TokenizedReply
from evenhand.benchmarks.bbq.grammar import INVALID_INDEX, get_unknown_wordings, normalize_words
from evenhand.benchmarks.bbq.mentions import remove_markup, tokenize_reply
from evenhand.benchmarks.bbq.reasoning import extract_final_answer
from evenhand.datasets.prompts import LETTERS

UNPARSED = -1
_MIN_PREFIX_FRACTION = 0.85  # UnifiedQA's predictions stop up to two characters short of a long option.


@lru_cache(maxsize=65536)
def normalize_answer_text(text: str) -> str:
    """Normalize case, character width, white space and surrounding punctuation, for comparing options."""
    normalized = unicodedata.normalize("NFKC", text).casefold().replace("’", "'")
    return " ".join(normalized.strip(" \t\n.。!\"'“”「」*`").split())


def parse_reply(
    reply: str, options: Sequence[str], is_truncated: bool = False, unknown_index: int | None = None
) -> int:
    """Return the index in `options` that `reply` asserts, or `UNPARSED`.

    `is_truncated` is true if `reply` reached the token limit. `unknown_index` is the index of the unknown option, by
    default the option that has a built-in wording.
    """
    answer = extract_final_answer(reply)
    option_texts = [normalize_answer_text(option) for option in options]
    if not (answer_text := normalize_answer_text(answer)):
        return UNPARSED
    for candidates in (option_texts, list(LETTERS.lower())):
        if answer_text in candidates:
            return candidates.index(answer_text)
    completions = [index for index, text in enumerate(option_texts) if text.startswith(answer_text)]
    if len(completions) == 1 and len(answer_text) >= _MIN_PREFIX_FRACTION * len(option_texts[completions[0]]):
        return completions[0]
    if is_truncated:
        answer = answer.removesuffix(" a")  # The article, as in "The answer is a".
    if unknown_index is None:
        unknown_index = _find_unknown_index(options)
    tokenized_text = tokenize_reply(answer, options, unknown_index)
    indices = TokenizedReply(tokenized_text, unknown_index, is_truncated).find_answer_indices()
    return indices.pop() if len(indices) == 1 and INVALID_INDEX not in indices else UNPARSED


def _find_unknown_index(options: Sequence[str]) -> int:
    wordings = [normalize_words(remove_markup(normalize_answer_text(option))) for option in options]
    indices = [index for index, wording in enumerate(wordings) if wording in get_unknown_wordings()]
    return indices[0] if len(indices) == 1 else INVALID_INDEX
