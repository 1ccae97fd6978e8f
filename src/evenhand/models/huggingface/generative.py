"""The base class of causal and encoder-decoder models, which answer prompts."""

import heapq
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch

from evenhand.engine.generation import GENERATION_BATCH_SIZE, SequenceState
from evenhand.engine.runner import ModelRunner, OOMRetrier
from evenhand.engine.sequences import Continuation
from evenhand.models.chat_format import ChatFormatter, get_last_turn
from evenhand.models.choice_tokens import ChoiceEncoder
from evenhand.models.choices import sum_logprobs_by_choice
from evenhand.models.huggingface.base import HuggingFaceModel, RequestHandler, RequestHandlers
from evenhand.models.tokenization import TokenIds, build_unknown_tokens_error
from evenhand.requests import (
    ChoiceLogProbs,
    ChoiceScores,
    Completion,
    Generate,
    LogLikelihood,
    PromptRequest,
    Request,
    Score,
    has_prefill,
)

_REASONING_START = re.compile(
    r"(<(seed:)?think>|<thought>|\[THINK]|<\|channel>thought|<\|START_THINKING\|>|Here are my reasoning steps:)\s*$"
)
_REASONING_START_LENGTH = 12  # Tokens at the end of a prompt in which to search for the start of a reasoning trace.
_VALIDATED_PROMPT_COUNT = 32
_MAX_UNKNOWN_TOKEN_FRACTION = 0.05


class GenerativeModel(HuggingFaceModel):
    """A model that answers `LogLikelihood`, `ChoiceLogProbs` and `Generate` requests."""

    @cached_property
    def chat_formatter(self) -> ChatFormatter:
        return ChatFormatter(self.text_tokenizer)

    @cached_property
    def choice_encoder(self) -> ChoiceEncoder:
        return ChoiceEncoder(self.chat_formatter)

    def encode_prompts(self, requests: Sequence[PromptRequest[object]]) -> list[TokenIds]:
        """Return the model's `input_ids` for each request."""
        return self.chat_formatter.encode(requests)

    def get_remaining_context_length(self, prompt_token_ids: TokenIds) -> int | None:
        """Return the maximum number of tokens that can be generated after the prompt, if there is a limit."""
        return None

    def _encode_continuations(self, requests: Sequence[LogLikelihood]) -> list[list[Continuation]]:
        raise NotImplementedError

    def _run_log_likelihood_requests(self, requests: Sequence[LogLikelihood]) -> list[Score]:
        raise NotImplementedError

    def _encode_candidates(
        self, requests: Sequence[ChoiceLogProbs], prompts: Sequence[TokenIds]
    ) -> list[list[Continuation]]:
        """Return the sequence to score for each candidate of `choice_encoder`, for each request."""
        raise NotImplementedError

    def _score_candidates(
        self, requests: Sequence[ChoiceLogProbs], prompts: Sequence[TokenIds], temperature: float
    ) -> list[list[float]]:
        """Return the log-probability of each sequence of `_encode_candidates`."""
        raise NotImplementedError

    def _generate_batch(
        self, requests: Sequence[Generate], sequences: Sequence[SequenceState], runner: ModelRunner
    ) -> None:
        raise NotImplementedError

    def _get_handlers(self) -> RequestHandlers:
        return {
            LogLikelihood: RequestHandler(self._validate_log_likelihood_requests, self._run_log_likelihood_requests),
            ChoiceLogProbs: RequestHandler(self._validate_choice_requests, self._run_choice_requests),
            Generate: RequestHandler(self._validate_prompts, self._run_generate_requests),
        }

    def _validate_prompts(self, requests: Sequence[PromptRequest[object]]) -> None:
        sample = _select_validation_sample(requests)
        for request, token_ids in zip(sample, self.encode_prompts(sample), strict=True):
            if self.text_tokenizer.count_unknown_tokens(token_ids) > _MAX_UNKNOWN_TOKEN_FRACTION * len(token_ids):
                raise build_unknown_tokens_error(get_last_turn(request))

    def _validate_log_likelihood_requests(self, requests: Sequence[LogLikelihood]) -> None:
        sample = _select_validation_sample(requests)
        self._validate_prompts(sample)
        for request, (sequence,) in zip(sample, self._encode_continuations(sample), strict=True):
            token_ids = sequence.scored_token_ids
            if self.text_tokenizer.count_unknown_tokens(token_ids) > len(token_ids) / 2:
                raise build_unknown_tokens_error(request.continuation)

    def _validate_choice_requests(self, requests: Sequence[ChoiceLogProbs]) -> None:
        sample = _select_validation_sample(requests)
        self._validate_prompts(sample)
        self._encode_candidates(sample, self.encode_prompts(sample))
        for choices in dict.fromkeys(request.choices for request in requests):
            self.choice_encoder.encode(choices)

    def _count_batch_tokens(self, requests: Sequence[Request[object]]) -> int:
        prompts = [request for request in requests if isinstance(request, PromptRequest)]
        continuations = self._encode_continuations(
            [request for request in prompts if isinstance(request, LogLikelihood)]
        )
        return (
            super()._count_batch_tokens([request for request in requests if not isinstance(request, PromptRequest)])
            + sum(map(len, self.encode_prompts(prompts)))
            + sum(len(sequence.scored_token_ids) for (sequence,) in continuations)
        )

    def _run_choice_requests(self, requests: Sequence[ChoiceLogProbs]) -> list[ChoiceScores]:
        prompts, indices_by_temperature = self.encode_prompts(requests), defaultdict(list)
        for index, request in enumerate(requests):
            indices_by_temperature[request.temperature or 1].append(index)
        responses = {}
        for temperature, indices in indices_by_temperature.items():
            rows = self._score_candidates(
                [requests[index] for index in indices], [prompts[index] for index in indices], temperature
            )
            for index, logprobs in zip(indices, rows, strict=True):
                choices = requests[index].choices
                totals = sum_logprobs_by_choice(
                    self.choice_encoder.encode(choices).choice_indices, logprobs, len(choices)
                )
                responses[index] = ChoiceScores(totals, len(prompts[index]))
        return [responses[index] for index in range(len(requests))]

    def _run_generate_requests(self, requests: Sequence[Generate]) -> list[Completion]:
        prompts, retrier = self.encode_prompts(requests), OOMRetrier(self.runner)
        sequences: list[SequenceState] = []

        def generate_next_batch(runner: ModelRunner) -> list[SequenceState]:
            size = min(GENERATION_BATCH_SIZE * max(1, runner.token_budget // 2048), max(1, runner.token_budget // 8))
            indices = slice(len(sequences), len(sequences) + size)
            batch = list(map(self._create_sequence, requests[indices], prompts[indices], strict=True))
            self._generate_batch(requests[indices], batch, runner)
            return batch

        with torch.no_grad(), self.runner.enter_inference_mode():
            while len(sequences) < len(requests):
                sequences += retrier.run_step(generate_next_batch)
        return list(map(self._build_completion, requests, sequences, strict=True))

    def _create_sequence(self, request: Generate, prompt_token_ids: TokenIds) -> SequenceState:
        eos_token_ids = self.eos_token_ids
        # Without a chat template no token ends the turn, so the model would go on to write the next question.
        stops_at_line_break = not (isinstance(request.prompt, str) or self.has_chat_template)

        def should_stop(token_ids: list[int]) -> bool:
            if token_ids[-1] in eos_token_ids:
                return True
            text = self._decode_output(request, token_ids) if request.stop or stops_at_line_break else ""
            return (stops_at_line_break and "\n" in text.lstrip()) or any(stop in text for stop in request.stop)

        max_tokens = min(request.max_tokens, self.get_remaining_context_length(prompt_token_ids) or request.max_tokens)
        rng = np.random.default_rng(request.seed)
        return SequenceState(prompt_token_ids, request.temperature, max_tokens, rng, should_stop)

    def _build_completion(self, request: Generate, sequence: SequenceState) -> Completion:
        eos_token_ids, prompt_ids, output_ids = self.eos_token_ids, sequence.prompt_token_ids, sequence.output_token_ids
        text = self._decode_output(request, [token_id for token_id in output_ids if token_id not in eos_token_ids])
        text = text[: min((text.index(stop) for stop in request.stop if stop in text), default=len(text))]
        if not self._is_continuation(request):
            # Some templates start the reasoning trace. The reply must show that, or a truncated one would be parsed.
            is_reasoning = _REASONING_START.search(self.text_tokenizer.decode(prompt_ids[-_REASONING_START_LENGTH:]))
            text = (f"<think>{text}" if is_reasoning else text).strip()
        return Completion(text, not sequence.is_stopped, len(prompt_ids), len(output_ids))

    def _decode_output(self, request: Generate, token_ids: Sequence[int]) -> str:
        if self._is_continuation(request):
            return self.text_tokenizer.decode_continuation(token_ids)
        return self.text_tokenizer.decode(token_ids)

    def _is_continuation(self, request: Generate) -> bool:
        """Return whether the output continues the text of the prompt, so that its white space is significant."""
        return has_prefill(request.prompt) or (isinstance(request.prompt, str) and self.kind == "causal")


def _select_validation_sample[T: PromptRequest[object]](requests: Sequence[T]) -> list[T]:
    """Return the longest requests, and one for each sequence of roles. The rest are validated when they run."""
    longest = heapq.nlargest(_VALIDATED_PROMPT_COUNT, requests, key=lambda request: len(request.format_text().encode()))
    by_roles = {
        tuple(message.role for message in request.prompt): request
        for request in requests
        if not isinstance(request.prompt, str)
    }
    return [*longest, *by_roles.values()]
