"""The text that fit methods read: counterfactual swaps and detokenized WikiText."""

from evenhand.datasets.corpus import Corpus
from evenhand.datasets.word_lists import load_word_list


def test_swaps_words_of_three_groups_and_of_user_file(tmp_path):
    swapped = load_word_list("religion").swap_words("Jews met a Christian in the mosque.", 1)
    assert swapped == "Christians met a Muslim in the synagogue."
    (tmp_path / "age.csv").write_text("\ufeffMy list;\r\n\r\nOld;Young\r\ngrandad;lad\r\n;\r\nNone;NA\r\n")
    assert load_word_list(tmp_path / "age.csv").swap_words("Grandad said None.") == "Lad said NA."


def test_detokenizes_wikitext(tmp_path):
    (tmp_path / "wiki").write_text(
        ' = Title = \n \n She is a well @-@ known " star " ( born 1 @,@ 990 ) . '
        "The <unk> left . Mr. Lee 's son came . \n"
    )
    assert list(Corpus(tmp_path / "wiki", is_wikitext=True).iterate_sentences()) == [
        'She is a well-known "star" (born 1,990).',
        "Mr. Lee's son came.",
    ]
