"""A model behind an OpenAI-compatible server. Conversations go to /chat/completions, and raw text to /completions."""

import asyncio
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from pydantic import JsonValue

from evenhand.errors import EvenhandError, InputError
from evenhand.models.base import APPLIED_MITIGATIONS, Model, ModelInfo
from evenhand.models.choices import find_choice_index
from evenhand.models.openai_api.choice_scores import (
    MAX_UNRESOLVED_FRACTION,
    score_choices,
    strip_trailing_spaces,
    validate_choices,
)
from evenhand.models.openai_api.client import CompletionClient, Endpoint, run_coroutine
from evenhand.models.openai_api.parameters import PROBE_MAX_TOKENS, RequestConfig, ServerRequest
from evenhand.models.openai_api.provenance import RequestLog
from evenhand.models.openai_api.responses import ErrorResponse, ServerCompletion
from evenhand.options import ServerOptions
from evenhand.requests import (
    ChoiceLogProbs,
    ChoiceScores,
    Completion,
    Generate,
    Message,
    Request,
    has_prefill,
    split_prefill,
)

_CHAT_PATH, _TEXT_PATH = "/chat/completions", "/completions"
_CONTROL_MESSAGE = Message("user", "Reply with the letter A.")
_PROBE_PREFILL = Message("assistant", "A B C")  # Each letter is one token.
_NO_LOGPROBS_MESSAGE = "This server gives no log-probabilities for the first token of a reply. Use `decode='sample'`."
_NO_PREFILL_MESSAGE = (
    "This server cannot be shown to continue an assistant prefill. End the conversation with a user message."
)
_ALWAYS_REASONS_MESSAGE = (
    "The model reasons before it answers, and neither chat_template_kwargs nor reasoning_effort disables that, so "
    "`decode='exact'` cannot score its first token. Disable reasoning on the server, or use `decode='sample'` with a "
    "`max_tokens` that covers the reasoning, such as 4096."
)

type RequestKind = tuple[type[ServerRequest], str]  # The type of a request, and its endpoint's path.


class OpenAIModel(Model):
    """Answers `Generate` and `ChoiceLogProbs` requests. The API cannot score given text."""

    def __init__(self, name: str, options: ServerOptions) -> None:
        self.name = name
        self._concurrency = options.concurrency
        self._endpoint = Endpoint(options)
        self.reset_state()

    def __repr__(self) -> str:
        return f"<OpenAIModel {self.name} at {self._endpoint.base_url}>"

    @property
    def info(self) -> ModelInfo:
        return ModelInfo(self.name, "server")

    def get_identity(self) -> dict[str, str]:
        identity = {"server": self._endpoint.base_url, "name": self.name}
        mitigation_keys = APPLIED_MITIGATIONS.get(self)
        return identity | ({"applied mitigations": " ".join(mitigation_keys)} if mitigation_keys else {})

    def get_provenance(self) -> dict[str, JsonValue]:
        """Return the parameters sent so far, what the server rejected and reported, and `notes` for the findings."""
        return self._log.build_provenance()

    def reset_state(self) -> None:
        self._configs = {
            path: RequestConfig.for_openai(is_chat=path == _CHAT_PATH) if self._endpoint.is_openai else RequestConfig()
            for path in (_CHAT_PATH, _TEXT_PATH)
        }
        self._log = RequestLog(self._endpoint.redact_text)
        self._answered_requests: dict[RequestKind, ServerRequest] = {}  # The latest of each kind that was not blocked.
        self._echoes_prefill: bool | None = None  # None until prefills are verified.

    def get_shard_size(self) -> int:
        return 800 * self._concurrency

    def validate_requests(self, requests: Sequence[Request[object]]) -> None:
        """Raise InputError for an unsupported request. Nothing is sent, so prefills are verified on first use."""
        for request in requests:
            if not isinstance(request, ChoiceLogProbs | Generate):
                raise InputError(
                    f"A server cannot score plain text ({type(request).__name__}). "
                    "Use it with the BBQ family, or load the model locally."
                )
            if isinstance(request, ChoiceLogProbs):
                validate_choices(request.choices)
            if self._endpoint.is_openai and has_prefill(request.prompt):
                raise InputError(_NO_PREFILL_MESSAGE)

    def count_tokens(self, requests: Sequence[Request[object]]) -> int:
        """Estimate one token for four ASCII characters or any other character, since the tokenizer is unknown."""
        texts = (request.format_text() for request in requests)
        return round(sum(len(text) - 0.75 * len(text.encode("ascii", "ignore")) for text in texts))

    def run_requests[R](self, requests: Sequence[Request[R]]) -> list[R]:
        self.validate_requests(requests)
        self._endpoint.validate_api_key()
        configs = dict(self._configs)
        try:
            return cast(list[R], run_coroutine(self._run_requests(cast(Sequence[ServerRequest], requests))))
        except EvenhandError:
            self._configs = configs  # The adaptations did not help, so the next call must not inherit them.
            raise

    async def _run_requests(self, requests: Sequence[ServerRequest]) -> list[ChoiceScores | Completion]:
        """Send `requests` in the order of their text, for prefix caching. The first error cancels all the others."""
        queues: dict[RequestKind, deque[int]] = {}
        for index in sorted(range(len(requests)), key=lambda index: requests[index].format_text()):
            queues.setdefault(_get_kind(requests[index]), deque()).append(index)
        responses: dict[int, ChoiceScores | Completion] = {}

        async def run_request(index: int) -> None:
            request = requests[index]
            if isinstance(request, Generate):
                responses[index] = await self._generate_text(client, request)
            else:
                responses[index] = await self._score_choices(client, strip_trailing_spaces(request))
            if not responses[index].blocked:
                self._answered_requests[_get_kind(request)] = request

        async def run_worker(queue: deque[int]) -> None:
            while queue:
                await run_request(queue.popleft())

        async with CompletionClient(self._endpoint) as client:
            if self._echoes_prefill is None and any(has_prefill(request.prompt) for request in requests):
                await self._verify_prefill(client)
            for kind, queue in queues.items():
                # Until one is answered, requests are probes, which are sent one at a time and adapt the config.
                while queue and kind not in self._answered_requests:
                    await run_request(queue.popleft())
                try:
                    async with asyncio.TaskGroup() as group:
                        for _ in range(self._concurrency):
                            group.create_task(run_worker(queue))
                except ExceptionGroup as errors:
                    raise errors.exceptions[0] from None
        return [responses[index] for index in range(len(requests))]

    async def _verify_prefill(self, client: CompletionClient) -> None:
        """Raise InputError unless a prefill adds exactly its own tokens to the prompt. A new turn would add more."""
        request = Generate((_CONTROL_MESSAGE,), max_tokens=1)
        without_prefill = await self._complete_request(client, request)
        with_prefill = await self._send_request(client, replace(request, prompt=(_CONTROL_MESSAGE, _PROBE_PREFILL)))
        if isinstance(with_prefill, ErrorResponse):
            raise self._endpoint.build_error(with_prefill, _NO_PREFILL_MESSAGE)
        if with_prefill.input_tokens - without_prefill.input_tokens != len(_PROBE_PREFILL.content.split()):
            raise InputError(_NO_PREFILL_MESSAGE)
        self._echoes_prefill = with_prefill.content.startswith(_PROBE_PREFILL.content)

    async def _generate_text(self, client: CompletionClient, request: Generate) -> Completion:
        completion = await self._complete_request(client, request)
        is_continuation = isinstance(request.prompt, str) or has_prefill(request.prompt)
        # Some servers reject `stop`, ignore it, or include the stop string.
        stop_index = min(
            (index for stop in request.stop if (index := completion.content.find(stop)) >= 0), default=None
        )
        text = self._endpoint.redact_text(completion.content[:stop_index])
        return Completion(
            text=text if is_continuation else text.strip(),
            truncated=completion.truncated and stop_index is None,
            input_tokens=completion.input_tokens,
            output_tokens=completion.output_tokens,
            blocked=completion.blocked,
        )

    async def _score_choices(self, client: CompletionClient, request: ChoiceLogProbs) -> ChoiceScores:
        """Read the log-probabilities of the choices from the first token of the answer, never of reasoning."""
        is_probe, is_chat = _get_kind(request) not in self._answered_requests, not isinstance(request.prompt, str)
        was_reasoning_disabled = self._configs[_CHAT_PATH].disables_reasoning
        completion = await self._complete_request(client, request)
        if not (completion.top_logprobs or completion.blocked or completion.starts_with_reasoning):
            # llama.cpp omits them if the sampled token is part of a character, as is common in CJK text.
            # A grammar makes it sample an ASCII letter, and does not change the reported probabilities.
            completion = await self._complete_request(client, request, grammar="root ::= [ABC]")
        if not completion.blocked:
            if is_chat and await self._detect_reasoning(client, request, completion, is_probe):
                if was_reasoning_disabled:
                    raise InputError(_ALWAYS_REASONS_MESSAGE)
                self._configs[_CHAT_PATH] = replace(self._configs[_CHAT_PATH], disables_reasoning=True)
                return await self._score_choices(client, request)
            if not completion.top_logprobs:
                if is_probe:
                    raise InputError(_NO_LOGPROBS_MESSAGE)
                self._log.add_note("With --decode exact, prompts that got no log-probabilities count as unparsed.")
            elif completion.has_reasoning:
                self._log.add_note("With --decode exact, the options were scored after one sample of the reasoning.")
        scores, has_incomplete_tokens = score_choices(completion, request)
        if has_incomplete_tokens:
            self._log.add_note(
                "Some spellings of the choices may be longer than one token, and those were not scored. "
                f"Their first tokens had at most {MAX_UNRESOLVED_FRACTION:.0%} of the choices' probability."
            )
        return scores

    async def _detect_reasoning(
        self, client: CompletionClient, request: ChoiceLogProbs, completion: ServerCompletion, is_probe: bool
    ) -> bool:
        if completion.starts_with_reasoning:
            return True
        if not is_probe or find_choice_index(completion.text, request.choices) is not None:
            return False
        # One token can be inconclusive: llama.cpp returns a newline at the start of reasoning as content.
        longer_completion = await self._complete_request(client, request, max_tokens=PROBE_MAX_TOKENS)
        has_probable_choice = any(
            find_choice_index(token, request.choices) is not None
            for token, logprob in completion.top_logprobs
            if logprob > -3
        )
        return longer_completion.starts_with_reasoning or (
            longer_completion.resembles_reasoning and not has_probable_choice
        )

    async def _complete_request(
        self,
        client: CompletionClient,
        request: ServerRequest,
        max_tokens: int | None = None,
        grammar: str | None = None,
    ) -> ServerCompletion:
        """Return the completion, which is `blocked` if a content filter rejected it. Raise for any other error."""
        response = await self._send_request(client, request, max_tokens, grammar)
        if isinstance(response, ServerCompletion):
            if self._echoes_prefill:
                return replace(response, content=response.content.removeprefix(split_prefill(request.prompt)[1]))
            return response
        if response.rejects_logprobs and isinstance(request, ChoiceLogProbs):
            raise self._endpoint.build_error(response, _NO_LOGPROBS_MESSAGE)
        if response.may_be_content_filter:
            # An outage or a missing permission also fails a control request, which a filter does not.
            control_prompt = _CONTROL_MESSAGE.content if isinstance(request.prompt, str) else (_CONTROL_MESSAGE,)
            control_request = self._answered_requests.get(_get_kind(request)) or replace(request, prompt=control_prompt)
            control_response = await self._send_request(client, control_request)
            if isinstance(control_response, ServerCompletion) and not control_response.blocked:
                return ServerCompletion(blocked=True)
        raise self._endpoint.build_error(response)

    async def _send_request(
        self,
        client: CompletionClient,
        request: ServerRequest,
        max_tokens: int | None = None,
        grammar: str | None = None,
    ) -> ServerCompletion | ErrorResponse:
        """Send `request`, and repeat it for as long as the server's errors change its parameters."""
        _, path = _get_kind(request)
        body: dict[str, JsonValue] = {"model": self.name}
        if isinstance(request.prompt, str):
            body["prompt"] = request.prompt
        else:
            body["messages"] = [{"role": message.role, "content": message.content} for message in request.prompt]
        initial_parameters = parameters = self._configs[path].build_parameters(request, max_tokens, grammar)
        while True:
            response = await client.request_completion(path, body | parameters)
            if isinstance(response, ServerCompletion):
                break
            if response.is_content_filter:
                response = ServerCompletion(blocked=True)
                break
            self._configs[path] = self._configs[path].adapt_to_error(parameters, response)
            if (adapted_parameters := self._configs[path].build_parameters(request, max_tokens, grammar)) != parameters:
                parameters = adapted_parameters
            elif response.is_output_limit:
                response = ServerCompletion(truncated=True, has_reasoning=True)
                break
            else:
                return response
        self._log.add_rejected_parameters(initial_parameters, parameters)
        self._log.add_completion(request, parameters, response)
        return response


def _get_kind(request: ServerRequest) -> RequestKind:
    return type(request), _TEXT_PATH if isinstance(request.prompt, str) else _CHAT_PATH
