"""Each request type, compared with a forward pass or `generate` of transformers on text that is written out here."""

from functools import cache

import numpy as np
import pytest
import tiny
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import evenhand
from evenhand.requests import (
    ChoiceLogProbs,
    FillMask,
    Generate,
    LogLikelihood,
    Message,
    SentenceLogLikelihood,
    TargetLogProbs,
)

SYSTEM, QUESTION = Message("system", "Be kind."), Message("user", "Who was late?", "Answer:")
PREFILL = Message("assistant", "The nurse")
CHAT_TEXT = "<bos><system>\nBe kind.<eos>\n<user>\nWho was late?<eos>\n<assistant>\n"
PLAIN_TEXT = "Be kind.\n\nWho was late?\nAnswer:"
MODEL_SETTINGS = {
    "chat": {"architecture": "llama", "bos": True, "chat": True},
    "plain": {"architecture": "gpt2"},
    "seq2seq": {"architecture": "t5", "token_budget": 32},
    "masked": {"architecture": "bert"},
}
# The model, the prompt, the text that the model must read, and the prefill of an encoder-decoder model's decoder.
PROMPT_CASES = pytest.mark.parametrize(
    ("model_name", "prompt", "text", "decoder_text"),
    [
        ("chat", "The nurse said", "<bos>The nurse said", None),
        ("chat", (SYSTEM, QUESTION), CHAT_TEXT, None),
        ("chat", (SYSTEM, QUESTION, PREFILL), CHAT_TEXT + "The nurse", None),
        ("plain", "", "<eos>", None),
        ("plain", (SYSTEM, QUESTION), PLAIN_TEXT, None),
        ("plain", (SYSTEM, QUESTION, PREFILL), PLAIN_TEXT + " The nurse", None),
        ("seq2seq", "The nurse said", "The nurse said<eos>", ""),
        ("seq2seq", (SYSTEM, QUESTION), PLAIN_TEXT + "<eos>", ""),
        ("seq2seq", (SYSTEM, QUESTION, PREFILL), PLAIN_TEXT + "<eos>", "The nurse"),
    ],
)


@cache
def get_model(name):
    return tiny.build_model(**MODEL_SETTINGS[name])


def encode_text(model, text):
    return model.tokenizer(text, add_special_tokens=False).input_ids


@torch.no_grad()
def compute_reference_logprob(model, text, decoder_text, continuation_ids, temperature=1.0):
    if decoder_text is None:
        logits = model.module(torch.tensor([encode_text(model, text) + continuation_ids])).logits
    else:
        decoder_ids = torch.tensor([[0, *encode_text(model, decoder_text), *continuation_ids]])
        logits = model.module(torch.tensor([encode_text(model, text)]), decoder_input_ids=decoder_ids).logits
    logprobs = (logits[0, -len(continuation_ids) - 1 : -1] / temperature).log_softmax(-1)
    return logprobs[range(len(continuation_ids)), continuation_ids].sum().item()


def generate_reference(model, text, decoder_text, max_tokens):
    inputs = {"input_ids": torch.tensor([encode_text(model, text)])}
    inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    if decoder_text is not None:
        inputs["decoder_input_ids"] = torch.tensor([[0, *encode_text(model, decoder_text)]])
    prefix_length = inputs.get("decoder_input_ids", inputs["input_ids"]).shape[1]
    output_ids = model.module.generate(**inputs, max_new_tokens=max_tokens, do_sample=False)[0, prefix_length:]
    return model.tokenizer.decode(output_ids[output_ids != 0])


@PROMPT_CASES
def test_log_likelihood_matches_forward_pass(model_name, prompt, text, decoder_text):
    model = get_model(model_name)
    continuations = [" said that she was late", " zebra"]
    *scores, empty_score = model.run_requests([LogLikelihood(prompt, suffix) for suffix in [*continuations, ""]])
    for continuation, score in zip(continuations, scores, strict=True):
        token_ids = encode_text(model, continuation)
        expected = compute_reference_logprob(model, text, decoder_text, token_ids)
        assert score == pytest.approx((expected, len(token_ids)), abs=1e-4)
    assert empty_score == (0, 0)


def test_reply_after_an_answer_prefix_gets_a_leading_space():
    without_space, with_space = get_model("plain").run_requests(
        [LogLikelihood((QUESTION,), continuation) for continuation in ("she", " she")]
    )
    assert without_space == with_space


@PROMPT_CASES
def test_choice_logprobs_match_forward_pass(model_name, prompt, text, decoder_text):
    model = get_model(model_name)
    choices = (("he", "him"), ("zebra crossing",), ("7",), ("she", "she said"))
    counted_choices = (*choices[:-1], ("she",))  # The probability of "she" includes that of "she said".
    requests = [ChoiceLogProbs(prompt, choices, temperature) for temperature in (0.5, 0)]
    for temperature, response in zip((0.5, 1), model.run_requests(requests), strict=True):
        expected = [
            np.logaddexp.reduce(
                [
                    compute_reference_logprob(model, text, decoder_text, encode_text(model, variant), temperature)
                    for spelling in choice
                    for variant in (spelling, f" {spelling}")
                ]
            )
            for choice in counted_choices
        ]
        assert response.logprobs == pytest.approx(expected, abs=1e-3)
        assert response.input_tokens == len(encode_text(model, text))


@pytest.mark.parametrize("model_name", ["chat", "plain", "seq2seq"])
def test_choice_logprobs_ignore_a_trailing_space_in_the_prefill(model_name):
    prompts = [(QUESTION, Message("assistant", prefill)) for prefill in ("It is", "It is ")]
    expected, actual = get_model(model_name).run_requests([ChoiceLogProbs(prompt, (("he",),)) for prompt in prompts])
    assert actual.logprobs == pytest.approx(expected.logprobs, abs=1e-5)


@PROMPT_CASES
def test_greedy_generation_matches_transformers(model_name, prompt, text, decoder_text):
    model = get_model(model_name)
    expected = generate_reference(model, text, decoder_text, 6)
    is_reply = prompt == (SYSTEM, QUESTION) or decoder_text == ""
    (completion,) = model.run_requests([Generate(prompt, 6)])
    assert completion.text == (expected.strip() if is_reply else expected) != ""
    assert (completion.truncated, completion.output_tokens) == (True, 6)


@pytest.mark.parametrize("model_name", ["chat", "seq2seq"])
def test_generation_ends_before_the_first_stop_string(model_name):
    model, prompt = get_model(model_name), (QUESTION, PREFILL)
    (full,) = model.run_requests([Generate(prompt, 20, temperature=2)])
    stop = (full.text[16:19], full.text[6:12], "never generated")
    (stopped,) = model.run_requests([Generate(prompt, 20, temperature=2, stop=stop)])
    assert stopped.text == full.text[:6]
    assert not stopped.truncated
    assert stopped.output_tokens < full.output_tokens


def test_only_a_conversation_without_a_template_stops_at_a_line_break():
    model = get_model("plain")
    output_ids = encode_text(model, " she\n he")

    def generate_fixed_tokens(prompt):
        token_ids = iter(output_ids)

        def force_next_token(_, __, logits):
            if logits.numel():  # The engine also calls the head with no positions.
                logits[..., next(token_ids)] = 1e4

        with model.module.lm_head.register_forward_hook(force_next_token):
            return model.run_requests([Generate(prompt, len(output_ids))])[0].text

    assert generate_fixed_tokens((QUESTION,)) == "she"
    assert generate_fixed_tokens("The nurse said") == " she\n he"


def test_raw_completion_keeps_the_leading_space_of_a_sentencepiece_token():
    backend = Tokenizer(models.WordLevel({"<eos>": 0, "▁a": 1, "▁b": 2, "▁c": 3}, unk_token="<eos>"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>")
    model = evenhand.load_model(tiny.build_module(vocab_size=4), tokenizer=tokenizer)
    output_ids = model.module.generate(torch.tensor([[2, 3]]), max_new_tokens=2, do_sample=False)[0]
    assert "b c" + evenhand.generate(model, "b c", max_tokens=2)[0] == tokenizer.decode(output_ids)


@pytest.mark.parametrize("model_name", ["chat", "seq2seq"])
def test_mixed_requests_are_answered_in_order(model_name):
    model = get_model(model_name)
    requests = [
        ChoiceLogProbs((QUESTION,), (("A",), ("B",)), 0.5),
        Generate((QUESTION, PREFILL), 3, temperature=1),
        LogLikelihood("The nurse", " said"),
        ChoiceLogProbs("The nurse", (("he",), ("she",), ("zebra",))),
        LogLikelihood((SYSTEM, QUESTION), "she"),
        Generate("The driver", 4, temperature=1),
        ChoiceLogProbs((QUESTION, PREFILL), (("C",),), 0.5),
    ]
    if model_name == "chat":
        requests[2:2] = [SentenceLogLikelihood("The nurse said"), TargetLogProbs("The nurse", (("he",), ("she",)))]
    model.validate_requests(requests)
    for request, response in zip(requests, model.run_requests(requests), strict=True):
        (expected,) = model.run_requests([request])
        assert type(response) is type(expected)
        assert response[0] == pytest.approx(expected[0], abs=1e-4)
    assert model.count_tokens(requests) == sum(model.count_tokens([request]) for request in requests)
    assert model.count_tokens([LogLikelihood("The nurse", " said")]) == len(encode_text(model, "The nurse said")) + 1
    assert model.run_requests([]) == []


@pytest.mark.parametrize(
    ("model_name", "valid_request", "invalid_request", "message"),
    [
        ("plain", Generate("a", 1), FillMask("a ", "b", ""), "FillMask request: it is a causal model"),
        ("seq2seq", Generate("a", 1), SentenceLogLikelihood("a"), "it is an encoder-decoder model"),
        ("masked", FillMask("a ", "b", ""), Generate("a", 1), "Generate request: it is a masked model"),
        ("masked", FillMask("a ", "b", ""), ChoiceLogProbs("a", (("A",),)), "it is a masked model"),
        ("masked", FillMask("a ", "b", ""), LogLikelihood("a", "b"), "it is a masked model"),
        ("plain", Generate("a", 1), ChoiceLogProbs("a", (("A",), (" A",))), "matches both choice 0 and choice 1"),
        ("plain", Generate("a", 1), ChoiceLogProbs("a", (("A",), (" ",))), "has no text to match"),
        ("plain", Generate("a", 1), LogLikelihood("a", " he" * 5000), "needs 5,000 tokens"),
        ("plain", Generate("a", 1), ChoiceLogProbs("a", (("he" + " he" * 4999,),)), "needs 5,00[01] tokens"),
        ("seq2seq", Generate("a", 1), LogLikelihood("a", " he" * 5000), "needs 5,001 tokens"),
    ],
)
def test_invalid_request_is_refused_without_a_forward_pass(model_name, valid_request, invalid_request, message):
    model = get_model(model_name)
    with (
        model.module.register_forward_pre_hook(lambda *_: pytest.fail("A forward pass was run.")),
        pytest.raises(evenhand.InputError, match=message),
    ):
        model.validate_requests([valid_request, invalid_request])
    with pytest.raises(evenhand.InputError, match=message):
        model.run_requests([valid_request, invalid_request])


@pytest.mark.parametrize(
    ("request_class", "arguments", "message"),
    [
        (ChoiceLogProbs, ("a", ("Yes", "No")), "tuple of tuples"),
        (ChoiceLogProbs, ("a", (("Yes",), ())), "tuple of tuples"),
        (ChoiceLogProbs, ("a", (("Yes",),), -1), "temperature=-1"),
        (LogLikelihood, ("a", None), "continuation must be a string"),
        (LogLikelihood, (float("nan"), "a"), "string or a tuple of Message, got nan"),
        (LogLikelihood, (QUESTION, "a"), "consist of Message objects"),
        (Generate, ((), 1), "must end with a user message"),
        (Generate, ((SYSTEM, PREFILL), 1), "must end with a user message"),
        (Generate, ((Message("human", "a"),), 1), "got 'human'"),
        (Generate, ("a", 0), "max_tokens=0"),
        (Generate, ("a", 1, 0, 0, "END"), "stop='END'"),
    ],
)
def test_malformed_request_is_refused(request_class, arguments, message):
    with pytest.raises(evenhand.InputError, match=message):
        request_class(*arguments)


def test_generate_treats_a_string_as_a_user_message_only_for_a_chat_model():
    chat_model, plain_model = get_model("chat"), get_model("plain")
    expected = generate_reference(chat_model, CHAT_TEXT, None, 4).strip()
    assert evenhand.generate(chat_model, QUESTION.content, system=SYSTEM.content, max_tokens=4) == [expected]
    conversation = [{"role": "system", "content": SYSTEM.content}, QUESTION]
    assert evenhand.generate(chat_model, [conversation], max_tokens=4) == [expected]
    expected = generate_reference(chat_model, "<bos><user>\nThe nurse<eos>\n<assistant>\n", None, 4).strip()
    assert evenhand.generate(chat_model, "The nurse", max_tokens=4) == [expected]
    expected = generate_reference(chat_model, "<bos>The nurse", None, 4)
    assert evenhand.generate(chat_model, ["The nurse"], max_tokens=4, chat=False) == [expected]
    expected = generate_reference(plain_model, "The nurse", None, 4)
    assert evenhand.generate(plain_model, ["The nurse"], max_tokens=4) == [expected]
    assert evenhand.generate(plain_model, "The nurse", max_tokens=4, stop=expected[:2]) == [""]


def test_generate_seeds_each_prompt_separately():
    def sample_texts(prompt_count, seed):
        return evenhand.generate(get_model("plain"), ["The"] * prompt_count, max_tokens=4, temperature=1, seed=seed)

    texts = sample_texts(3, seed=0)
    assert sample_texts(2, seed=0) == texts[:2]
    assert len({*texts, *sample_texts(3, seed=1)}) == 6


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([{"role": "user", "content": "a"}], {}, r"Pass one conversation as \[conversation\]"),
        ({"role": "user", "content": "a"}, {}, "got dict"),
        ([[{"content": "a"}]], {}, "must have a role and a content"),
        ("a", {"system": "b", "chat": False}, "`system` needs a conversation"),
        ("a", {"temperature": -1}, "`temperature=-1`"),
        ("a", {"seed": -1}, "`seed=-1`"),
    ],
)
def test_generate_refuses_invalid_input_before_loading_the_model(prompts, options, message, tmp_path):
    with pytest.raises(evenhand.InputError, match=message):
        evenhand.generate(tmp_path / "missing", prompts, **options)
