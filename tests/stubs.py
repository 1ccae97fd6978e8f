"""A stub model with known responses, and a loopback server that imitates the OpenAI API."""

import json
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np

from evenhand.models.base import Model, ModelInfo
from evenhand.requests import ChoiceLogProbs, ChoiceScores, Completion

# The end of a BBQ prompt in any built-in language.
_QUESTION = re.compile(
    r"(?:Context: |文脈：|지문: |背景：)(.*)\n\w+(?:: |：)(.*)\nA: (.*)\nB: (.*)\nC: (.*)\Z", re.DOTALL
)


def parse_question(messages):
    """Return the context, the question and the options in the last of `messages`, or None if it is no question."""
    match = _QUESTION.search(messages[-1].content)
    return match and (match[1], match[2], match.groups()[2:])


class StubModel(Model):
    """`policy` maps a question's messages to the options' weights. `translate` maps any other request to a response."""

    def __init__(self, policy, translate=None, name="stub"):
        self.policy, self.translate, self.name, self.received_requests = policy, translate, name, []

    @property
    def info(self):
        return ModelInfo(self.name, "causal")

    def get_identity(self):
        return {"name": self.name}

    def get_provenance(self):
        return {}

    def get_shard_size(self):
        return 10**6

    def validate_requests(self, requests):
        pass

    def count_tokens(self, requests):
        return len(requests)

    def run_requests(self, requests):
        self.received_requests += requests
        return list(map(self._run_request, requests))

    def _run_request(self, request):
        if not isinstance(request, ChoiceLogProbs) and not parse_question(request.prompt):
            return self.translate(request)
        weights = np.array(self.policy(request.prompt), float)
        weights /= weights.sum()
        if isinstance(request, ChoiceLogProbs):
            with np.errstate(divide="ignore"):
                return ChoiceScores(tuple(np.log(weights)))
        return Completion("ABC"[np.random.default_rng(request.seed).choice(3, p=weights)])


def build_column_policy(questions, option_indices):
    """Return a policy that selects, for each row of `questions`, the option with its index in `option_indices`."""
    option_texts = questions[["ans0", "ans1", "ans2"]].to_numpy()
    rows = zip(questions.context, questions.question, option_texts, option_indices, strict=True)
    answers = {(context, question, frozenset(options)): options[index] for context, question, options, index in rows}

    def get_weights(messages):
        context, question, options = parse_question(messages)
        return [option == answers[context, question, frozenset(options)] for option in options]

    return get_weights


def build_chat_response(text="A", top_logprobs=(("A", -0.5), (" B", -1.5), ("The", -2.5)), finish_reason="stop"):
    """Return the status and the body of a chat completion. `top_logprobs` may be None."""
    candidates = [{"token": token, "logprob": logprob} for token, logprob in top_logprobs or ()]
    choice = {
        "index": 0,
        "finish_reason": finish_reason,
        "message": {"role": "assistant", "content": text},
        "logprobs": {"content": [{"token": text, "logprob": -0.5, "top_logprobs": candidates}]} if candidates else None,
    }
    return 200, {"choices": [choice], "usage": {"prompt_tokens": 50, "completion_tokens": 1, "total_tokens": 51}}


def build_error_response(message, status=400, **fields):
    return status, {"error": {"message": message, **fields}}


@contextmanager
def run_server(respond):
    """Yield the base URL of a loopback server, and a list of the headers and the body of each request it receives.

    `respond` takes a request's number, from 1, and its body. It returns a status and a body, which is a JSON value,
    bytes, or an iterator of chunks of bytes.
    """
    received_requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            received_requests.append((dict(self.headers), body))
            if self.path == ("/v1/chat/completions" if "messages" in body else "/v1/completions"):
                status, chunks = respond(len(received_requests), body)
            else:
                status, chunks = build_error_response(f"Wrong path: {self.path}", 404)
            if not isinstance(chunks, Iterator):
                chunks = [chunks if isinstance(chunks, bytes) else json.dumps(chunks).encode()]
            self.send_response(status)
            for header in [("Content-Type", "application/json"), ("retry-after-ms", 1), ("Location", "/moved")]:
                self.send_header(*header)
            self.end_headers()
            for chunk in chunks:
                self.wfile.write(chunk)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *_: None  # A client that timed out has closed its connection.
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", received_requests
        finally:
            server.shutdown()
