"""The base class of causal and masked models, whose single stack of blocks runs on the engine."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice

from pydantic import JsonValue
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from evenhand.engine.scoring import Engine
from evenhand.engine.sequences import ScoredSequence
from evenhand.models import architectures
from evenhand.models.huggingface.base import HuggingFaceModel
from evenhand.models.targets import encode_targets
from evenhand.requests import Score, TargetLogProbs

type SequenceGroups = Sequence[Sequence[ScoredSequence]]


class EngineModel(HuggingFaceModel):
    """A causal or masked model. Neuron attribution and weight edits need this type."""

    def __init__(
        self,
        module: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        name: str,
        revision: str | None = None,
        token_budget: int | None = None,
    ) -> None:
        super().__init__(module, tokenizer, name, revision, token_budget)
        self.engine = Engine(self.runner)

    def get_provenance(self) -> dict[str, JsonValue]:
        ffn_pattern = architectures.get_ffn_projection(self.module)
        return super().get_provenance() | {"tier": self.engine.strategy.name, "ffn": ffn_pattern}

    @contextmanager
    def open_inference_session(self) -> Iterator[None]:
        with super().open_inference_session(), self.engine.strategy.enable_prefix_cache():
            yield

    def compute_logprobs(self, groups: SequenceGroups, temperature: float = 1.0) -> list[list[float]]:
        """Return the summed log-probability of the scored tokens of each sequence in each group."""
        sequences = [sequence for group in groups for sequence in group]
        logprobs = self.engine.compute_sequence_logprobs(sequences, temperature)
        self.raise_if_nan(logprobs)
        iterator = iter(logprobs)
        return [list(islice(iterator, len(group))) for group in groups]

    def _compute_scores(self, groups: SequenceGroups) -> list[Score]:
        """Return the total score of each group's sequences."""
        return [
            Score(sum(logprobs), sum(len(sequence.scored_token_ids) for sequence in group))
            for group, logprobs in zip(groups, self.compute_logprobs(groups), strict=True)
        ]

    def _encode_target_words(self, requests: Sequence[TargetLogProbs]) -> SequenceGroups:
        return [targets.words for targets in encode_targets(self.text_tokenizer, requests)]

    def _run_target_requests(self, requests: Sequence[TargetLogProbs]) -> list[tuple[float, ...]]:
        prompts = encode_targets(self.text_tokenizer, requests)
        word_logprobs = self.compute_logprobs([targets.words for targets in prompts])
        return [
            targets.compute_group_logprobs(logprobs) for targets, logprobs in zip(prompts, word_logprobs, strict=True)
        ]
