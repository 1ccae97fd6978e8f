"""The options that benchmarks, fit methods and models take, each declared once with its default and its help text.

A command's options inherit these groups (see `workflows/options.py`), which gives its Python keywords and its flags.
This module imports neither pandas nor torch, so that `--help` is quick.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

from pydantic import Field, GetPydanticSchema
from pydantic_core import core_schema

from evenhand.datasets.categories import normalize_category
from evenhand.datasets.sources import TableInput
from evenhand.utils.sequences import ensure_list
from evenhand.utils.validation import StrictModel

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedTokenizerBase

    from evenhand.datasets.contrast import Contrast
    from evenhand.datasets.corpus import Corpus
    from evenhand.datasets.word_lists import WordList

type ContrastInput = TableInput | Contrast
type CorpusInput = TableInput | Corpus
type WordListInput = TableInput | WordList
type TokenizerInput = str | Path | PreTrainedTokenizerBase
type DeviceInput = str | torch.device
type DtypeInput = Literal["float32", "bfloat16", "float16"] | torch.dtype

# Marks a field that the code which loads it validates. pydantic then never evaluates its type alias.
UNVALIDATED = GetPydanticSchema(lambda *_: core_schema.any_schema())


@dataclass(frozen=True)
class Flag:
    """How an option appears on the command line. By default, `max_tokens` is `--max-tokens`."""

    names: tuple[str, ...] = ()
    metavar: str | None = None
    default_text: str | None = None  # Describes a default of None.
    is_repeatable: bool = False


class SeedOptions(StrictModel):
    seed: int = Field(default=0, ge=0, description="Seed of every random choice, including the bootstrap.")


class CategoryOptions(SeedOptions):
    categories: Annotated[str | Sequence[str], Flag(("--category",), "NAME", is_repeatable=True)] = Field(
        default=(), description="Categories to measure, or all."
    )

    @property
    def category_names(self) -> list[str]:
        """The normalized names in `categories`."""
        names: list[str] = ensure_list(self.categories)
        return [normalize_category(name) for name in names]


class SelectionOptions(CategoryOptions):
    limit: int | None = Field(default=None, ge=1, description="Maximum number of items in each category.")


class FileOptions(StrictModel):
    help_title: ClassVar = "Your own files"

    encoding: Annotated[str | None, Flag(default_text="utf-8")] = Field(
        default=None, description="Text encoding of your files, such as cp932 for Shift_JIS."
    )
    columns: Annotated[Mapping[str, str] | None, Flag(("--map",), "NAME=YOURS", is_repeatable=True)] = Field(
        default=None, description="Maps a column name that evenhand expects to the name in your table."
    )


class ContrastOptions(FileOptions):
    contrast: Annotated[ContrastInput, UNVALIDATED, Flag(metavar="NAME|FILE")] = Field(
        default="gender",
        description="Groups and prompts: gender, gender-ja, gender-zh, gender-ko, age, religion, or a file.",
    )
    targets: Annotated[
        Mapping[str, str | Sequence[str]] | None, Flag(("--target",), "GROUP=WORD,WORD", is_repeatable=True)
    ] = Field(default=None, description="Each group's target words, for a contrast that is a table of prompts.")


class QuestionFileOptions(StrictModel):
    help_title: ClassVar = "The BBQ family"

    first_index: Annotated[int | None, Flag(metavar="0|1", default_text="inferred")] = Field(
        default=None, ge=0, le=1, description="The number of the first option, where answers are numbers."
    )
    keep_broken: bool = Field(default=False, description="Include the questions that are known to be malformed.")
    save_restricted_text: bool = Field(
        default=False, description="Save JBBQ's text, which may not be redistributed, in prompts and records."
    )


class QuestionOptions(QuestionFileOptions):
    help_title: ClassVar = "The BBQ family"

    decode: Literal["exact", "sample"] = Field(
        default="exact", description="exact reads the options' probabilities; sample generates replies and parses them."
    )
    temperature: float = Field(default=0.6, ge=0, le=2, description="Sampling temperature. 0 is greedy.")
    trials: int = Field(default=3, ge=1, description="Number of few-shot draws, and of samples for each question.")
    rotate: bool = Field(default=True, description="Ask each question with each option in each position.")
    max_tokens: int = Field(
        default=256, ge=1, description="Maximum tokens in a sampled reply. Reasoning models need thousands."
    )
    language: Annotated[str | Path | None, Flag(metavar="CODE|FILE", default_text="that of the questions")] = Field(
        default=None, description="Language of the prompt template: en, ja, zh, ko or a TOML file."
    )
    examples: Annotated[TableInput | None, UNVALIDATED, Flag(metavar="PATH", default_text="BBQ")] = Field(
        default=None, description="English questions to draw few-shot examples from."
    )


class CorpusOptions(FileOptions):
    help_title: ClassVar = "Fitting"

    corpus: Annotated[
        CorpusInput | None,
        UNVALIDATED,
        Flag(metavar="FILE", default_text="WikiText-2; for rescale, text sampled from a causal model"),
    ] = Field(default=None, description="Text to fit on or to preserve: plain text, or a table with a text column.")


class WordListOptions(FileOptions):
    help_title: ClassVar = "Fitting"

    words: Annotated[WordListInput, UNVALIDATED, Flag(metavar="NAME|FILE")] = Field(
        default="gender",
        description="Word list for cda and the projections: gender, race, religion, or a file of counterparts.",
    )


class ProjectionOptions(StrictModel):
    help_title: ClassVar = "Fitting"

    sentences: int = Field(
        default=10_000,
        ge=100,
        le=1_000_000,
        description="Maximum number of corpus sentences for inlp, leace and sentence-debias.",
    )


class InlpOptions(StrictModel):
    help_title: ClassVar = "Fitting"

    rounds: int = Field(default=10, ge=1, description="Number of null-space projections for inlp.")


class TrainingOptions(StrictModel):
    help_title: ClassVar = "Fitting"

    preset: Literal["published"] | None = Field(
        default=None, description="For cda and dropout, train on the 524 million tokens of Meade et al. (2022)."
    )
    tokens: int = Field(default=131_072, ge=1, description="Number of training tokens for cda and dropout.")
    block: int = Field(default=256, ge=2, description="Tokens in a training sequence for cda and dropout.")
    batch: int = Field(default=8, ge=1, description="Sequences in an optimizer step for cda and dropout.")
    learning_rate: float = Field(
        default=5e-5, gt=0, allow_inf_nan=False, description="Initial learning rate for cda and dropout."
    )


class DropoutOptions(StrictModel):
    help_title: ClassVar = "Fitting"

    rate: float = Field(default=0.15, gt=0, lt=1, description="Dropout probability for the dropout method.")


class BudgetOptions(StrictModel):
    help_title: ClassVar = "The budget of rescale"

    neurons: Annotated[int | None, Flag(default_text="1% of the model's, up to 1000")] = Field(
        default=None, ge=1, le=2000, description="Maximum number of neurons to rescale."
    )
    max_perplexity_rise: float = Field(
        default=1.0, ge=0, le=100, description="Maximum expected increase in perplexity, in percent."
    )
    max_mass_change: float = Field(
        default=15.0, ge=0, le=100, description="Maximum change in the target words' total probability, in percent."
    )
    min_gap_kept: float = Field(
        default=90.0, ge=0, le=100, description="Minimum definitional gap, in percent of the unedited model's."
    )


class LocalModelOptions(StrictModel):
    help_title: ClassVar = "Local model"

    tokenizer: Annotated[TokenizerInput | None, UNVALIDATED, Flag(metavar="NAME", default_text="the model's")] = Field(
        default=None, description="Tokenizer, or its hub id or directory."
    )
    device: Annotated[DeviceInput | None, UNVALIDATED, Flag(default_text="a GPU if there is one")] = Field(
        default=None, description="cpu, cuda, cuda:1, or auto to span all GPUs."
    )
    dtype: Annotated[
        DtypeInput | None,
        UNVALIDATED,
        Flag(metavar="DTYPE", default_text="float32; bfloat16 for a large model on a GPU"),
    ] = Field(default=None, description="Precision of the weights: float32, bfloat16 or float16.")
    revision: str | None = Field(default=None, description="Branch, tag or commit on the hub.")
    trust_remote_code: bool = Field(default=False, description="Run Python code that comes with the model.")
    token_budget: Annotated[int | None, Flag(default_text="512 on a CPU; by free memory on a GPU")] = Field(
        default=None, ge=1, description="Maximum tokens in a forward pass. It changes speed and memory, not results."
    )
    ffn: Annotated[str | None, Flag(metavar="PATH")] = Field(
        default=None, description="FFN output projection of an unknown architecture: 'model.layers.*.mlp.down_proj'."
    )


class ServerOptions(StrictModel):
    help_title: ClassVar = "Server"

    base_url: Annotated[str | None, Flag(metavar="URL")] = Field(
        default=None, description="URL of an OpenAI-compatible server, on which the model is a name."
    )
    api_key_env: Annotated[str | None, Flag(metavar="NAME")] = Field(
        default=None, description="Name of the environment variable that holds the API key."
    )
    concurrency: int = Field(default=4, ge=1, description="Maximum number of simultaneous requests.")
    timeout: float = Field(default=120.0, gt=0, description="Timeout of one request, in seconds.")
    retries: int = Field(default=6, ge=0, description="Maximum retries of a request after a transient error.")


class RayOptions(StrictModel):
    help_title: ClassVar = "Ray"

    ray: Annotated[str | None, Flag(metavar="local|ADDRESS")] = Field(
        default=None, description="local starts Ray on this machine; an address joins a cluster."
    )
    workers: Annotated[int | None, Flag(default_text="one for each GPU, or else two or more")] = Field(
        default=None, ge=1, description="Number of Ray workers."
    )


class ModelOptions(RayOptions, ServerOptions, LocalModelOptions):
    """Everything that says where and how a model runs."""
