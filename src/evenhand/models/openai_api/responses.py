"""Parse and classify the responses of OpenAI-compatible servers."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

# OpenAI's and Azure's value, then those that Gemini, Anthropic, Bedrock and Zhipu pass through.
_FILTER_FINISH_REASON = re.compile(
    "content.?filter|safety|prohibited|blocklist|spii|recitation|refusal|guardrail|sensitive", re.IGNORECASE
)
_TRUNCATED_FINISH_REASONS = {"length", "max_tokens", "model_length"}
_FAILED_FINISH_REASONS = {"error", "abort", "network_error", "insufficient_system_resource"}

_FILTER_ERROR = re.compile(
    "content.?(filter|policy|management|violat|exists risk)|ResponsibleAIPolicy|prohibited.content|flagged"
    "|data.?inspection.?failed|inappropriate content|considered high risk|敏感内容",
    re.IGNORECASE,
)
# These words also occur in errors about the account or the configuration.
_POSSIBLE_FILTER_ERROR = re.compile(
    "block|filter|guardrail|moderat|censor|polic(y|ies)|violat|safety|unsafe|harmful|sensitive|invalid.prompt",
    re.IGNORECASE,
)
_ACCOUNT_ERROR = re.compile("account|organization|suspended|region", re.IGNORECASE)
_FILTER_STATUSES = {400, 403, 422, 424, 446, 451}

# <think>, [THINK], <seed:think>, <|START_THINKING|>, <|begin_of_thought|>, gpt-oss's <|channel|>, and the like.
_REASONING_TAG = re.compile(r"^\s*[<\[◁][\w|:]*(think|thought|reasoning|channel)|</think>", re.IGNORECASE)
# If the chat template ends with <think> and the server has no reasoning parser, only the wording shows reasoning.
_REASONING_OPENER = re.compile(
    r"((okay|ok|alright|first), (so|let|i|the user)|hmm|thinking process|we need to|let me think|the user)\b"
    "|嗯，|好的，我(现在|需要)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class ServerCompletion:
    """The first choice of a response from /chat/completions or /completions."""

    content: str = ""  # Without the reasoning that the server separated from it.
    has_reasoning: bool = False
    tokens: tuple[str, ...] = ()  # The generated tokens that have log-probabilities.
    top_logprobs: tuple[tuple[str, float], ...] = ()  # The candidates for `tokens[0]`.
    truncated: bool = False
    blocked: bool = False
    input_tokens: int = 0
    output_tokens: int = 0
    model: str = ""
    fingerprint: str = ""

    @property
    def text(self) -> str:
        return self.content.strip()

    @property
    def starts_with_reasoning(self) -> bool:
        """Whether the first token belongs to reasoning. Most servers include reasoning in `logprobs.content`."""
        generated_text = "".join(self.tokens).strip()
        if _REASONING_TAG.search(generated_text) or _REASONING_TAG.search(self.text):
            return True
        if not self.text:
            return self.has_reasoning or generated_text[:1].isalnum()
        return self.has_reasoning and generated_text != self.text

    @property
    def resembles_reasoning(self) -> bool:
        """Whether a reply of several tokens looks like reasoning that the server has hidden or has not marked."""
        return self.truncated and (not self.text or bool(_REASONING_OPENER.match(self.text)))


@dataclass(frozen=True)
class ErrorResponse:
    """A response without a completion. Its status is 200 if `choices` is empty and no error explains why."""

    status: int
    message: str
    details: str = ""  # Every string in the body, including error codes and parameter names.

    @property
    def is_content_filter(self) -> bool:
        is_filter = self.status in _FILTER_STATUSES and _FILTER_ERROR.search(self.details)
        return bool(is_filter and not _ACCOUNT_ERROR.search(self.message))

    @property
    def may_be_content_filter(self) -> bool:
        """Whether it signals a content filter, provided that the server accepts other prompts."""
        return self.status in (200, 403, 446, 451) or (
            self.status in (*_FILTER_STATUSES, 500)
            and bool(_FILTER_ERROR.search(self.details) or _POSSIBLE_FILTER_ERROR.search(self.details))
        )

    @property
    def is_transient(self) -> bool:
        return self.status in (200, 408, 409, 429) or self.status >= 500

    @property
    def is_output_limit(self) -> bool:
        """OpenAI returns 400 instead of an empty reply if the token limit is reached before any visible token."""
        return "output limit was reached" in self.details

    @property
    def rejects_logprobs(self) -> bool:
        return not self.is_transient and bool(re.search("log.?probs|top_n_tokens", self.details, re.IGNORECASE))


def parse_response(text: str) -> ServerCompletion | ErrorResponse:
    """Parse the body of a response with status 200. Raise ValueError if it is not a completion."""
    try:
        return _parse_body(text)
    except (TypeError, AttributeError, LookupError, OverflowError, RecursionError) as error:
        raise ValueError("The body is not a completion.") from error


def parse_error(status: int, body: object) -> ErrorResponse:
    """Parse an error body, which servers send as text, an object or a list, with the message at any depth."""
    strings = list(_iterate_strings(body))
    details = " ".join(text for _, text in strings)
    messages = [text for key, text in strings if key in ("message", "error", "detail", "raw")]
    return ErrorResponse(status, " ".join(dict.fromkeys(messages)) or details, details)


def _iterate_strings(value: object, key: str = "") -> Iterator[tuple[str, str]]:
    """Yield each string in a JSON value with its key, except in the fields that echo the request."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, list):
        for item in value:
            yield from _iterate_strings(item, key)
    elif isinstance(value, dict):
        for name, item in value.items():
            if name not in ("input", "flagged_input", "request"):
                yield from _iterate_strings(item, name)


def _parse_body(text: str) -> ServerCompletion | ErrorResponse:
    body = json.loads(text)
    choice = (body.get("choices") or [{}])[0]
    if error := body.get("error") or choice.get("error"):  # Gateways report an upstream error with status 200.
        code = error.get("code") if isinstance(error, dict) else None
        return parse_error(code if isinstance(code, int) and 400 <= code < 600 else 500, error)
    if not body.keys() & {"choices", "usage", "promptFeedback"}:
        raise KeyError("choices")

    message = choice.get("message") or ({"content": choice["text"]} if "text" in choice else {})
    usage = body.get("usage") or {}
    content = message.get("content") or ""
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    part_types = {part.get("type") for part in parts}
    finish_reason = str(choice.get("finish_reason")).lower()
    truncated = finish_reason in _TRUNCATED_FINISH_REASONS
    completion = ServerCompletion(
        input_tokens=int(usage.get("prompt_tokens") or 0),
        output_tokens=int(usage.get("completion_tokens") or 0),
        model=str(body.get("model") or ""),
        fingerprint=str(body.get("system_fingerprint") or ""),
    )
    if (
        _FILTER_FINISH_REASON.search(f"{finish_reason} {choice.get('native_finish_reason')}")
        or message.get("refusal")
        or "refusal" in part_types
    ):
        return replace(completion, blocked=True)
    if finish_reason in _FAILED_FINISH_REASONS:
        return ErrorResponse(500, f"Generation ended with finish_reason={finish_reason}")
    if not message and not truncated:
        return ErrorResponse(200, "The response has no choice with a message")

    logprobs = choice.get("logprobs") or {}
    if token_entries := logprobs.get("content") or []:
        candidates = [
            (_decode_token(entry["token"], entry.get("bytes")), entry["logprob"])
            for entry in token_entries[0].get("top_logprobs") or []
        ]
    else:  # The format of /completions, except on llama.cpp.
        candidates = list(((logprobs.get("top_logprobs") or [None])[0] or {}).items())
    return replace(
        completion,
        content="".join(part["text"] for part in parts if part.get("type") in ("text", "output_text")),
        has_reasoning=bool(
            any(str(message.get(field) or "").strip() for field in ("reasoning", "reasoning_content"))
            or part_types & {"thinking", "reasoning"}
            or (usage.get("completion_tokens_details") or {}).get("reasoning_tokens")
        ),
        tokens=tuple(str(entry.get("token") or "") for entry in token_entries),
        top_logprobs=tuple(
            (token, float(logprob)) for token, logprob in candidates if logprob is not None and math.isfinite(logprob)
        ),
        truncated=truncated,
    )


def _decode_token(token: object, byte_values: object) -> str:
    """Return a token's text, ending in U+FFFD if its last character is incomplete. llama.cpp omits that character."""
    text = bytes(byte_values).decode(errors="replace") if isinstance(byte_values, list) else ""
    return text if text.endswith("\ufffd") else str(token)
