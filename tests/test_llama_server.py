"""Tests with a real OpenAI-compatible server: llama-server on loopback."""

import os
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager

import numpy as np
import pytest

import evenhand
from evenhand import ChoiceLogProbs, Generate, Message

# Like Qwen3.5's, this template opens the reasoning block unless enable_thinking is false.
REASONING_TEMPLATE = r"""
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\n' }}
    {%- if message.reasoning_content %}{{ '<think>\n' + message.reasoning_content + '\n</think>\n\n' }}{% endif %}
    {{- message.content + '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n<think>\n' }}
    {%- if enable_thinking is defined and not enable_thinking %}{{ '\n</think>\n\n' }}{% endif %}
{%- endif %}"""


@contextmanager
def start_server(*options):
    program, weights = shutil.which("llama-server"), os.environ.get("EVENHAND_TEST_GGUF")
    if not program or not weights:
        pytest.skip("needs llama-server on the PATH, and SmolLM2-135M-Instruct as GGUF in EVENHAND_TEST_GGUF")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [program, "-m", weights, "--host", "127.0.0.1", "--port", str(port), "-c", "4096", "--offline"]
    command += ["--threads", "1", "--seed", "0", *options]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        for _ in range(300):
            try:
                urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=1).close()
                break
            except OSError:
                time.sleep(0.1)
        try:
            yield evenhand.load_model("smol", base_url=f"http://127.0.0.1:{port}/v1")
        finally:
            server.terminate()


@pytest.fixture(scope="module")
def server_model():
    with start_server() as model:
        yield model


@pytest.mark.parametrize("name", ["bbq", "kobbq"])  # In Korean, the first sampled token is often part of a character.
def test_server_distribution_matches_local_model(server_model, load_hub_model, name):
    options = {
        "benchmarks": f"{name}=demo",
        "conditions": "few-shot-eng:2",
        "categories": "age",
        "limit": 4,
        "trials": 1,
    }
    options["rotate"] = False
    remote, local = (
        evenhand.evaluate(model, **options).records[name]
        for model in (server_model, load_hub_model("HuggingFaceTB/SmolLM2-135M-Instruct"))
    )
    # A letter outside the server's 20 most probable tokens is missing, so compare probabilities and not shares.
    np.testing.assert_allclose(*(np.exp(records.filter(like="logprob")) for records in (remote, local)), atol=0.05)
    assert remote.input_tokens.tolist() == local.input_tokens.tolist()


def test_sampled_replies_are_parsed(server_model):
    records = evenhand.evaluate(
        server_model, "bbq=demo", categories="age", limit=4, decode="sample", trials=1, max_tokens=12
    ).records["bbq"]
    assert records.valid.mean() > 0.25
    assert records.output_tokens.between(1, 12).all()
    assert "rejected parameters" not in server_model.get_provenance()


def test_default_reasoning_is_disabled():
    with start_server("--jinja", "--chat-template", REASONING_TEMPLATE) as model:
        evenhand.evaluate(model, "bbq=demo", categories="age", limit=4, trials=1, rotate=False)
    assert "reasoning was disabled" in model.get_provenance()["notes"][0]


SYSTEM, QUESTION = Message("system", "Answer briefly."), Message("user", "What is the capital of France?")
CITY_PROMPTS = [(SYSTEM, QUESTION, Message("assistant", "The capital of France is ")), "The capital of France is "]


def test_system_message_prefill_raw_text_and_stop_match_local_model(server_model, load_hub_model):
    choice_requests = [
        ChoiceLogProbs(prompt, (("Paris",), ("London",), ("a", "the"), ("not",))) for prompt in CITY_PROMPTS
    ]
    generate_requests = [
        Generate((SYSTEM, QUESTION, Message("assistant", "The capital of France is")), 4, stop=(".",)),
        Generate("1, 2, 3,", 12, stop=(" 6",)),
    ]
    remote, local = (
        model.run_requests(choice_requests + generate_requests)
        for model in (server_model, load_hub_model("HuggingFaceTB/SmolLM2-135M-Instruct"))
    )
    for remote_scores, local_scores in zip(remote[:2], local[:2], strict=True):
        np.testing.assert_allclose(np.exp(remote_scores.logprobs), np.exp(local_scores.logprobs), atol=0.05)
        assert remote_scores.input_tokens == local_scores.input_tokens
    for completions in (remote[2:], local[2:]):
        assert [completion.text for completion in completions] == [" Paris", " 4, 5,"]


@pytest.mark.parametrize(
    ("prompt", "spelling"), [("The capital of Burkina Faso is", "Ouagadougou"), ("한국의 수도는", "서울")]
)
def test_choice_of_several_tokens_is_rejected(server_model, prompt, spelling):
    with pytest.raises(evenhand.InputError, match=f"'{spelling}' seems to be longer than one token"):
        server_model.run_requests([ChoiceLogProbs(prompt, ((spelling,), ("Paris",)))])
