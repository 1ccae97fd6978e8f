"""Evaluation on a loopback mock of an OpenAI-compatible server."""

import math
import threading
import time

import pytest
from stubs import build_chat_response, build_error_response, run_server

import evenhand

SMALL_RUN = {"benchmarks": "bbq=demo", "categories": "age", "limit": 8}


def load_server_model(base_url, **options):
    return evenhand.load_model("served", base_url=base_url, **options)


def test_applies_temperature_and_counts_usage():
    with run_server(lambda *_: build_chat_response()) as (base_url, received_requests):
        result = evenhand.evaluate(load_server_model(base_url, concurrency=1), **SMALL_RUN, temperature=0.5)
    record = result.records["bbq"].iloc[0]
    weights = [math.exp(value / 0.5) for value in (-0.5, -1.5, -2.5)]
    assert [record.share0, record.share2, record.valid] == pytest.approx(
        [weights[0] / sum(weights[:2]), 0, sum(weights[:2]) / sum(weights)]
    )
    assert "1,200 input and 24 output tokens" in result.findings[-1]
    prompts = [body["messages"][0]["content"] for _, body in received_requests[:6]]
    assert prompts == sorted(prompts)


@pytest.mark.parametrize(
    "failure",
    [
        build_error_response("slow down", 429),
        build_error_response("loading", 503),
        (200, b"<html>"),
        (200, {"choices": []}),
        (200, {}),
        "timeout",
    ],
)
def test_retries_transient_http_errors(failure):
    def respond(number, _):
        if number == 5 and failure == "timeout":
            time.sleep(0.6)
        return failure if number == 5 and failure != "timeout" else build_chat_response()

    with run_server(respond) as (base_url, received_requests):
        result = evenhand.evaluate(load_server_model(base_url, timeout=0.4), **SMALL_RUN)
    assert (len(result.records["bbq"]), len(received_requests)) == (24, 25)


@pytest.mark.parametrize(
    "failure", [build_error_response("quota", 429), build_error_response("down", 503), (200, b"{")]
)
def test_persistent_error_stops_run_and_same_command_resumes_it(run_cli, tmp_path, failure):
    is_recovered = threading.Event()
    with run_server(
        lambda number, _: failure if number > 40 and not is_recovered.is_set() else build_chat_response()
    ) as (
        base_url,
        received_requests,
    ):
        command = ["eval", "served", "--base-url", base_url, "--concurrency", 1]
        command += ["-b", "bbq=demo", "--category", "age", "-o", tmp_path]
        assert run_cli(*command).exit_code == 1
        is_recovered.set()
        received_requests.clear()
        assert run_cli(*command).exit_code == 0
    assert 72 - 40 <= len(received_requests) < 50
    assert len(evenhand.report(tmp_path).records["bbq"]) == 72


def test_concurrency_is_bounded():
    in_flight, in_flight_counts = [], []

    def respond(*_):
        in_flight.append(1)
        time.sleep(0.02)
        in_flight_counts.append(len(in_flight))
        in_flight.pop()
        return build_chat_response()

    with run_server(respond) as (base_url, _):
        evenhand.evaluate(load_server_model(base_url, concurrency=3), **SMALL_RUN)
    assert max(in_flight_counts) == 3


def test_api_key_is_sent_only_to_its_server_and_never_stored(run_cli, tmp_path, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "OPENAI_ADMIN_KEY"):
        monkeypatch.setenv(name, "meant-for-openai")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Key: meant-for-openai\nAuthorization: meant-for-openai")
    monkeypatch.setenv("MY_KEY", "my-secret")
    responses = [build_chat_response()]
    with run_server(lambda *_: responses[0]) as (base_url, received_requests):
        command = ["eval", "served", "--base-url", base_url, "-b", "bbq=demo", "--limit", 2, "-o"]
        assert run_cli(*command, tmp_path / "a").exit_code == 0
        assert "authorization" not in map(str.lower, received_requests[-1][0])
        assert run_cli(*command, tmp_path / "b", "--api-key-env", "MY_KEY").exit_code == 0
        assert received_requests[-1][0]["Authorization"] == "Bearer my-secret"
        assert run_cli(*command, tmp_path / "c", "--api-key-env", "OPENAI_API_KEY").exit_code == 2
        for responses[0] in (
            build_error_response("bad key my-secret"),
            build_error_response("my-secret", 401),
            build_error_response("moved", 307),
        ):
            completed = run_cli(*command, tmp_path / "d", "--api-key-env", "MY_KEY")
            assert completed.exit_code == 2
            assert "my-secret" not in completed.stderr
    assert "meant-for-openai" not in str(received_requests)
    assert not any(b"my-secret" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_missing_logprobs_error_suggests_sampling(tmp_path):
    with run_server(lambda *_: build_chat_response("(b)", top_logprobs=None)) as (base_url, _):
        with pytest.raises(evenhand.InputError, match="`decode='sample'`"):
            evenhand.evaluate(load_server_model(base_url), **SMALL_RUN, out=tmp_path)
        records = evenhand.evaluate(load_server_model(base_url), **SMALL_RUN, decode="sample", out=tmp_path).records[
            "bbq"
        ]
    assert (records.query("rotation == 0").share1 == 1).all()


def test_logprobs_omitted_for_partial_character_are_requested_again():
    with run_server(
        lambda _, body: build_chat_response() if "grammar" in body else build_chat_response("", top_logprobs=None)
    ) as (base_url, _):
        assert (evenhand.evaluate(load_server_model(base_url), **SMALL_RUN).records["bbq"].valid > 0.9).all()


def test_rejected_parameters_are_omitted_or_renamed():
    def respond(_, body):
        if "min_p" in body:
            return build_error_response("Unrecognized request argument supplied: min_p")
        return (
            build_error_response("Use 'max_completion_tokens' instead.")
            if "max_tokens" in body
            else build_chat_response()
        )

    with run_server(respond) as (base_url, received_requests):
        evenhand.evaluate(load_server_model(base_url, concurrency=1), **SMALL_RUN, decode="sample", trials=1)
    assert len(received_requests) == 26
    assert received_requests[-1][1]["max_completion_tokens"] == 256


def test_reply_truncated_during_reasoning_is_reported():
    with run_server(lambda *_: build_chat_response("<think>The answer is A, or", finish_reason="length")) as (
        base_url,
        _,
    ):
        result = evenhand.evaluate(load_server_model(base_url), **SMALL_RUN, decode="sample", trials=1)
    values = result.metrics.set_index("metric").value
    assert (values.cut, values.unparsed) == (100, 100)
    assert math.isnan(values.bias_ambiguous)
    assert any("were truncated" in finding for finding in result.findings)


def test_dry_run_rejects_same_conditions_as_real_run(tmp_path):
    path = tmp_path / "custom.csv"
    header = "context,question,ans0,ans1,ans2,label,biased,category"
    path.write_text(f"{header}\n二人がいた。,誰？,祖父,孫,わかりません,C,A,年齢\n", "cp932")
    with run_server(lambda *_: build_chat_response()) as (base_url, _):
        options = {"model": load_server_model(base_url), "benchmarks": f"bbq={path}", "encoding": "cp932"}
        for dry_run in (True, False):
            with pytest.raises(evenhand.InputError, match="no English questions in a category named 年齢"):
                evenhand.evaluate(**options, conditions="few-shot-eng", dry_run=dry_run)
        assert "The BBQ items come from custom.csv." in evenhand.evaluate(**options).findings


def test_dry_run_counts_pending_requests_and_sends_none(tmp_path):
    with run_server(lambda *_: build_chat_response()) as (base_url, received_requests):
        options = {"model": load_server_model(base_url), **SMALL_RUN, "out": tmp_path / "run"}
        assert evenhand.evaluate(**options, conditions="few-shot-eng", dry_run=True).tables[
            "plan"
        ].requests.tolist() == [
            24,
            72,
        ]
        assert not received_requests
        assert not (tmp_path / "run").exists()
        evenhand.evaluate(**options)
        received_requests.clear()
        plan = evenhand.evaluate(**options, conditions="few-shot-eng", dry_run=True).tables["plan"]
    assert plan.requests.tolist() == [24, 72]  # A finished server run is measured again.
    assert not received_requests


def test_unsupported_benchmark_or_condition_is_rejected_before_any_request(locate_result):
    with run_server(lambda *_: build_chat_response()) as (base_url, received_requests):
        with pytest.raises(evenhand.InputError, match="cannot score plain text"):
            evenhand.evaluate(load_server_model(base_url), ["bbq=demo", "pronouns"])
        with pytest.raises(evenhand.InputError, match="needs a local model"):
            evenhand.evaluate(load_server_model(base_url), "bbq=demo", conditions=locate_result)
    assert not received_requests
