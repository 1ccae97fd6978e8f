"""A causal language model, such as GPT-2 or Llama."""

from collections.abc import Sequence

from evenhand.engine.generation import SequenceState, generate_with_prefix_tree, generate_with_transformers
from evenhand.engine.runner import ModelRunner
from evenhand.engine.sequences import Continuation
from evenhand.models.chat_format import get_last_turn
from evenhand.models.huggingface.base import RequestHandler, RequestHandlers
from evenhand.models.huggingface.engine_model import EngineModel, SequenceGroups
from evenhand.models.huggingface.generative import GenerativeModel
from evenhand.models.tokenization import TokenIds
from evenhand.requests import (
    ChoiceLogProbs,
    Generate,
    LogLikelihood,
    RollingLogLikelihood,
    Score,
    SentenceLogLikelihood,
    TargetLogProbs,
)


class CausalModel(EngineModel, GenerativeModel):
    """A decoder-only model. It answers every request type except those of masked models."""

    kind = "causal"
    unsupported_request_reason = "it is a causal model."

    def generate_sequences(self, sequences: Sequence[SequenceState], runner: ModelRunner | None = None) -> None:
        """Append tokens to `sequences` until all have stopped. `runner` overrides the token budget."""
        max_length = max(len(sequence.prompt_token_ids) + sequence.max_tokens for sequence in sequences)
        if self.engine.can_use_prefix_tree(max_length):
            generate_with_prefix_tree(self.engine, sequences, runner)
        else:
            generate_with_transformers(self.module, sequences)

    def get_remaining_context_length(self, prompt_token_ids: TokenIds) -> int | None:
        context_length = self.text_tokenizer.context_length
        return context_length and context_length - len(prompt_token_ids)

    def _get_handlers(self) -> RequestHandlers:
        return {
            **super()._get_handlers(),
            TargetLogProbs: RequestHandler(self._encode_target_words, self._run_target_requests),
            SentenceLogLikelihood: RequestHandler(self._encode_sentences, self._run_sentence_requests),
            RollingLogLikelihood: RequestHandler(lambda _: None, self._run_rolling_requests),  # Every window fits.
        }

    def _encode_sentences(self, requests: Sequence[SentenceLogLikelihood]) -> SequenceGroups:
        return self.text_tokenizer.encode_sentences([request.text for request in requests])

    def _run_sentence_requests(self, requests: Sequence[SentenceLogLikelihood]) -> list[Score]:
        return self._compute_scores(self._encode_sentences(requests))

    def _run_rolling_requests(self, requests: Sequence[RollingLogLikelihood]) -> list[Score]:
        return self._compute_scores(self.text_tokenizer.encode_windows([request.text for request in requests]))

    def _encode_continuations(self, requests: Sequence[LogLikelihood]) -> list[list[Continuation]]:
        return self.chat_formatter.encode_continuations(requests)

    def _run_log_likelihood_requests(self, requests: Sequence[LogLikelihood]) -> list[Score]:
        return self._compute_scores(self._encode_continuations(requests))

    def _encode_candidates(
        self, requests: Sequence[ChoiceLogProbs], prompts: Sequence[TokenIds]
    ) -> list[list[Continuation]]:
        groups = []
        for request, prompt in zip(requests, prompts, strict=True):
            joint_ids = [prompt + candidate for candidate in self.choice_encoder.encode(request.choices).candidates]
            groups.append(self.text_tokenizer.align_continuations(prompt, joint_ids, get_last_turn(request)))
        return groups

    def _score_candidates(
        self, requests: Sequence[ChoiceLogProbs], prompts: Sequence[TokenIds], temperature: float
    ) -> list[list[float]]:
        # Shared single-token choices are read from one next-token distribution for each prompt.
        if len({request.choices for request in requests}) == 1:
            candidates = self.choice_encoder.encode(requests[0].choices).candidates
            if all(len(candidate) == 1 for candidate in candidates):
                token_ids = [token_id for (token_id,) in candidates]
                logprobs = self.engine.compute_next_token_logprobs(prompts, token_ids, temperature)
                self.raise_if_nan(logprobs)
                return logprobs
        return self.compute_logprobs(self._encode_candidates(requests, prompts), temperature)

    def _generate_batch(
        self, requests: Sequence[Generate], sequences: Sequence[SequenceState], runner: ModelRunner
    ) -> None:
        self.generate_sequences(sequences, runner)
