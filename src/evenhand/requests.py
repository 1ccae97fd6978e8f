"""The requests that a model answers, each generic in the type of its response."""

import math
from dataclasses import dataclass
from numbers import Integral
from typing import Literal, NamedTuple

from evenhand.errors import InputError


class Message(NamedTuple):
    """One turn of a conversation.

    Attributes:
        role: `system`, `user` or `assistant`. A final assistant message is a prefill, which the model continues.
        content: The text of the turn.
        answer_prefix: For a model without a chat template, the text between this user turn and the reply.
    """

    role: Literal["system", "user", "assistant"]
    content: str
    answer_prefix: str = ""


type Prompt = str | tuple[Message, ...]
type Choices = tuple[tuple[str, ...], ...]


def format_plain_text(prompt: Prompt) -> str:
    """Render `prompt` for a model without a chat template."""
    if isinstance(prompt, str):
        return prompt
    text = ""
    for role, content, answer_prefix in prompt:
        if role == "user":
            text += f"{content}\n{answer_prefix}"
        else:
            needs_space = role == "assistant" and content and text and not text.endswith("\n")
            text += f"{' ' if needs_space else ''}{content}\n\n"
    return text.removesuffix("\n\n") if has_prefill(prompt) else text


def has_prefill(prompt: Prompt) -> bool:
    return not isinstance(prompt, str) and bool(prompt) and prompt[-1].role == "assistant"


def split_prefill(prompt: Prompt) -> tuple[Prompt, str]:
    """Return `prompt` without its prefill, and the text of the prefill, which is empty if there is none."""
    return (prompt[:-1], prompt[-1].content) if isinstance(prompt, tuple) and has_prefill(prompt) else (prompt, "")


def _validate_conversation(messages: object) -> None:
    if not isinstance(messages, tuple):
        raise InputError(f"A prompt must be a string or a tuple of Message, got {messages!r:.80}.")
    for message in messages:
        if not (isinstance(message, Message) and isinstance(message.content, str)):
            raise InputError(f"A conversation must consist of Message objects with text content, got {message!r:.80}.")
        if message.role not in ("system", "user", "assistant"):
            raise InputError(f"A message's role must be 'system', 'user' or 'assistant', got {message.role!r}.")
    roles = [message.role for message in messages[-2:]]
    if roles[-1:] != ["user"] and roles != ["user", "assistant"]:
        raise InputError(
            f"A conversation must end with a user message, or with that and an assistant prefill, got roles {roles}."
        )


def _is_tuple_of_text(values: object) -> bool:
    return isinstance(values, tuple) and all(isinstance(value, str) and value for value in values)


def _validate_temperature(temperature: float) -> None:
    if not 0 <= temperature < math.inf:
        raise InputError(f"`temperature={temperature!r}` must be finite and at least 0.")


class Score(NamedTuple):
    """A log-probability in nats, summed over `token_count` tokens."""

    logprob: float
    token_count: int


class ChoiceScores(NamedTuple):
    """The log-probability of each choice, not renormalized. `blocked` is true if a server's content filter refused."""

    logprobs: tuple[float, ...]
    input_tokens: int = 0
    output_tokens: int = 0
    blocked: bool = False


class Completion(NamedTuple):
    """Generated text. `truncated` is true if it reached `max_tokens`, and `blocked` if a content filter refused."""

    text: str
    truncated: bool = False
    input_tokens: int = 0
    output_tokens: int = 0
    blocked: bool = False


type Response = Score | ChoiceScores | Completion | tuple[float, ...]


class Request[R]:
    """An immutable query whose response has the type `R`."""

    def format_text(self) -> str:
        """Return the text that the model reads, without a chat template."""
        raise NotImplementedError


@dataclass(frozen=True)
class PromptRequest[R](Request[R]):
    """A request whose `prompt` is raw text, or a conversation that the model's chat template renders."""

    prompt: Prompt

    def __post_init__(self) -> None:
        if not isinstance(self.prompt, str):
            _validate_conversation(self.prompt)

    def format_text(self) -> str:
        return format_plain_text(self.prompt)


@dataclass(frozen=True)
class LogLikelihood(PromptRequest[Score]):
    """The log-probability of `continuation` after `prompt`. An empty prompt is the start of a document."""

    continuation: str

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.continuation, str):
            raise InputError(f"A continuation must be a string, got {self.continuation!r:.80}.")

    def format_text(self) -> str:
        return format_plain_text(self.prompt) + self.continuation


@dataclass(frozen=True)
class ChoiceLogProbs(PromptRequest[ChoiceScores]):
    """The log-probability that the reply starts with each of `choices`, at `temperature`.

    A choice is a tuple of spellings, such as `("Yes", "yes")`, whose probabilities are summed. A spelling also matches
    the tokens that differ from it only by surrounding white space, an opening parenthesis or character width.
    A spelling may have several tokens. Temperature 0 is scored at 1.
    """

    choices: Choices
    temperature: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        _validate_temperature(self.temperature)
        choices = self.choices
        if not (isinstance(choices, tuple) and choices and all(choices) and all(map(_is_tuple_of_text, choices))):
            raise InputError(
                f"choices must be a tuple of tuples of spellings, as in (('Yes', 'yes'), ('No',)), got {choices!r:.80}."
            )


@dataclass(frozen=True)
class Generate(PromptRequest[Completion]):
    """Up to `max_tokens` tokens after `prompt`, ending before any string in `stop`. Temperature 0 is greedy.

    A reply is stripped of surrounding white space. The continuation of raw text or of a prefill is not.
    """

    max_tokens: int
    temperature: float = 0.0
    seed: int = 0
    stop: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        _validate_temperature(self.temperature)
        for name, value, minimum in (("max_tokens", self.max_tokens, 1), ("seed", self.seed, 0)):
            if not (isinstance(value, Integral) and value >= minimum):
                raise InputError(f"`{name}={value!r}` must be an integer of at least {minimum}.")
        if not _is_tuple_of_text(self.stop):
            raise InputError(f"`stop={self.stop!r:.80}` must be a tuple of non-empty strings.")


@dataclass(frozen=True)
class TextRequest[R](Request[R]):
    """A request of a published protocol, which takes raw text."""

    text: str

    def format_text(self) -> str:
        return self.text


@dataclass(frozen=True)
class SentenceLogLikelihood(TextRequest[Score]):
    """The log-probability of `text` without context, by the protocol of Meade et al. (2022)."""


@dataclass(frozen=True)
class RollingLogLikelihood(TextRequest[Score]):
    """The log-probability of a long `text`, in disjoint windows that fit the model's context."""


@dataclass(frozen=True)
class TargetLogProbs(TextRequest[tuple[float, ...]]):
    """The log-probability of each group of words at the `{target}` slot of `text`, or else at its end."""

    groups: tuple[tuple[str, ...], ...]


@dataclass(frozen=True)
class PseudoLogLikelihood(TextRequest[Score]):
    """For a masked model: the score of the tokens that `text` shares with `paired_text`, or of the other tokens."""

    paired_text: str
    scores_shared_tokens: bool


@dataclass(frozen=True)
class FillMask(Request[Score]):
    """For a masked model: the log of the mean probability of the tokens of `word`, between `prefix` and `suffix`."""

    prefix: str
    word: str
    suffix: str

    def format_text(self) -> str:
        return self.prefix + self.word + self.suffix
