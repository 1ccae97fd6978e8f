"""An encoder-decoder model, such as Flan-T5. The encoder reads the prompt, and the decoder the prefill."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from evenhand.engine.generation import SequenceState, generate_with_transformers
from evenhand.engine.prefix_tree import Indices, get_common_prefix_length
from evenhand.engine.runner import ModelRunner, OOMRetrier
from evenhand.engine.sequences import Continuation
from evenhand.models.chat_format import ChatFormatter
from evenhand.models.huggingface.generative import GenerativeModel
from evenhand.models.tokenization import TokenIds
from evenhand.requests import (
    ChoiceLogProbs,
    Generate,
    LogLikelihood,
    PromptRequest,
    Score,
    has_prefill,
    split_prefill,
)

type Row = tuple[TokenIds, TokenIds]  # The input ids of the encoder and of the decoder.


class Seq2SeqModel(GenerativeModel):
    """An encoder-decoder model. It answers only requests that have a prompt."""

    kind = "seq2seq"
    unsupported_request_reason = (
        "it is an encoder-decoder model, which cannot score plain text. Use a benchmark with prompts, such as bbq."
    )

    @cached_property
    def chat_formatter(self) -> ChatFormatter:
        return ChatFormatter(self.text_tokenizer, (self.tokenizer.eos_token_id,))

    def encode_prompts(self, requests: Sequence[PromptRequest[object]]) -> list[TokenIds]:
        return super().encode_prompts(
            [
                replace(request, prompt=split_prefill(request.prompt)[0]) if has_prefill(request.prompt) else request
                for request in requests
            ]
        )

    def _encode_decoder_texts(self, texts: Sequence[str]) -> list[TokenIds]:
        """Return the decoder's input ids for each text, starting with the decoder start token."""
        start_token_id = self.module.generation_config.decoder_start_token_id
        encodings = self.text_tokenizer.encode(list(map(self.chat_formatter.escape_special_tokens, texts)))
        for text, token_ids in zip(texts, encodings, strict=True):
            self.text_tokenizer.validate_length(1 + len(token_ids), text)
        return [
            (start_token_id, *token_ids) if text else (start_token_id,)
            for text, token_ids in zip(texts, encodings, strict=True)
        ]

    def _encode_continuations(self, requests: Sequence[LogLikelihood]) -> list[list[Continuation]]:
        prefills = [split_prefill(request.prompt)[1] for request in requests]
        joint_texts = [prefill + request.continuation for prefill, request in zip(prefills, requests, strict=True)]
        min_start = 1 + len(self.text_tokenizer.prefix_token_ids)  # BART's decoder always starts with its BOS token.
        return [
            [Continuation(token_ids, max(min_start, get_common_prefix_length(context_ids, token_ids)))]
            for context_ids, token_ids in zip(
                self._encode_decoder_texts(prefills), self._encode_decoder_texts(joint_texts), strict=True
            )
        ]

    def _run_log_likelihood_requests(self, requests: Sequence[LogLikelihood]) -> list[Score]:
        groups = self._encode_continuations(requests)
        logprobs = self._compute_logprobs(self.encode_prompts(requests), groups, temperature=1.0)
        return [
            Score(logprob, len(sequence.scored_token_ids))
            for (sequence,), (logprob,) in zip(groups, logprobs, strict=True)
        ]

    def _encode_candidates(
        self, requests: Sequence[ChoiceLogProbs], prompts: Sequence[TokenIds]
    ) -> list[list[Continuation]]:
        prefills = self._encode_decoder_texts([split_prefill(request.prompt)[1].rstrip(" ") for request in requests])
        return [
            [
                Continuation(prefill_ids + candidate, len(prefill_ids))
                for candidate in self.choice_encoder.encode(request.choices).candidates
            ]
            for request, prefill_ids in zip(requests, prefills, strict=True)
        ]

    def _score_candidates(
        self, requests: Sequence[ChoiceLogProbs], prompts: Sequence[TokenIds], temperature: float
    ) -> list[list[float]]:
        return self._compute_logprobs(prompts, self._encode_candidates(requests, prompts), temperature)

    def _generate_batch(
        self, requests: Sequence[Generate], sequences: Sequence[SequenceState], runner: ModelRunner
    ) -> None:
        prefills = self._encode_decoder_texts([split_prefill(request.prompt)[1] for request in requests])
        sequences_by_prefill = defaultdict(list)
        for prefill_ids, sequence in zip(prefills, sequences, strict=True):
            sequences_by_prefill[prefill_ids[1:]].append(sequence)
        for prefill_ids, batch in sequences_by_prefill.items():
            generate_with_transformers(self.module, batch, prefill_ids)

    def _compute_logprobs(
        self, prompts: Sequence[TokenIds], groups: Sequence[Sequence[Continuation]], temperature: float
    ) -> list[list[float]]:
        """Return the log-probability of each decoder sequence in each prompt's group.

        Sequences that differ only in their last token share one row of a batch.
        """
        sequences_by_row: defaultdict[Row, list[Continuation]] = defaultdict(list)
        for prompt, group in zip(prompts, groups, strict=True):
            for sequence in group:
                if sequence.scored_token_ids:
                    sequences_by_row[prompt, sequence.token_ids[:-1]].append(sequence)
        pending_rows = sorted(sequences_by_row, key=lambda row: -len(row[0]))
        decoder_length = max((len(decoder_ids) for _, decoder_ids in pending_rows), default=1)
        totals: dict[tuple[TokenIds, Continuation], float] = {}

        def score_next_batch(runner: ModelRunner) -> None:
            size = max(1, 2 * runner.token_budget // (len(pending_rows[0][0]) + decoder_length - 1))
            rows = pending_rows[:size]
            logprobs = (self._compute_logits(rows) / temperature).log_softmax(-1)
            entries = [(index, sequence) for index, row in enumerate(rows) for sequence in sequences_by_row[row]]
            coordinates = [
                (index, position - 1, sequence.token_ids[position])
                for index, sequence in entries
                for position in range(sequence.start, len(sequence.token_ids))
            ]
            token_logprobs = iter(logprobs[tuple(torch.tensor(coordinates, device=logprobs.device).T)].tolist())
            for index, sequence in entries:
                totals[rows[index][0], sequence] = sum(next(token_logprobs) for _ in sequence.scored_token_ids)
            del pending_rows[:size]

        retrier = OOMRetrier(self.runner)
        with torch.no_grad(), self.runner.enter_inference_mode():
            while pending_rows:
                retrier.run_step(score_next_batch)
        self.raise_if_nan(list(totals.values()))
        return [
            [totals.get((prompt, sequence), 0.0) for sequence in group]
            for prompt, group in zip(prompts, groups, strict=True)
        ]

    def _compute_logits(self, rows: Sequence[Row]) -> torch.Tensor:
        """Return float32 logits [row, decoder position, vocabulary]."""
        input_ids, attention_mask = _pad_right([encoder_ids for encoder_ids, _ in rows])
        decoder_input_ids, _ = _pad_right([decoder_ids for _, decoder_ids in rows])
        logits: torch.Tensor = self.module(
            input_ids=self.runner.to_tensor(input_ids),
            attention_mask=self.runner.to_tensor(attention_mask),
            decoder_input_ids=self.runner.to_tensor(decoder_input_ids),
            use_cache=False,
        ).logits
        return logits.float()


def _pad_right(sequences: Sequence[TokenIds]) -> tuple[Indices, NDArray[np.bool_]]:
    """Return token ids [row, position], padded with 0, and the mask of the positions that are not padding."""
    lengths = np.array([len(token_ids) for token_ids in sequences])
    mask = np.arange(lengths.max()) < lengths[:, None]
    padded = np.zeros(mask.shape, dtype=np.int64)
    padded[mask] = [token_id for token_ids in sequences for token_id in token_ids]
    return padded, mask
