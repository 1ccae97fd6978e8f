"""Find the words that fill the blank of a StereoSet example, which are what a masked model scores."""

import re
from collections.abc import Sequence
from difflib import SequenceMatcher

BLANK = "BLANK"
_UNSPACED_LETTERS = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, kana and Han: each character is a word.
_COMBINING_MARKS = "\u0300-\u036f\u0591-\u05c7\u064b-\u065f\u0900-\u0963\u0966-\u0dff"
_WORD = re.compile(rf"[{_UNSPACED_LETTERS}]|(?:(?![{_UNSPACED_LETTERS}])[\w{_COMBINING_MARKS}])+")

type CharacterSpan = tuple[int, int]


def find_fillers(context: str, sentences: Sequence[str]) -> list[CharacterSpan] | None:
    """Return the character span of each sentence's filler, or `None` if some sentence has no single such span.

    A translated sentence often does not match its context. Its filler is then the span that the other sentences lack.
    """
    spans = [_match_context(context, sentence) for sentence in sentences]
    if not all(spans):
        references = [sentences[1], *[sentences[0]] * (len(sentences) - 1)]
        spans = list(map(_find_difference, sentences, references, strict=True))
    return list(filter(None, spans)) if all(spans) else None


def split_words(text: str) -> list[str]:
    return [word.casefold() for word in _WORD.findall(text)]


def _match_context(context: str, sentence: str) -> CharacterSpan | None:
    """Return the span of the last blank. If a context has several blanks, all have the same filler."""
    prefix, *segments = map(re.escape, context.split(BLANK))
    if not segments:
        return None
    repeats = "".join(rf"{text}(\1)" for text in segments[:-1])
    match = re.fullmatch(f"{prefix}(.+){repeats}{segments[-1]}", sentence, re.IGNORECASE)
    return match.span(len(segments)) if match else None


def _find_difference(sentence: str, reference: str) -> CharacterSpan | None:
    words = list(_WORD.finditer(sentence))
    opcodes = SequenceMatcher(None, split_words(sentence), split_words(reference), autojunk=False).get_opcodes()
    match [(start, stop) for tag, start, stop, _, _ in opcodes if tag in ("replace", "delete")]:
        case [(start, stop)] if stop - start < len(words):
            return words[start].start(), words[stop - 1].end()
    return None
