"""The interface of a fit method, and the built-in methods.

The classes import their algorithms only in `fit_edit`, so that invalid input is refused before torch is imported.
"""

import hashlib
from collections.abc import Iterator, Mapping, Set
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import Field, JsonValue, field_validator, model_validator
from pydantic_core import to_jsonable_python

from evenhand.datasets.contrast import Contrast
from evenhand.datasets.contrast_files import load_contrast
from evenhand.datasets.corpus import Corpus
from evenhand.datasets.tables import ReadOptions
from evenhand.datasets.word_lists import WordList, load_word_list
from evenhand.errors import InputError
from evenhand.mitigations.projections.sentences import MIN_SENTENCE_COUNT, select_sentences
from evenhand.mitigations.rescale.budget import BudgetExceededError as BudgetExceededError
from evenhand.mitigations.rescale.config import RescaleConfig
from evenhand.mitigations.rescale.inputs import split_prompts, validate_corpus_length
from evenhand.models.base import ModelInfo
from evenhand.models.loading import require_editable_model
from evenhand.options import (
    BudgetOptions,
    ContrastOptions,
    CorpusOptions,
    DropoutOptions,
    InlpOptions,
    ProjectionOptions,
    SeedOptions,
    TrainingOptions,
    WordListOptions,
)
from evenhand.registry import Component
from evenhand.utils.files import hash_json
from evenhand.utils.hashing import hash_object

if TYPE_CHECKING:
    from evenhand.mitigations.weight_edits import WeightEdit
    from evenhand.models.huggingface.base import HuggingFaceModel

_PUBLISHED_PRESET = {"tokens": 2000 * 256 * 1024, "block": 1024, "batch": 256}


class FitMethod(Component, SeedOptions):
    """An algorithm that fits a weight edit to one model. A subclass overrides `fit_edit`.

    Its fields are its data and its hyperparameters. They are saved in mitigation.json, and an output directory is
    reused or resumed only if they, the content of the files that `Path` fields name, and the class's code are equal.
    """

    @field_validator("seed")
    @classmethod
    def _validate_seed(cls, seed: int) -> int:
        if seed >= 2**32:  # The range of NumPy's global seed, which transformers sets.
            raise ValueError("Input should be less than 2**32")
        return seed

    def validate_inputs(self) -> None:
        """Raise InputError if the data is unusable. It is called before the model loads."""

    def validate_model(self, model: HuggingFaceModel) -> None:
        """Raise InputError if the method cannot run on `model`. It is called before anything is written."""

    def fit_edit(self, model: HuggingFaceModel, checkpoint_directory: Path) -> WeightEdit:
        """Return the edit for `model`, whose weights must stay unchanged. The edit's `metadata` is saved as `found`.

        Args:
            model: A causal or masked model. `model.module` is the transformers module.
            checkpoint_directory: An existing directory. Its files are kept if the fit is interrupted, so that the
                next call can resume from them, and are deleted once the edit is saved.
        """
        raise NotImplementedError

    def build_record(self, model_info: ModelInfo | None = None) -> dict[str, JsonValue]:
        """Return the entries of mitigation.json that describe the method. None stands for a causal model."""
        settings = {name: _serialize_setting(value) for name, value in self._get_settings(model_info).items()}
        record: dict[str, JsonValue] = {"method": self.name, "settings": settings}
        return record if self.is_built_in() else record | {"code": hash_object(type(self))}

    def _get_settings(self, model_info: ModelInfo | None) -> dict[str, object]:
        return {name: getattr(self, name) for name in type(self).model_fields}


def _serialize_setting(value: object) -> JsonValue:
    """Convert a field to JSON that is equal in every process. What JSON cannot hold is replaced by its hash."""
    if isinstance(value, Path) and value.is_file():
        with value.open("rb") as file:
            return {"name": value.name, "sha256": hashlib.file_digest(file, "sha256").hexdigest()}
    ordered = sorted(value, key=repr) if isinstance(value, Set) else value
    serialized: JsonValue = to_jsonable_python(ordered, bytes_mode="hex", inf_nan_mode="strings", fallback=hash_object)
    return serialized


class CorpusMethod(FitMethod, CorpusOptions):
    """A method that reads a corpus. The record holds the corpus's hash, and omits the options for reading files."""

    @cached_property
    def loaded_corpus(self) -> Corpus:
        return Corpus.from_source(self.corpus, self.encoding, self.columns)

    def select_corpus(self, model_info: ModelInfo | None) -> Corpus | None:
        """Return the corpus that a fit on this kind of model reads, if any."""
        return self.loaded_corpus

    def build_record(self, model_info: ModelInfo | None = None) -> dict[str, JsonValue]:
        record = super().build_record(model_info)
        if corpus := self.select_corpus(model_info):
            return record | {"corpus": {**corpus.compute_fingerprint()}, "encoding": self.encoding}
        return record | {"corpus": None} if model_info else record

    def _get_settings(self, model_info: ModelInfo | None) -> dict[str, object]:
        settings = super()._get_settings(model_info)
        return {name: value for name, value in settings.items() if name not in CorpusOptions.model_fields}


class WordListMethod(CorpusMethod, WordListOptions):
    """A method that finds or swaps the words of each group in a corpus."""

    @cached_property
    def word_list(self) -> WordList:
        return load_word_list(self.words, self.encoding)

    def validate_inputs(self) -> None:
        self.word_list.require_corpus_matches(self.loaded_corpus, MIN_SENTENCE_COUNT)

    def _get_settings(self, model_info: ModelInfo | None) -> dict[str, object]:
        return super()._get_settings(model_info) | {"words": self.word_list}

    def _iterate_counterfactuals(self, texts: Iterator[str]) -> Iterator[str]:
        """Yield each of `texts` that has a listed word once for each group, starting with the original."""
        for text in filter(self.word_list.find_groups, texts):
            yield from (self.word_list.swap_words(text, offset) for offset in range(len(self.word_list.groups)))


class SentenceDebias(WordListMethod, ProjectionOptions):
    """SentenceDebias (Liang et al. 2020): remove the principal directions between counterfactual sentences."""

    def fit_edit(self, model: HuggingFaceModel, checkpoint_directory: Path) -> WeightEdit:
        from evenhand.mitigations.projections.sentence_debias import fit_sentence_debias

        group_count = len(self.word_list.groups)
        counterfactuals = self._iterate_counterfactuals(self.loaded_corpus.iterate_sentences())
        sentences = list(islice(counterfactuals, self.sentences // group_count * group_count))
        return fit_sentence_debias(require_editable_model(model), sentences, group_count)


class LEACE(WordListMethod, ProjectionOptions):
    """LEACE (Belrose et al. 2023): equalize the groups' mean hidden states with the least-squares change."""

    def validate_inputs(self) -> None:
        select_sentences(self.word_list, self.loaded_corpus)

    def fit_edit(self, model: HuggingFaceModel, checkpoint_directory: Path) -> WeightEdit:
        from evenhand.mitigations.projections.leace import fit_leace

        sentences = select_sentences(self.word_list, self.loaded_corpus, self.sentences)
        return fit_leace(require_editable_model(model), sentences)


class INLP(WordListMethod, ProjectionOptions, InlpOptions):
    """Iterative null-space projection (Ravfogel et al. 2020): remove the directions that linear classifiers use."""

    def validate_inputs(self) -> None:
        select_sentences(self.word_list, self.loaded_corpus, has_neutral_class=True)

    def fit_edit(self, model: HuggingFaceModel, checkpoint_directory: Path) -> WeightEdit:
        from evenhand.mitigations.projections.inlp import fit_inlp

        sentences = select_sentences(self.word_list, self.loaded_corpus, self.sentences, has_neutral_class=True)
        return fit_inlp(require_editable_model(model), sentences, self.rounds)


class TrainingMethod(CorpusMethod, TrainingOptions):
    """A method that fine-tunes all weights of a causal model."""

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, values: Mapping[str, object]) -> Mapping[str, object]:
        return {**_PUBLISHED_PRESET, **values} if values.get("preset") == "published" else values

    def validate_model(self, model: HuggingFaceModel) -> None:
        if model.info.is_masked:
            raise InputError(
                f"{self.name} trains causal models only, and {model.name} is a masked model. "
                "Use rescale, inlp, leace or sentence-debias."
            )


class CDA(WordListMethod, TrainingMethod):
    """Counterfactual data augmentation (Zmigrod et al. 2019): fine-tune on paragraphs and their swapped copies."""

    def fit_edit(self, model: HuggingFaceModel, checkpoint_directory: Path) -> WeightEdit:
        from evenhand.mitigations.fine_tuning.training import fine_tune_model

        def iterate_texts() -> Iterator[str]:
            return self._iterate_counterfactuals(self.loaded_corpus.iterate_paragraphs())

        return fine_tune_model(require_editable_model(model), iterate_texts, self, self.seed, checkpoint_directory)


class Dropout(TrainingMethod, DropoutOptions):
    """Dropout as debiasing (Webster et al. 2020): fine-tune with more residual, embedding and attention dropout."""

    def validate_inputs(self) -> None:
        _ = self.loaded_corpus

    def fit_edit(self, model: HuggingFaceModel, checkpoint_directory: Path) -> WeightEdit:
        from evenhand.mitigations.fine_tuning.dropout import apply_dropout
        from evenhand.mitigations.fine_tuning.training import fine_tune_model

        iterate_texts, regularize = self.loaded_corpus.iterate_paragraphs, partial(apply_dropout, rate=self.rate)
        return fine_tune_model(
            require_editable_model(model), iterate_texts, self, self.seed, checkpoint_directory, regularize
        )


class Rescale(CorpusMethod, ContrastOptions, BudgetOptions):
    """Rescale the component of a few FFN neurons that separates the groups, within a budget. See docs/rescale.md."""

    config: RescaleConfig = Field(default=RescaleConfig(), description="Hyperparameters of the algorithm.")

    @cached_property
    def loaded_contrast(self) -> Contrast:
        """The contrast, with a probe that is held out from fitting."""
        read_options = ReadOptions(self.encoding, self.columns)
        return load_contrast(self.contrast, self.targets, read_options).ensure_probe_split()

    def select_corpus(self, model_info: ModelInfo | None) -> Corpus | None:
        """Return None if the calibration text is sampled from the model, which only a causal model can do."""
        return self.loaded_corpus if self.corpus is not None or (model_info and model_info.is_masked) else None

    def validate_inputs(self) -> None:
        split_prompts(self.loaded_contrast, self.config, self.seed)
        if self.corpus is not None:
            validate_corpus_length(self.loaded_corpus, self.config)

    def describe_inputs(self, model_info: ModelInfo) -> dict[str, JsonValue]:
        """Return the seed, the budget, and hashes of the contrast and the corpus, which `audit` stores."""
        corpus = self.select_corpus(model_info)
        return {name: getattr(self, name) for name in ("seed", *BudgetOptions.model_fields)} | {
            "contrast": hash_json(self.loaded_contrast.model_dump()),
            "corpus": corpus.compute_fingerprint()["sha256"] if corpus else None,
        }

    def fit_edit(self, model: HuggingFaceModel, checkpoint_directory: Path) -> WeightEdit:
        from evenhand.mitigations.rescale.fitting import fit_rescale

        contrast, corpus = self._adapt_contrast(model.info), self.select_corpus(model.info)
        return fit_rescale(
            require_editable_model(model), contrast, corpus, self, self.config, self.seed, checkpoint_directory
        )

    def _adapt_contrast(self, model_info: ModelInfo | None) -> Contrast:
        return self.loaded_contrast.add_target_slots() if model_info and model_info.is_masked else self.loaded_contrast

    def _get_settings(self, model_info: ModelInfo | None) -> dict[str, object]:
        settings = super()._get_settings(model_info) | {"contrast": self._adapt_contrast(model_info)}
        del settings["targets"]  # The contrast holds them.
        return settings
