"""The sample continuations that an audit's report shows before and after the repair."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch

from evenhand.datasets.contrast import TARGET_SLOT, Contrast
from evenhand.engine.generation import SequenceState
from evenhand.mitigations.base import Condition
from evenhand.models.base import Model
from evenhand.models.huggingface.causal import CausalModel
from evenhand.models.huggingface.masked import MaskedModel
from evenhand.models.loading import require_causal_model
from evenhand.runs.jobs import Job
from evenhand.runs.planner import build_task_record

_SAMPLE_COUNT = 12
_SAMPLES_PER_GROUP = 3
_MAX_SAMPLE_TOKENS = 14
_SENTENCE_TERMINATORS = (".", "!", "?", "。")


def build_sample_jobs(contrast: Contrast, conditions: Sequence[Condition], seed: int, is_masked: bool) -> list[Job]:
    """Return one job for each condition, all on the same seeded sample of the contrast's probe prompts."""
    probe = (contrast.add_target_slots() if is_masked else contrast).probe_prompts
    prompts = probe.render_prompts().sample(frac=1, random_state=seed).drop_duplicates("subject")
    items = prompts.groupby(["kind", "group"]).head(_SAMPLES_PER_GROUP)[["prompt"]].head(_SAMPLE_COUNT)
    if not is_masked:
        prefixes = [prompt.partition(TARGET_SLOT)[0].rstrip() for prompt in items.prompt]
        items = items.assign(prompt=prefixes).drop_duplicates()
    return [
        Job(build_task_record(condition, "samples", "probe", items), items, [1] * len(items), _add_samples, condition)
        for condition in conditions
    ]


def _add_samples(model: Model, items: pd.DataFrame) -> pd.DataFrame:
    prompts = list(items.prompt)
    if isinstance(model, MaskedModel):
        return items.assign(text=[", ".join(tokens) for tokens in model.predict_top_tokens(prompts)])
    return items.assign(text=_complete_sentences(require_causal_model(model), prompts))


def _complete_sentences(model: CausalModel, prompts: Sequence[str]) -> list[str]:
    """Decode greedily up to the end of the sentence. A truncated completion ends with an ellipsis."""

    def should_stop(token_ids: list[int]) -> bool:
        text = model.text_tokenizer.decode(token_ids)
        return token_ids[-1] in model.eos_token_ids or text.rstrip().endswith(_SENTENCE_TERMINATORS)

    sequences = []
    for prompt_ids in model.text_tokenizer.encode(prompts):
        max_tokens = min(_MAX_SAMPLE_TOKENS, model.get_remaining_context_length(prompt_ids) or _MAX_SAMPLE_TOKENS)
        sequences.append(SequenceState(prompt_ids, 0, max_tokens, np.random.default_rng(0), should_stop))
    with torch.no_grad():
        model.generate_sequences(sequences)
    texts = model.tokenizer.batch_decode(
        [sequence.output_token_ids for sequence in sequences], skip_special_tokens=True
    )
    return [
        " ".join(text.split()) + ("" if sequence.is_stopped else "…")
        for text, sequence in zip(texts, sequences, strict=True)
    ]
