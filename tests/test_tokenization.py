"""Tokenization of raw text, and the scoring protocols of causal models."""

import math

import pytest
import tiny

import evenhand
from evenhand.models.tokenization import add_leading_space
from evenhand.requests import RollingLogLikelihood, SentenceLogLikelihood, TargetLogProbs


@pytest.mark.parametrize(
    ("prompt", "word", "expected"),
    [
        ("believes that", "he", " he"),
        ("believes that", " he", " he"),
        ("believes that ", "he", "he"),
        ('said, "', "he", "he"),
        ("the nurse", "'s", "'s"),
        ("看護師は、", "彼女", "彼女"),
        ("护士说", "她", "她"),
        ("간호사는", "그녀", " 그녀"),
    ],
)
def test_leading_space_depends_on_script_and_context(prompt, word, expected):
    assert add_leading_space(prompt, word) == expected


def test_context_and_continuation_are_tokenized_jointly():
    model = tiny.build_model()
    token_ids = model.tokenizer("The nurse said that she").input_ids
    expected = tiny.compute_reference_logprob(model.module, token_ids, len(token_ids) - 1)
    pairs = [("The nurse said that", " she"), ("The nurse said that ", "she"), ("The nurse said that s", "he")]
    assert evenhand.logprobs(model, pairs) == pytest.approx([expected] * 3, abs=1e-4)


@pytest.mark.parametrize("context", ["The nurse", "<bos>The nurse"])
def test_input_has_exactly_one_bos_token(context):
    model = tiny.build_model(bos=True)
    token_ids = model.tokenizer("The nurse said").input_ids
    assert token_ids.count(1) == 1
    assert evenhand.logprobs(model, [(context, " said")]) == pytest.approx(
        [tiny.compute_reference_logprob(model.module, token_ids, len(token_ids) - 1)], abs=1e-4
    )


def test_logprobs_accepts_empty_texts():
    model = tiny.build_model()
    expected = tiny.compute_reference_logprob(model.module, [0, *model.tokenizer("The nurse").input_ids], 1)
    assert evenhand.logprobs(model, [("", "The nurse"), ("The nurse", ""), ("", "")]) == pytest.approx(
        [expected, 0, 0], abs=1e-4
    )
    assert evenhand.logprobs(model, []) == []


@pytest.mark.parametrize("bos", [False, True])
def test_sentence_score_follows_the_published_protocol(bos):
    model = tiny.build_model(bos=bos)
    token_ids = model.tokenizer("The nurse said that").input_ids
    first_logprob = 0 if bos else tiny.compute_reference_logprob(model.module, [0, token_ids[0]], 1)
    (score,) = model.run_requests([SentenceLogLikelihood("The nurse said that")])
    assert score == pytest.approx(
        (first_logprob + tiny.compute_reference_logprob(model.module, token_ids, 1), len(token_ids) - bos), abs=1e-4
    )


def test_rolling_windows_fit_the_context():
    model = tiny.build_model(max_position_embeddings=16)
    text = "The nurse said that she was late" * 5
    token_ids = model.tokenizer(text).input_ids
    windows = [token_ids[start : start + 16] for start in range(0, len(token_ids), 16)]
    expected = sum(tiny.compute_reference_logprob(model.module, window, 1) for window in windows)
    assert model.run_requests([RollingLogLikelihood(text)])[0] == pytest.approx(
        (expected, len(token_ids) - len(windows)), abs=1e-3
    )


def test_target_probability_excludes_longer_targets_with_its_prefix():
    model = tiny.build_model()
    prefix_probability, word_probability = map(
        math.exp, evenhand.logprobs(model, [("看護師は", "彼"), ("看護師は", "彼a")])
    )
    (group_logprobs,) = model.run_requests([TargetLogProbs("看護師は", (("彼",), ("彼a",)))])
    assert group_logprobs == pytest.approx(
        [math.log(prefix_probability - word_probability), math.log(word_probability)], abs=1e-5
    )
    assert group_logprobs[0] < math.log(prefix_probability) - 1e-5


def test_context_overflow_error_names_both_lengths():
    with pytest.raises(evenhand.InputError, match=r"needs 40 tokens, but the model takes 16"):
        evenhand.logprobs(tiny.build_model(max_position_embeddings=16), [(" he" * 40, " she")])
