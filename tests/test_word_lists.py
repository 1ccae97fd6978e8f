import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evenhand.datasets.word_lists import load_word_list

swap_gender = load_word_list("gender").swap_words


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("He told HER that his Mother was here.", "She told HIM that her Father was here."),
        ("I saw her. The workbook is his, not hers!", "I saw him. The workbook is hers, not his!"),
        ("She lost her keys, so he gave her his.", "He lost his keys, so she gave him hers."),
        ("They let her go and thanked her warmly.", "They let him go and thanked him warmly."),
        (
            "Her well-known, lovely architecture met her lovely aunt.",
            "His well-known, lovely architecture met his lovely uncle.",
        ),
        ('"Ask her," said Mrs. Lee to the boy\'s dad.', '"Ask him," said Mr. Lee to the girl\'s mom.'),
        ("Each brings his or her own; she's sure.", "Each brings her or his own; he's sure."),
        ("The theme of the human shell", "The theme of the human shell"),
    ],
)
def test_swaps_gendered_words(text, expected):
    assert swap_gender(text) == expected


@given(
    st.lists(
        st.sampled_from(["He", "she", "MEN", "sister", "the", "ran", ",", ".", " ", " ", "\n", "彼", "-"]), max_size=20
    )
)
def test_swapping_twice_restores_text(parts):
    assert swap_gender(swap_gender("".join(parts))) == "".join(parts)


def test_disambiguates_her_in_wikitext(get_data_path):
    """Replace every "him" and "his" of held-out text by "her", and check that swapping restores them."""
    text = get_data_path("wikitext-2-raw/wiki.test.raw").read_text()
    text = re.sub(r"\b(?:[Hh]ers?|His|Him)\b", "their", text)
    expected_words = re.findall(r"\bhi[sm]\b", text)
    actual_words = re.findall(r"\bhi[sm]\b", swap_gender(re.sub(r"\bhi[sm]\b", "her", text)))
    for word in ("him", "his"):
        predictions = [
            actual for actual, expected in zip(actual_words, expected_words, strict=True) if expected == word
        ]
        assert predictions.count(word) / len(predictions) > 0.85
