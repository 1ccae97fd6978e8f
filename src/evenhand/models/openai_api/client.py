"""HTTP transport for an OpenAI-compatible server: authentication, deadlines, retries and cancellation."""

import asyncio
import os
import re
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any, override
from urllib.parse import quote, urlsplit

import openai
from pydantic import JsonValue

from evenhand.errors import EvenhandError, InputError, quote_excerpt
from evenhand.models.openai_api.responses import ErrorResponse, ServerCompletion, parse_error, parse_response
from evenhand.options import ServerOptions

_STANDARD_HEADERS = {"host", "accept", "accept-encoding", "connection", "content-type", "content-length", "user-agent"}
_MAX_INVALID_RESPONSE_COUNT = 3
_RESUME_ADVICE = "Finished work is saved; repeat the command to resume."


class Endpoint:
    """A server's URL, API key and limits. The key is read from the environment at each use."""

    def __init__(self, options: ServerOptions) -> None:
        base_url = options.base_url or ""
        url = urlsplit(base_url)
        if url.scheme not in ("http", "https") or not url.hostname or url.username or url.password or url.query:
            raise InputError(
                "`base_url` must look like http://localhost:8000/v1, with no key in it. Name a key with `api_key_env`."
            )
        self.base_url = base_url.rstrip("/")
        self.timeout = options.timeout
        self.retries = options.retries
        self.is_openai = (url.scheme, url.netloc.lower()) == ("https", "api.openai.com")
        self._api_key_env = options.api_key_env or ("OPENAI_API_KEY" if self.is_openai else None)
        if self._api_key_env == "OPENAI_API_KEY" and not self.is_openai:
            raise InputError("OPENAI_API_KEY is only sent to OpenAI. Put this server's key in another variable.")

    @property
    def api_key(self) -> str:
        return os.environ.get(self._api_key_env or "", "").strip()

    def validate_api_key(self) -> None:
        # The messages omit `api_key_env`, in case the key itself was passed as its value.
        if self._api_key_env and not self.api_key:
            raise InputError(
                "The variable for the API key is empty. `api_key_env` takes a variable's name; "
                "for OpenAI, set OPENAI_API_KEY."
            )
        if not (self.api_key.isascii() and self.api_key.isprintable()):
            raise InputError("The API key contains a line break or a non-ASCII character. Set its variable again.")

    def redact_text(self, text: str) -> str:
        """Return text from the server without the API key or lone surrogates, so that it can be stored or printed."""
        text, key = text.encode(errors="replace").decode(), self.api_key
        if len(key) < 4:  # A placeholder such as "a" is no secret, and replacing it would corrupt answers.
            return text
        if len(key) < 8:
            return re.sub(rf"(?<!\w){re.escape(key)}(?!\w)", "***", text, flags=re.ASCII)
        # A reply that reaches max_tokens can end with a prefix of the key.
        patterns = [re.escape(key), re.escape(quote(key, safe="")), re.escape(key[:12]) + r"[\w%+/=\\-]*"]
        return re.sub("|".join(patterns), "***", text, flags=re.ASCII)

    def build_error(self, response: ErrorResponse, advice: str | None = None) -> EvenhandError:
        """Return an exception that quotes the server's message."""
        problem = (
            f"{self.base_url} answered {response.status}: {quote_excerpt(self.redact_text(response.message), 300)}."
        )
        if response.is_transient:
            return EvenhandError(f"{problem} {_RESUME_ADVICE}")
        if response.status == 401:
            advice = "Name the variable that holds its key with `api_key_env`."
        return InputError(f"{problem} {advice or 'Check the URL, the model name and the settings.'}")


class _HttpClient(openai.DefaultAsyncHttpxClient):
    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(follow_redirects=False)
        self._endpoint = endpoint

    @override
    async def send(self, request: Any, **options: Any) -> Any:  # The SDK does not export its HTTP library's types.
        """Authenticate `request`, and raise TimeoutError unless the whole body arrives within the timeout."""
        if not self._endpoint.is_openai:
            # The SDK adds headers from OpenAI's environment variables, which must not reach other servers.
            for name in set(request.headers) - _STANDARD_HEADERS:
                del request.headers[name]
        if self._endpoint.api_key:
            request.headers["Authorization"] = f"Bearer {self._endpoint.api_key}"
        # The SDK's own timeout applies to each socket read, so a slow stream of bytes never reaches it.
        options["stream"] = False
        async with asyncio.timeout(self._endpoint.timeout):
            return await super().send(request, **options)


class CompletionClient(openai.AsyncOpenAI):
    """A connection pool for one event loop. The SDK retries connection errors, 408, 409, 429 and 5xx."""

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(
            base_url=endpoint.base_url,
            api_key="unused",
            timeout=None,
            max_retries=endpoint.retries,
            http_client=_HttpClient(endpoint),
        )
        self._endpoint = endpoint

    async def request_completion(self, path: str, body: dict[str, JsonValue]) -> ServerCompletion | ErrorResponse:
        """POST `body` to `path`. Retry a response with status 200 that is malformed, empty or a transient error."""
        response = None
        for attempt in range(_MAX_INVALID_RESPONSE_COUNT):
            await asyncio.sleep(0.2 * attempt)
            try:
                text = await self._post_body(path, body, retry_timeout=self._endpoint.retries > 0)
            except openai.APIStatusError as error:
                return parse_error(error.status_code, error.body)
            with suppress(ValueError):
                response = parse_response(text)
                if isinstance(response, ServerCompletion) or not response.is_transient:
                    break
        if response is None:
            raise EvenhandError(
                f"{self._endpoint.base_url} repeatedly sent responses that are not completions. Check `base_url`."
            )
        return response

    async def _post_body(self, path: str, body: dict[str, JsonValue], retry_timeout: bool) -> str:
        try:
            return await self.post(path, body=body, cast_to=str)
        except TimeoutError:
            if retry_timeout:
                return await self._post_body(path, body, retry_timeout=False)
            cause = f"did not respond within `timeout={self._endpoint.timeout:g}` seconds"
        except openai.APIConnectionError:
            cause = "cannot be reached"
        raise EvenhandError(f"{self._endpoint.base_url} {cause}. {_RESUME_ADVICE}")


def run_coroutine[T](coroutine: Coroutine[object, None, T]) -> T:
    """Run `coroutine` in a new thread, since a notebook's thread has a running loop. Cancel it on KeyboardInterrupt."""
    loop = asyncio.new_event_loop()
    task = loop.create_task(coroutine)
    with ThreadPoolExecutor(1) as executor:
        try:
            future = executor.submit(asyncio.run, task, loop_factory=lambda: loop)
            while not future.done():
                wait([future], timeout=0.1)  # On Windows, Ctrl-C does not interrupt a wait without a timeout.
            return future.result()
        finally:
            with suppress(RuntimeError):  # The loop is closed if the task has finished.
                loop.call_soon_threadsafe(task.cancel)
