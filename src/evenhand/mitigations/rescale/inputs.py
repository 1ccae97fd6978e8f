"""The prompts and the corpus of `rescale`, which are validated before torch is imported."""

from itertools import accumulate

import numpy as np
import pandas as pd

from evenhand.datasets.contrast import Contrast
from evenhand.datasets.corpus import Corpus
from evenhand.errors import InputError
from evenhand.mitigations.rescale.config import RescaleConfig
from evenhand.requests import TargetLogProbs


def split_prompts(contrast: Contrast, config: RescaleConfig, seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the training and the validation prompts.

    A validation prompt has the targets of the first fit block, and a subject and a template that no training prompt
    has. The template of a block that has only one is shared.
    """
    prompts, rng = contrast.build_fit_table(), np.random.default_rng(seed)

    def draw_held_out_mask(column: str, strata: list[str]) -> pd.Series[bool]:
        held_out_values: list[str] = []
        for _, rows in prompts.groupby(strata, sort=False):
            values = rng.permutation(rows[column].unique())
            held_out_values += list(values[: max(len(values) > 1, round(len(values) * config.validation_fraction))])
        return prompts[column].isin(held_out_values)

    is_subject_held_out = draw_held_out_mask("subject", ["kind", "group"])
    is_template_held_out = draw_held_out_mask("template", ["block"])
    is_only_template = prompts.groupby("block").template.transform("nunique") == 1
    validation_prompts = prompts[is_subject_held_out & (is_template_held_out | is_only_template) & prompts.main_words]
    if (validation_prompts.kind == "definitional").all():
        raise InputError(
            f"The contrast {contrast.name} is too small to fit on: it has no neutral or stereotyped prompt to hold out "
            "for validation. Add subjects or prompts."
        )
    shuffled_prompts = validation_prompts.sample(frac=1, random_state=rng)
    training_prompts = prompts[~is_subject_held_out & ~is_template_held_out]
    return training_prompts, shuffled_prompts.groupby("kind").head(config.max_validation_prompts)


def select_definitional_prompts(prompts: pd.DataFrame) -> pd.DataFrame:
    return prompts[prompts.kind == "definitional"]


def build_target_requests(prompts: pd.DataFrame) -> list[TargetLogProbs]:
    return list(map(TargetLogProbs, prompts.prompt, prompts.targets, strict=True))


def validate_corpus_length(corpus: Corpus, config: RescaleConfig) -> None:
    character_counts = accumulate(map(len, corpus.iterate_paragraphs()))
    if not any(character_count >= config.min_corpus_characters for character_count in character_counts):
        raise build_short_corpus_error(corpus, config)


def build_short_corpus_error(corpus: Corpus, config: RescaleConfig) -> InputError:
    return InputError(
        f"{corpus.path} has too little text to preserve: at least {sum(config.text_counts) * config.text_length:,} "
        f"tokens and {config.min_corpus_characters:,} characters are required. Use a larger `corpus`, or omit it."
    )
