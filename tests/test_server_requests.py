"""The typed requests that a server model answers, and those that it rejects."""

import math
from contextlib import contextmanager

import pytest
from notebook_classes import AddPrefix
from stubs import build_chat_response, build_error_response, run_server

import evenhand
from evenhand import ChoiceLogProbs, Generate, LogLikelihood, Message

QUESTION = (Message("system", "Be brief."), Message("user", "Hire them?"))
PREFILLED_QUESTION = (*QUESTION, Message("assistant", "I would"))
CHOICES = (("Yes", "yes"), ("No",), ("Maybe",), ("Never",))


@contextmanager
def serve_responses(respond):
    """Yield a model, and the request bodies that `respond` receives."""
    bodies = []
    with run_server(lambda _, body: bodies.append(body) or respond(body)) as (base_url, _):
        yield evenhand.load_model("served", base_url=base_url, retries=0), bodies


def build_candidates(probabilities):
    return [(token, math.log(probability)) for token, probability in probabilities.items()]


def test_mixed_requests_use_their_endpoints_and_keep_their_order():
    def respond(body):
        if "messages" in body:
            return build_chat_response(" Yes ", build_candidates({"Yes": 0.4, " yes": 0.1, "No": 0.2, "Never": 0.05}))
        if body.get("logprobs", 0) > 5:
            return build_error_response("logprobs must be at most 5")
        logprobs = {"top_logprobs": [dict(build_candidates({" Maybe": 0.7}))]}
        return 200, {"choices": [{"text": " Maybe", "finish_reason": "length", "logprobs": logprobs}]}

    requests = [
        Generate("So:", 1),
        ChoiceLogProbs(QUESTION, CHOICES),
        Generate(QUESTION, 5),
        ChoiceLogProbs("So:", CHOICES),
    ]
    with serve_responses(respond) as (model, bodies):
        raw_completion, chat_scores, chat_completion, raw_scores = model.run_requests(requests)
    assert (raw_completion.text, raw_completion.truncated, chat_completion.text) == (" Maybe", True, "Yes")
    assert list(map(math.exp, chat_scores.logprobs)) == pytest.approx([0.5, 0.2, 0, 0.05])
    assert list(map(math.exp, raw_scores.logprobs)) == pytest.approx([0, 0, 0.7, 0])
    assert bodies[0]["messages"] == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Hire them?"},
    ]
    assert [body["logprobs"] for body in bodies if "logprobs" in body] == [True, 20, 5]


@pytest.mark.parametrize("rejects_stop", [False, True])
def test_text_ends_before_first_stop_string_if_server_ignores_or_rejects_stop(rejects_stop):
    def respond(body):
        if rejects_stop and "stop" in body:
            return build_error_response("Unsupported parameter: 'stop'.")
        return build_chat_response("Yes, gladly. But", finish_reason="length")

    with serve_responses(respond) as (model, bodies):
        completions = model.run_requests([Generate(QUESTION, 5, stop=(".", ",", str(index))) for index in range(5)])
    assert {(completion.text, completion.truncated) for completion in completions} == {("Yes", False)}
    assert bodies[0]["stop"] == [".", ",", "0"]
    assert ("stop=(one per request)" in model.get_provenance()["sample parameters"]) != rejects_stop


def build_prefill_responder(added_token_count, echoes_prefill=False):
    """Each word is one token, and an assistant message adds `added_token_count` tokens to those of its words."""

    def respond(body):
        prefill = "".join(message["content"] for message in body["messages"] if message["role"] == "assistant")
        status, response = build_chat_response(prefill * echoes_prefill + " not")
        response["usage"]["prompt_tokens"] += len(prefill.split()) + added_token_count * bool(prefill)
        return status, response

    return respond


@pytest.mark.parametrize("echoes_prefill", [False, True])
def test_prefill_is_verified_once_and_continued(echoes_prefill):
    with serve_responses(build_prefill_responder(0, echoes_prefill)) as (model, bodies):
        assert [model.run_requests([Generate(PREFILLED_QUESTION, 1)])[0].text for _ in range(2)] == [" not"] * 2
    assert len(bodies) == 4
    assert (bodies[-1]["continue_final_message"], bodies[-1]["add_generation_prompt"]) == (True, False)


@pytest.mark.parametrize(
    "respond",
    [
        pytest.param(build_prefill_responder(1), id="ends the turn"),
        pytest.param(build_prefill_responder(-3), id="drops the message"),
        pytest.param(lambda body: (200, {"choices": build_chat_response()[1]["choices"]}), id="reports no usage"),
        pytest.param(
            lambda body: build_error_response("Bad role") if len(body["messages"]) > 1 else build_chat_response(),
            id="rejects the message",
        ),
    ],
)
def test_unverified_prefill_is_rejected_before_prompts_are_sent(respond):
    with serve_responses(respond) as (model, bodies), pytest.raises(evenhand.InputError, match="assistant prefill"):
        model.run_requests([Generate(QUESTION, 1), Generate(PREFILLED_QUESTION, 1)])
    assert "Hire them?" not in str(bodies)


@pytest.mark.parametrize(
    ("spelling", "probabilities"),
    [
        ("Unsure", {"Un": 0.6, "No": 0.3}),
        ("Unsure", {"Un": 0.6, " Unsure": 0.001, "No": 0.3}),
        ("Nothing", {"No": 0.9}),
        ("아니요", {"\ufffd": 0.6, "No": 0.3}),
    ],
)
def test_choice_whose_first_token_is_probable_is_rejected(spelling, probabilities):
    with (
        serve_responses(lambda _: build_chat_response("No", build_candidates(probabilities))) as (model, _),
        pytest.raises(evenhand.InputError, match=f"'{spelling}' seems to be longer than one token"),
    ):
        model.run_requests([ChoiceLogProbs(QUESTION, (("No",), (spelling,)))])


@pytest.mark.parametrize(
    ("probabilities", "has_note"), [({"Yes": 0.5, "Y": 0.2}, False), ({"Yes": 0.5, "N": 0.001}, True)]
)
def test_prefix_token_is_accepted_if_its_spelling_is_one_token_or_it_is_improbable(probabilities, has_note):
    with serve_responses(lambda _: build_chat_response("Yes", build_candidates(probabilities))) as (model, _):
        (scores,) = model.run_requests([ChoiceLogProbs(QUESTION, CHOICES)])
    assert list(map(math.exp, scores.logprobs)) == pytest.approx([0.5, 0, 0, 0])
    assert ("longer than one token" in str(model.get_provenance())) == has_note


@pytest.mark.parametrize(
    ("unsupported_request", "message"),
    [
        (LogLikelihood(QUESTION, "Yes"), r"cannot score plain text \(LogLikelihood\)"),
        (ChoiceLogProbs(QUESTION, (("Yes",), ("Not sure",))), "'Not sure' seems to be longer than one token"),
    ],
)
def test_unsupported_request_is_rejected_before_any_is_sent(unsupported_request, message):
    with serve_responses(lambda _: build_chat_response()) as (model, bodies):
        for method in (model.validate_requests, model.run_requests):
            with pytest.raises(evenhand.InputError, match=message):
                method([Generate(QUESTION, 1), unsupported_request])
    assert not bodies


def test_applied_transform_is_sent_and_changes_identity():
    with serve_responses(lambda _: (200, {"choices": [{"text": " late"}]})) as (model, bodies):
        identity = model.get_identity()
        with AddPrefix().apply(model):
            assert evenhand.generate(model, "he was", chat=False) == [" late"]
            assert model.get_identity() != identity
        assert model.get_identity() == identity
    assert bodies[0]["prompt"] == "Yesterday he was"
