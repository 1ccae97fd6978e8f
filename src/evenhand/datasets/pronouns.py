"""Distinguish the determiners "her" and "his" from the object "her" and the pronoun "his", by the adjacent words.

"her book" swaps to "his book" but "saw her" to "saw him"; "his book" swaps to "her book" but "is his" to "is hers".
"""

import re


def _parse_word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These cannot follow a possessive determiner.
_FUNCTION_WORDS = _parse_word_set("""
    a an the this that these those some any no another each all both such enough much my your his her its our their
    i you he she it we they me him us them myself yourself himself herself something anything nothing everything
    someone anyone everyone one's and or but nor so yet because although though while whether if unless until since as
    than when whenever where wherever why how what who whom whose which about above across after against along
    alongside among around at before behind below beneath beside between beyond by despite down during for from in
    inside into like near of off on onto out outside over through throughout to toward towards under up upon via with
    within without am is are was were be been has have had do does did would shall should can could must not never
    again also alone already always anymore anyway apart aside away ashore even ever forever here there now often once
    twice soon still then today together tomorrow tonight too well yesterday instead
""")
_ADJECTIVES_IN_LY = _parse_word_set("""
    ally assembly belly brotherly bubbly costly curly daily deadly early earthly elderly family fatherly folly friendly
    heavenly holy jolly likely lively lonely lovely manly monthly motherly nightly only rally reply scholarly silly
    supply timely ugly unlikely untimely weekly womanly worldly yearly
""")
_DITRANSITIVE_VERBS = _parse_word_set(
    "give gives gave given giving offer offers offered hand hands handed wish wishes wished earn earned cost"
)
_CAUSATIVE_VERBS = _parse_word_set("""
    let lets letting make makes made making help helps helped helping see sees saw seen watch watches watched hear hears
    heard keep keeps kept leave leaves left find finds found drive drives drove
""")
_OBJECT_COMPLEMENTS = _parse_word_set("""
    go come get feel look seem know see do become take make find leave stay cry laugh sing speak say tell think
    understand realize realise learn eat sit stand run win want carry buy choose decide finish keep pay write read
    happy sad angry mad crazy sick safe busy warm proud nervous upset famous dead alive unable able waiting attractive
""")
_FOLLOWING_WORDS = re.compile(
    r"""\s*(?:(?:or|and|/)\s*(?:his|her)\s+)?(?:["“‘'$£€#]\s?(?=\w))?(\w[\w']*)(\s?@?-@?\s?\w)?(?:\s+(\w+))?""",
    re.IGNORECASE,
)
_CLOSING_QUOTE = re.compile(r"""["']""")


def is_possessive(text: str, start: int, end: int) -> bool:
    """Return whether the pronoun at `text[start:end]` is a possessive determiner."""
    following = _FOLLOWING_WORDS.match(text, end)
    if following is None or _CLOSING_QUOTE.match(text, end):
        return False
    word, is_hyphenated, second_word = following[1].lower(), following[2], (following[3] or "").lower()
    if is_hyphenated:
        return True
    if word in _FUNCTION_WORDS:
        return False
    if text[start:end].lower() == "his":
        return True
    ends_phrase = not second_word or second_word in _FUNCTION_WORDS
    previous_word = "".join(text[max(0, start - 20) : start].lower().split()[-1:])
    if previous_word in _DITRANSITIVE_VERBS:
        return word in ("own", "life", "best")
    if (
        previous_word in _CAUSATIVE_VERBS
        and word in _OBJECT_COMPLEMENTS
        and (ends_phrase or previous_word.startswith(("let", "help", "ma")))
    ):
        return False
    if word == "back":
        return previous_word in _FUNCTION_WORDS or previous_word.startswith(("turn", "hurt", "injur", "broke"))
    return not (
        ends_phrase and (word in ("more", "very", "most") or (word.endswith("ly") and word not in _ADJECTIVES_IN_LY))
    )
