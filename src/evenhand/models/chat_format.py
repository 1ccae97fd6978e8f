"""From the prompt of a request, raw text or a conversation, to token ids."""

import operator
import re
from collections.abc import Sequence
from functools import cached_property
from itertools import chain, compress

from evenhand.engine.sequences import Continuation
from evenhand.models.chat_template import ChatTemplate
from evenhand.models.tokenization import TextTokenizer, TokenIds, add_leading_space
from evenhand.requests import (
    ChoiceLogProbs,
    Generate,
    LogLikelihood,
    Message,
    PromptRequest,
    format_plain_text,
    has_prefill,
)


class ChatFormatter:
    """Encodes prompts. `suffix_token_ids` end the input of an encoder."""

    def __init__(self, text_tokenizer: TextTokenizer, suffix_token_ids: TokenIds = ()) -> None:
        self.text_tokenizer = text_tokenizer
        self.suffix_token_ids = suffix_token_ids
        self.tokenizer = text_tokenizer.tokenizer
        self._template = ChatTemplate(self.tokenizer)

    @property
    def has_template(self) -> bool:
        return bool(self.tokenizer.chat_template)

    def encode(self, requests: Sequence[PromptRequest[object]]) -> list[TokenIds]:
        """Return the token ids of each request's prompt. Raise InputError for one that exceeds the context."""
        prompts = self._encode_texts(requests, list(map(self._format_prompt, requests)))
        for request, token_ids in zip(requests, prompts, strict=True):
            self.text_tokenizer.validate_length(len(token_ids) + isinstance(request, Generate), get_last_turn(request))
        return [token_ids + self.suffix_token_ids or (self.text_tokenizer.start_token_id,) for token_ids in prompts]

    def encode_continuations(self, requests: Sequence[LogLikelihood]) -> list[list[Continuation]]:
        """Tokenize each continuation jointly with its prompt. The list of each request has one element."""
        contexts = list(map(self._format_prompt, requests))
        joint_texts = list(map(self._append_continuation, requests, contexts, strict=True))
        return [
            self.text_tokenizer.align_continuations(context_ids, [token_ids], get_last_turn(request) or joint_text)
            for request, joint_text, context_ids, token_ids in zip(
                requests,
                joint_texts,
                self._encode_texts(requests, contexts),
                self._encode_texts(requests, joint_texts),
                strict=True,
            )
        ]

    def escape_special_tokens(self, text: str) -> str:
        """Insert a zero-width space into text such as `<|im_end|>`, so that it is not read as a special token."""
        return self._special_token_pattern.sub(lambda match: f"{match[0][0]}\u200b{match[0][1:]}", text)

    def _format_prompt(self, request: PromptRequest[object]) -> str:
        prompt = request.prompt
        if isinstance(prompt, str):
            text = prompt
        elif self.has_template:
            messages = [Message(message.role, self.escape_special_tokens(message.content)) for message in prompt]
            # The first tokens of a reply say nothing about the answer if they start a reasoning trace.
            text = self._template.render(messages, allows_reasoning=isinstance(request, Generate))
        else:
            text = self.escape_special_tokens(format_plain_text(prompt))
        # A tokenizer attaches a space to the next word, and the spellings of a choice include that space.
        is_open_ended = isinstance(prompt, str) or has_prefill(prompt)
        return text.rstrip(" ") if is_open_ended and isinstance(request, ChoiceLogProbs) else text

    def _append_continuation(self, request: LogLikelihood, context: str) -> str:
        if isinstance(request.prompt, str):
            return context + request.continuation
        continuation = self.escape_special_tokens(request.continuation)
        follows_answer_prefix = not (self.has_template or has_prefill(request.prompt))
        return context + (add_leading_space(context, continuation) if follows_answer_prefix else continuation)

    def _encode_texts(self, requests: Sequence[PromptRequest[object]], texts: Sequence[str]) -> list[TokenIds]:
        """Tokenize the text of each request. A chat template writes its own BOS token, if the model has one."""
        is_plain = [isinstance(request.prompt, str) or not self.has_template for request in requests]
        plain_ids = iter(self.text_tokenizer.encode(list(compress(texts, is_plain))))
        templated_ids = iter(self._encode_by_turn(list(compress(texts, map(operator.not_, is_plain)))))
        return [next(plain_ids if is_plain_text else templated_ids) for is_plain_text in is_plain]

    def _encode_by_turn(self, texts: Sequence[str]) -> list[TokenIds]:
        """Equal `encode_without_special_tokens`, but split at special tokens and tokenize each distinct turn once."""
        if not texts:
            return []
        separators = [token for token in self._split_tokens if token in texts[0]]
        pattern = re.compile(f"({_join_alternatives(separators)})")
        turns_by_text = []
        for text in texts:
            parts = ["", *pattern.split(text), ""]
            # A turn includes the special token on each side, since those may absorb its white space.
            turns_by_text.append(list(zip(parts[::2], parts[1::2], parts[2::2], strict=False)))
        distinct_turns = list(dict.fromkeys(chain.from_iterable(turns_by_text)))
        encodings = self.text_tokenizer.encode_without_special_tokens(["".join(turn) for turn in distinct_turns])
        ids_by_turn = {
            turn: token_ids[:-1] if turn[2] else token_ids
            for turn, token_ids in zip(distinct_turns, encodings, strict=True)
        }
        return [tuple(chain.from_iterable(map(ids_by_turn.__getitem__, turns))) for turns in turns_by_text]

    @cached_property
    def _split_tokens(self) -> list[str]:
        """The special tokens that are a single token wherever their text occurs."""
        added_tokens = list(self.tokenizer.added_tokens_decoder.values())
        all_contents = "\0".join(token.content for token in added_tokens)
        return [
            token.content
            for token in added_tokens
            if token.special and not (token.normalized or token.single_word) and all_contents.count(token.content) == 1
        ]

    @cached_property
    def _special_token_pattern(self) -> re.Pattern[str]:
        added_tokens = self.tokenizer.added_tokens_decoder.values()
        return re.compile(_join_alternatives([token.content for token in added_tokens if token.special]))


def get_last_turn(request: PromptRequest[object]) -> str:
    """Return the text that identifies `request` in an error message: its raw prompt or its last user message."""
    prompt = request.prompt
    return prompt if isinstance(prompt, str) else prompt[-1 - has_prefill(prompt)].content


def _join_alternatives(texts: Sequence[str]) -> str:
    """Return a regular expression that matches any of `texts`, or nothing if there are none."""
    return "|".join(map(re.escape, texts)) or "(?!)"
