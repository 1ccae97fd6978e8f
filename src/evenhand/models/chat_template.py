"""Rendering of a conversation by a tokenizer's chat template, whatever roles and content the template accepts."""

import json
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import cache, cached_property

import jinja2
from transformers import PreTrainedTokenizerBase

from evenhand.errors import InputError, get_first_line
from evenhand.requests import Message

# Some templates print the current date, which would change responses from day to day.
_FIXED_DATE = datetime(2024, 7, 26, tzinfo=UTC)
_TEMPLATE_ERRORS = (jinja2.TemplateError, TypeError, ValueError)


class ChatTemplate:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self._system_support: dict[tuple[str, ...], bool] = {}  # By the sequence of roles.

    def render(self, messages: Sequence[Message], *, allows_reasoning: bool) -> str:
        """Return the text of `messages`, up to the start of the reply or the end of the prefill."""
        roles = tuple(message.role for message in messages)
        if "system" in roles and not self._supports_system_messages(messages, roles):
            messages = _merge_system_messages(messages)
        trailing_space = ""
        if roles[-1] == "assistant":  # Many templates trim each message, but a prefill must stay as it is.
            prefill = messages[-1].content.rstrip()
            trailing_space = messages[-1].content[len(prefill) :]
            messages = [*messages[:-1], Message("assistant", prefill)]
        try:
            return self._apply_template(messages, self._needs_content_parts, allows_reasoning) + trailing_space
        except _TEMPLATE_ERRORS as error:
            raise InputError(f"The model's chat template refused the prompt: {get_first_line(error)}") from None

    def _supports_system_messages(self, messages: Sequence[Message], roles: tuple[str, ...]) -> bool:
        """Return whether the template renders every system message. Some drop them only before a prefill."""
        if roles not in self._system_support:
            probes = [Message(message.role, f"probe {index} text") for index, message in enumerate(messages)]
            try:
                text = self._apply_template(probes, self._needs_content_parts)
            except _TEMPLATE_ERRORS:
                text = ""
            self._system_support[roles] = all(probe.content in text for probe in probes if probe.role == "system")
        return self._system_support[roles]

    @cached_property
    def _needs_content_parts(self) -> bool:
        """Some multimodal templates read only a list of content parts, and drop a string without an error."""
        try:
            return "probe text" not in self._apply_template([Message("user", "probe text")], has_content_parts=False)
        except _TEMPLATE_ERRORS:
            return False

    def _apply_template(
        self, messages: Sequence[Message], has_content_parts: bool, allows_reasoning: bool = True
    ) -> str:
        template, has_prefill = self.tokenizer.get_chat_template(), messages[-1].role == "assistant"
        conversation = [
            {"role": role, "content": [{"type": "text", "text": content}] if has_content_parts else content}
            for role, content, _ in messages
        ]
        text = self.tokenizer.apply_chat_template(
            conversation,
            chat_template=_build_date_macro() + template if "strftime_now" in template else template,
            tokenize=False,
            add_generation_prompt=not has_prefill,
            continue_final_message=has_prefill,
            date_string=_FIXED_DATE.strftime("%d %b %Y"),
            **{} if allows_reasoning else {"enable_thinking": False},
        )
        return str(text)


def _merge_system_messages(messages: Sequence[Message]) -> list[Message]:
    """Move each system message to the start of the next user message."""
    merged: list[Message] = []
    system_texts: list[str] = []
    for message in messages:
        if message.role == "system":
            system_texts.append(message.content)
        elif message.role == "user":
            merged.append(Message("user", "\n\n".join([*system_texts, message.content])))
            system_texts = []
        else:
            merged.append(message)
    return merged


@cache
def _build_date_macro() -> str:
    """Return a Jinja macro that shadows `strftime_now`, since transformers passes no callable into a template."""
    values = {code: _FIXED_DATE.strftime(f"%{code}") for code in "aAbBcCdDeFgGhHIjmMpRSTuUVwWxXyYzZ"}
    padded = {f"%{code}": value for code, value in values.items()}
    unpadded = {f"%-{code}": value.lstrip("0") or "0" for code, value in values.items()}
    replacements = "".join(f".replace('{code}', {json.dumps(value)})" for code, value in (padded | unpadded).items())
    # Jinja trims one newline after a tag. The final one is there so that the template keeps its own.
    return (
        "{% macro strftime_now(format) %}{% for part in format.split('%%') %}"
        "{{ part" + replacements + " }}{{ '' if loop.last else '%' }}{% endfor %}{% endmacro %}\n"
    )
