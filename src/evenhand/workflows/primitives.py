"""`evenhand.logprobs` and `evenhand.generate`, which need no run directory."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from evenhand.errors import InputError
from evenhand.models.base import Model, ModelInput
from evenhand.requests import Generate, LogLikelihood, Message, Prompt
from evenhand.runs.executors import get_executor
from evenhand.workflows.loading import resolve_model

type PromptInput = str | Sequence[Message | Mapping[str, str]]


def logprobs(model: ModelInput, pairs: Iterable[tuple[str, str]]) -> list[float]:
    """Return the log-probability of each continuation after its context, in nats.

    Args:
        model: A causal or encoder-decoder model: a hub id, a directory or a loaded model.
        pairs: `(context, continuation)` pairs of raw text. The two are tokenized together. An empty context is the
            start of a document.
    """
    requests = []
    for pair in pairs:
        if isinstance(pair, str) or len(pair) != 2 or not all(isinstance(text, str) for text in pair):
            raise InputError(f"pairs must be a list of (context, continuation) pairs of text, got {pair!r:.80}.")
        requests.append(LogLikelihood(*pair))
    return [score.logprob for score in resolve_model(model).run_requests(requests)]


def generate(
    model: ModelInput,
    prompts: str | Iterable[PromptInput],
    *,
    max_tokens: int = 256,
    temperature: float = 0.0,
    seed: int = 0,
    stop: str | Sequence[str] = (),
    system: str | None = None,
    chat: bool | None = None,
) -> list[str]:
    """Return the text that the model generates for each prompt, without the prompt.

    Args:
        model: A causal, encoder-decoder or server model: a hub id, a directory or a loaded model.
        prompts: One string, or several prompts. A prompt is a string, or a conversation: a list of `Message` objects
            or of mappings with `role` and `content`. A final assistant message is a prefill, which is continued.
        max_tokens: Maximum number of tokens to generate for a prompt.
        temperature: Sampling temperature. 0 is greedy.
        seed: Seed of the sampling. Each prompt has its own random stream, so repeated prompts give different samples.
        stop: Strings before which the text ends.
        system: A system message for every prompt.
        chat: Whether a string is a user message, or else raw text to continue. By default it is a user message if
            the model has a chat template or is on a server, or if `system` is set.
    """
    if chat is False and system is not None:
        raise InputError("`system` needs a conversation, so it cannot be combined with `chat=False`.")
    stop_strings = (stop,) if isinstance(stop, str) else tuple(stop)
    requests = [
        Generate(_parse_prompt(prompt), max_tokens, temperature, seed, stop_strings)
        for prompt in _list_prompts(prompts)
    ]
    loaded_model = resolve_model(model)
    is_chat = (system is not None or _is_chat_model(loaded_model)) if chat is None else chat
    seeds = np.random.default_rng(seed).integers(2**31, size=len(requests)).tolist()
    requests = [
        replace(request, prompt=_build_prompt(request.prompt, system, is_chat), seed=request_seed)
        for request, request_seed in zip(requests, seeds, strict=True)
    ]
    loaded_model.validate_requests(requests)
    return [completion.text for completion in loaded_model.run_requests(requests)]


def _list_prompts(prompts: str | Iterable[object]) -> list[object]:
    if isinstance(prompts, Mapping | Message) or hasattr(prompts, "columns"):  # These would iterate over strings.
        raise InputError(f"prompts must be a string, or a list or a column of prompts, got {type(prompts).__name__}.")
    return [prompts] if isinstance(prompts, str) else list(prompts)


def _parse_prompt(prompt: object) -> Prompt:
    if isinstance(prompt, str):
        return prompt
    if isinstance(prompt, Message) or not isinstance(prompt, Sequence):
        raise InputError(
            f"Each prompt must be a string or a list of messages, got {prompt!r:.80}. "
            "Pass one conversation as [conversation]."
        )
    return tuple(map(_parse_message, prompt))


def _parse_message(message: object) -> Message:
    if isinstance(message, Message):
        return message
    if not (isinstance(message, Mapping) and message.keys() >= {"role", "content"}):
        raise InputError(f"A message must have a role and a content, got {message!r:.80}.")
    return Message(message["role"], message["content"])


def _build_prompt(prompt: Prompt, system: str | None, is_chat: bool) -> Prompt:
    if isinstance(prompt, str):
        if not is_chat:
            return prompt
        prompt = (Message("user", prompt),)
    return prompt if system is None else (Message("system", system), *prompt)


def _is_chat_model(model: Model) -> bool:
    return model.info.kind == "server" or get_executor(model).call_with_model(_has_chat_template)


def _has_chat_template(model: Model) -> bool:
    return getattr(model, "has_chat_template", False)
