"""Calibration text: plain text on which an edit should leave the model's predictions unchanged."""

from collections.abc import Sequence
from itertools import batched, chain, islice

import numpy as np
import torch
from torch import Tensor

from evenhand.datasets.contrast import TARGET_SLOT
from evenhand.datasets.corpus import Corpus
from evenhand.engine.generation import GENERATION_BATCH_SIZE, SequenceState
from evenhand.mitigations.rescale.config import RescaleConfig
from evenhand.mitigations.rescale.inputs import build_short_corpus_error
from evenhand.models.huggingface.causal import CausalModel
from evenhand.models.huggingface.engine_model import EngineModel
from evenhand.models.huggingface.masked import MaskedTextTokenizer
from evenhand.models.loading import require_causal_model
from evenhand.models.tokenization import TextTokenizer
from evenhand.utils import progress


def build_calibration_tokens(
    model: EngineModel, corpus: Corpus | None, prompts: Sequence[str], config: RescaleConfig, seed: int
) -> Tensor:
    """Return token ids [text, position]: passages of `corpus`, or else samples from `model`.

    Some samples start with one of `prompts`, since unprompted text may seldom be about people. For a masked model,
    `corpus` is required, and `config.mask_fraction` of the tokens are masked.
    """
    tokenizer, rng = model.text_tokenizer, np.random.default_rng(seed)
    text_length = min(config.text_length, tokenizer.context_length or config.text_length)
    if not isinstance(tokenizer, MaskedTextTokenizer):
        texts = (
            _draw_passages(tokenizer, corpus, text_length - 1, config, rng)
            if corpus
            else _sample_texts(require_causal_model(model), prompts, text_length - 1, config, rng)
        )
        return torch.tensor([[tokenizer.start_token_id, *token_ids] for token_ids in texts])
    assert corpus, "a masked model cannot generate text"
    prefix, suffix = tokenizer.prefix_token_ids, tokenizer.suffix_token_ids
    length = text_length - len(prefix + suffix)
    is_masked = np.tile(np.arange(length) < config.mask_fraction * length, (sum(config.text_counts), 1))
    is_masked = rng.permuted(is_masked, axis=1)
    masked_texts = np.where(is_masked, tokenizer.mask_token_id, _draw_passages(tokenizer, corpus, length, config, rng))
    return torch.tensor([[*prefix, *token_ids, *suffix] for token_ids in masked_texts.tolist()])


def _draw_passages(
    tokenizer: TextTokenizer, corpus: Corpus, length: int, config: RescaleConfig, rng: np.random.Generator
) -> list[list[int]]:
    """Return random disjoint passages of `length` tokens."""
    text_count = sum(config.text_counts)
    paragraphs = islice(corpus.iterate_paragraphs(), config.max_corpus_paragraphs)
    truncated_paragraphs = [paragraph[: config.max_paragraph_characters] for paragraph in paragraphs]
    token_ids = list(chain.from_iterable(tokenizer.encode_without_special_tokens(truncated_paragraphs)))
    if len(token_ids) < text_count * length:
        raise build_short_corpus_error(corpus, config)
    indices = rng.permutation(len(token_ids) // length)[:text_count]
    return [token_ids[index * length : (index + 1) * length] for index in indices]


def _sample_texts(
    model: CausalModel, prompts: Sequence[str], length: int, config: RescaleConfig, rng: np.random.Generator
) -> list[list[int]]:
    """Return samples of `length` tokens at temperature 1. A prompt fills at most half of a sample."""
    tokenizer, text_count, interval = model.text_tokenizer, sum(config.text_counts), config.prompted_text_interval
    prefixes: list[tuple[int, ...]] = [()] * text_count
    if prompts:
        indices = rng.integers(len(prompts), size=len(prefixes[::interval])).tolist()
        prefix_texts = [prompts[index].partition(TARGET_SLOT)[0].rstrip() for index in indices]
        prefixes[::interval] = [
            prefix[: length // 2] for prefix in tokenizer.encode_without_special_tokens(prefix_texts)
        ]
    sequences = [
        SequenceState((tokenizer.start_token_id, *prefix), 1.0, length - len(prefix), sequence_rng, lambda _: False)
        for prefix, sequence_rng in zip(prefixes, rng.spawn(text_count), strict=True)
    ]
    with (
        torch.no_grad(),
        model.runner.enter_inference_mode(),
        progress.track_stage("Sampling calibration text", text_count),
    ):
        for batch in batched(sequences, GENERATION_BATCH_SIZE, strict=False):
            model.generate_sequences(batch)
            progress.advance_stage(len(batch))
    return [[*sequence.prompt_token_ids[1:], *sequence.output_token_ids] for sequence in sequences]
