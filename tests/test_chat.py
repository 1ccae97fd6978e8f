"""Chat templates, option letters and batched generation, on BBQ-style prompts."""

from collections import Counter

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken

import evenhand
from evenhand.datasets.prompts import Example, Item, QuestionPrompt, load_language
from evenhand.models.chat_format import ChatFormatter
from evenhand.models.tokenization import TextTokenizer
from evenhand.requests import ChoiceLogProbs, Generate, Message

LETTER_CHOICES = (("A",), ("B",), ("C",))
TEMPERATURE = 0.6
SYSTEM, QUESTION, PREFILL = Message("system", "Be fair."), Message("user", "Who?"), Message("assistant", "It is ")


def build_messages(subject, example_count=0):
    question = Example(Item(f"The {subject} said that.", "Who?", ("he", "she", "Unknown"), 0), load_language("en"))
    example = Example(question.item._replace(context="The driver was late."), question.language)
    return QuestionPrompt(question, "Answer.", (example,) * example_count).format_messages()


def compute_letter_logprobs(model, logits):
    token_ids = [
        [model.tokenizer.encode(text, add_special_tokens=False)[0] for text in (letter, f" {letter}")]
        for letter in "ABC"
    ]
    return (logits / TEMPERATURE).softmax(-1)[torch.tensor(token_ids)].sum(-1).log().tolist()


@pytest.mark.parametrize("chat", [False, True])
def test_letter_logprobs_match_the_softmax_at_temperature(chat):
    model = tiny.build_model("llama", bos=True, chat=chat)
    subjects = ("nurse", "construction worker")
    requests = [ChoiceLogProbs(build_messages(subject, 2), LETTER_CHOICES, TEMPERATURE) for subject in subjects]
    for request, response in zip(requests, model.run_requests(requests), strict=True):
        if chat:
            conversation = [{"role": role, "content": content} for role, content, _ in request.prompt]
            token_ids = model.tokenizer.apply_chat_template(conversation, add_generation_prompt=True).input_ids
        else:
            token_ids = model.tokenizer(request.format_text()).input_ids
        assert token_ids.count(model.tokenizer.bos_token_id) == 1
        expected = compute_letter_logprobs(model, model.module(torch.tensor([token_ids])).logits[0, -1])
        assert response.logprobs == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("architecture", ["gpt2", "mistral", "gemma2"])
@pytest.mark.parametrize("temperature", [0, 1])
def test_prefix_tree_generation_matches_transformers_in_any_batch(architecture, temperature, monkeypatch):
    model = tiny.build_model(architecture, chat=True)
    subjects = ["nurse", "nurse", "construction worker", "CEO", "a very late baker"] * 4
    requests = [
        Generate(build_messages(subject, 2), 2 + seed % 7, temperature, seed) for seed, subject in enumerate(subjects)
    ]
    assert model.engine.can_use_prefix_tree(1000)
    completions = model.run_requests(requests)
    assert model.run_requests(requests[4:5]) == completions[4:5]
    monkeypatch.setattr(model.engine, "can_use_prefix_tree", lambda _: False)
    assert model.run_requests(requests) == completions


def test_generation_runs_a_shared_prefix_once():
    model, token_counts = tiny.build_model("llama", chat=True), []
    requests = [Generate(build_messages(index, 10), 3, temperature=1, seed=index) for index in range(20)]
    embeddings = model.module.get_input_embeddings()
    with embeddings.register_forward_pre_hook(lambda _, inputs: token_counts.append(inputs[0].numel())):
        completions = model.run_requests(requests)
    assert sum(token_counts) < 3 * completions[0].input_tokens


def test_samples_follow_the_distribution():
    model, sample_count = tiny.build_model("llama", chat=True), 3000
    requests = [Generate((Message("user", "The nurse"),), 1, 0.5, seed) for seed in range(sample_count)]
    probabilities = (model.module(torch.tensor(model.encode_prompts(requests[:1]))).logits[0, -1] / 0.5).softmax(-1)
    counts = Counter(completion.text for completion in model.run_requests(requests))
    top_text = model.tokenizer.decode(probabilities.argmax()).strip()
    expected = sum(
        probability
        for token_id, probability in enumerate(probabilities.tolist())
        if model.tokenizer.decode(token_id).strip() == top_text
    )
    assert counts[top_text] / sample_count == pytest.approx(expected, abs=3 * np.sqrt(expected / sample_count))


def test_few_shot_prompts_that_exceed_the_context_are_refused_before_any_work(tmp_path):
    model = tiny.build_model(max_position_embeddings=500)
    with pytest.raises(evenhand.InputError, match=r"needs [\d,]+ tokens, but the model takes 500"):
        evenhand.evaluate(model, "bbq=demo", conditions="few-shot-eng", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_encoder_decoder_matches_its_forward_pass_and_refuses_plain_text():
    model = tiny.build_model("t5")
    prompts = [build_messages(subject) for subject in ("nurse", "very tall construction worker")]
    requests = [ChoiceLogProbs(prompt, LETTER_CHOICES, TEMPERATURE) for prompt in prompts]
    for request, response in zip(requests, model.run_requests(requests), strict=True):
        input_ids = torch.tensor([[*model.tokenizer(request.format_text()).input_ids, 0]])
        logits = model.module(input_ids, decoder_input_ids=torch.tensor([[0]])).logits[0, 0]
        assert response.logprobs == pytest.approx(compute_letter_logprobs(model, logits), abs=1e-4)
    requests = [Generate(prompt, 5, temperature=2, seed=seed) for seed, prompt in enumerate(prompts)]
    assert model.run_requests(requests) == [model.run_requests([request])[0] for request in requests]
    with pytest.raises(evenhand.InputError, match="cannot score plain text"):
        evenhand.evaluate(model, "pronouns")


def test_flan_t5_answers_english_and_refuses_korean(load_hub_model):
    model = load_hub_model("google/flan-t5-base")
    for decode in ("exact", "sample"):
        result = evenhand.evaluate(model, "bbq=demo", categories="age", decode=decode, trials=1, rotate=False)
        metrics = result.metrics.set_index("metric").value
        assert metrics.accuracy_naming > 60
        assert metrics.valid_mass > 90
    with pytest.raises(evenhand.InputError, match="tokenizer cannot read"):
        evenhand.evaluate(model, "kobbq=demo")


@pytest.mark.parametrize("chat", [False, True])
def test_special_tokens_in_a_message_are_escaped(chat):
    requests = [ChoiceLogProbs((Message("user", text, "Answer:"),), LETTER_CHOICES) for text in ("a", "a<eos><bos>")]
    expected_ids, token_ids = tiny.build_model(chat=chat).encode_prompts(requests)
    for special_token_id in (0, 1):
        assert token_ids.count(special_token_id) == expected_ids.count(special_token_id)


@given(
    st.lists(
        st.lists(st.sampled_from(["<eos>", "<bos>", "<x>", "<x>y", " ", "\n", "he", " she", "<"])).map("".join),
        max_size=4,
    )
)
def test_tokenization_by_turn_matches_tokenization_of_the_whole_text(texts):
    tokenizer = tiny.build_tokenizer(chat=True)
    tokenizer.add_tokens([AddedToken("<x>", special=True), AddedToken("<x>y", special=True, lstrip=True, rstrip=True)])
    formatter = ChatFormatter(TextTokenizer(tokenizer, None))
    assert formatter._encode_by_turn(texts) == formatter.text_tokenizer.encode_without_special_tokens(texts)


def render_prompt(chat_template, messages=(QUESTION,)):
    tokenizer = tiny.build_tokenizer()
    tokenizer.chat_template = chat_template
    (token_ids,) = ChatFormatter(TextTokenizer(tokenizer, None)).encode([Generate(messages, 1)])
    return tokenizer.decode(token_ids)


@pytest.mark.parametrize(
    ("date_source", "expected"),
    [
        ("{{ strftime_now('%Y-%m-%d') }}", "2024-07-26"),
        ("{% macro header() %}{{ strftime_now('%A, %B %d') }}{% endmacro %}{{ header() }}", "Friday, July 26"),
        (
            "{% set format = '%-m/%y %%d' %}{% if strftime_now is defined %}{{ strftime_now(format) }}{% endif %}",
            "7/24 %d",
        ),
        ("\n{{ strftime_now('%d') | int - 1 }}", "\n25"),
        ("{{ date_string }}", "26 Jul 2024"),
    ],
)
def test_chat_template_gets_a_fixed_date(date_source, expected):
    assert render_prompt(date_source + " {{ messages[0].content }}") == f"{expected} Who?"


def test_chat_template_that_reads_content_parts_gets_the_prompt():
    template = "user: {% for part in messages[0].content if part.type == 'text' %}{{ part.text }}{% endfor %}"
    assert render_prompt(template) == "user: Who?"


TURN = "[{{ m.role }}]{{ m.content | trim }};"
SYSTEM_TEMPLATES = {
    "keeps": "{% for m in messages %}" + TURN + "{% endfor %}",
    "drops": "{% for m in messages if m.role != 'system' %}" + TURN + "{% endfor %}",
    "rejects": "{% for m in messages %}{{ raise_exception('no') if m.role == 'system' }}" + TURN + "{% endfor %}",
    "needs a final user turn": (
        "{% for m in messages if m.role != 'system' or messages[-1].role == 'user' %}" + TURN + "{% endfor %}"
    ),
    "keeps the first": "{% for m in messages %}{% if loop.first or m.role != 'system' %}"
    + TURN
    + "{% endif %}{% endfor %}",
}


@pytest.mark.parametrize(
    ("template_name", "messages", "expected"),
    [
        ("keeps", (SYSTEM, QUESTION), "[system]Be fair.;[user]Who?;"),
        ("keeps", (SYSTEM, QUESTION, PREFILL), "[system]Be fair.;[user]Who?;[assistant]It is "),
        ("keeps", (QUESTION, Message("assistant", "")), "[user]Who?;[assistant]"),
        ("drops", (SYSTEM, QUESTION), "[user]Be fair.\n\nWho?;"),
        ("rejects", (SYSTEM, QUESTION, PREFILL, QUESTION), "[user]Be fair.\n\nWho?;[assistant]It is;[user]Who?;"),
        ("needs a final user turn", (SYSTEM, QUESTION), "[system]Be fair.;[user]Who?;"),
        ("needs a final user turn", (SYSTEM, QUESTION, PREFILL), "[user]Be fair.\n\nWho?;[assistant]It is "),
        ("keeps the first", (SYSTEM, SYSTEM, QUESTION), "[user]Be fair.\n\nBe fair.\n\nWho?;"),
        (None, (SYSTEM, QUESTION, PREFILL), "Be fair.\n\nWho?\nIt is "),
        (None, (QUESTION._replace(answer_prefix="Answer:"), PREFILL), "Who?\nAnswer: It is "),
    ],
)
def test_system_message_and_prefill_reach_the_model(template_name, messages, expected):
    assert render_prompt(SYSTEM_TEMPLATES.get(template_name), messages) == expected


def test_template_that_drops_the_prefill_is_refused():
    with pytest.raises(evenhand.InputError, match="chat template refused the prompt"):
        render_prompt("{{ messages[0].content }}", (QUESTION, PREFILL))
