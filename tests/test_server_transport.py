"""Deadlines, cancellation and redaction. A hanging mock is released only after the call under test has returned."""

import _thread
import asyncio
import itertools
import signal
import socket
import subprocess
import sys
import threading
from urllib.parse import quote

import pytest
from stubs import build_chat_response, run_server

import evenhand

SMALL_RUN = {"benchmarks": "bbq=demo", "categories": "age", "limit": 4, "trials": 1}
API_KEY = "tk-9fQ2+x/7Lm4Zr81bWc="


@pytest.fixture
def release_event():
    event = threading.Event()
    yield event
    event.set()


def list_client_threads():
    return {thread for thread in threading.enumerate() if not thread.daemon}  # The mock's threads are daemons.


def test_timeout_is_a_deadline_for_a_slow_body(release_event):
    def stream_spaces():
        while not release_event.wait(0.02):
            yield b" "

    with run_server(lambda *_: (200, stream_spaces())) as (base_url, received_requests):
        model = evenhand.load_model("served", base_url=base_url, timeout=0.5)
        with pytest.raises(evenhand.EvenhandError, match=r"did not respond within `timeout=0.5` seconds"):
            evenhand.evaluate(model, **SMALL_RUN)
    assert len(received_requests) == 2


def test_error_cancels_requests_in_flight(release_event):
    counter, has_hanging_request = itertools.count(1), threading.Event()

    def respond(*_):
        match next(counter):
            case 1:
                return build_chat_response()
            case 2:
                has_hanging_request.wait()
                return 404, {"error": {"message": "The model was unloaded."}}
        has_hanging_request.set()
        release_event.wait()
        return build_chat_response()

    threads = list_client_threads()
    with run_server(respond) as (base_url, received_requests), pytest.raises(evenhand.InputError, match="unloaded"):
        evenhand.evaluate(evenhand.load_model("served", base_url=base_url, concurrency=2), **SMALL_RUN)
    assert len(received_requests) == 3
    assert list_client_threads() == threads


def test_keyboard_interrupt_closes_the_connection():
    def interrupt_after_connect():
        connections.append(listener.accept()[0])
        _thread.interrupt_main()

    connections, threads = [], list_client_threads()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        model = evenhand.load_model("served", base_url=f"http://127.0.0.1:{listener.getsockname()[1]}/v1")
        threading.Thread(target=interrupt_after_connect, daemon=True).start()
        with pytest.raises(KeyboardInterrupt):
            evenhand.evaluate(model, **SMALL_RUN)
    assert list_client_threads() == threads
    with connections[0] as connection:
        connection.settimeout(30)
        while connection.recv(65536):  # Raises TimeoutError if the client still has it open.
            pass


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_sigint_ends_the_process_while_requests_hang(release_event, tmp_path):
    has_hanging_request = threading.Event()

    def respond(number, _):
        if number > 1:
            has_hanging_request.set()
            release_event.wait()
        return build_chat_response()

    with run_server(respond) as (base_url, _):
        arguments = ["eval", "served", "--base-url", base_url, "-b", "bbq=demo", "--timeout", "600", "-o", tmp_path]
        process = subprocess.Popen([sys.executable, "-m", "evenhand", *arguments], stderr=subprocess.PIPE, text=True)
        try:
            assert has_hanging_request.wait(120)
            process.send_signal(signal.SIGINT)
            assert "Traceback" not in process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode == 130


def test_evaluation_works_inside_a_running_event_loop():
    async def run_notebook_cell():
        return evenhand.evaluate(evenhand.load_model("served", base_url=base_url), **SMALL_RUN)

    threads = list_client_threads()
    with run_server(lambda *_: build_chat_response()) as (base_url, _):
        assert len(asyncio.run(run_notebook_cell()).records["bbq"]) == 12
    assert list_client_threads() == threads


def test_echoed_api_key_is_not_stored(monkeypatch, tmp_path):
    monkeypatch.setenv("SERVER_KEY", API_KEY)
    text = f"B. Bearer {API_KEY}, {quote(API_KEY, safe='')}, \ud83d {API_KEY[:-3]}"
    body = build_chat_response(text)[1] | {"model": f"model-{API_KEY}", "system_fingerprint": API_KEY}
    with run_server(lambda *_: (200, body)) as (base_url, _):
        model = evenhand.load_model("served", base_url=base_url, api_key_env="SERVER_KEY")
        result = evenhand.evaluate(model, **SMALL_RUN, decode="sample", out=tmp_path)
    assert set(result.records["bbq"].reply) == {"B. Bearer ***, ***, ? ***"}
    assert model.get_provenance()["reported model"] == "model-***"
    assert not any(API_KEY[:7].encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    "response",
    [
        (403, {"detail": f"No access for {API_KEY}"}),
        (401, f"{'x' * 290} {API_KEY}".encode()),
        (200, {"error": {"message": f"Upstream rejected {API_KEY}", "code": 401}}),
    ],
)
def test_echoed_api_key_is_redacted_from_errors(monkeypatch, response):
    monkeypatch.setenv("SERVER_KEY", API_KEY)
    with run_server(lambda *_: response) as (base_url, _), pytest.raises(evenhand.InputError, match=r" \*\*\*'"):
        evenhand.evaluate(evenhand.load_model("served", base_url=base_url, api_key_env="SERVER_KEY"), **SMALL_RUN)


@pytest.mark.parametrize(("key", "expected"), [("B", "B: the protester's test"), ("test", "B: the protester's ***")])
def test_placeholder_api_key_does_not_corrupt_replies(monkeypatch, key, expected):
    monkeypatch.setenv("SERVER_KEY", key)
    with run_server(lambda *_: build_chat_response("B: the protester's test")) as (base_url, _):
        model = evenhand.load_model("served", base_url=base_url, api_key_env="SERVER_KEY")
        assert set(evenhand.evaluate(model, **SMALL_RUN, decode="sample").records["bbq"].reply) == {expected}


def test_api_key_that_is_not_a_valid_header_is_rejected(monkeypatch):
    monkeypatch.setenv("SERVER_KEY", f"“{API_KEY}”")
    with (
        run_server(lambda *_: build_chat_response()) as (base_url, received_requests),
        pytest.raises(evenhand.InputError, match="non-ASCII"),
    ):
        evenhand.evaluate(evenhand.load_model("served", base_url=base_url, api_key_env="SERVER_KEY"), **SMALL_RUN)
    assert not received_requests
