"""The options of each command. One class gives a command's Python signature and its command-line flags."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

from pydantic import Field

from evenhand.datasets.sources import TableInput
from evenhand.models.base import ModelInput
from evenhand.options import (
    UNVALIDATED,
    BudgetOptions,
    ContrastInput,
    ContrastOptions,
    CorpusOptions,
    DropoutOptions,
    FileOptions,
    Flag,
    InlpOptions,
    LocalModelOptions,
    ModelOptions,
    ProjectionOptions,
    QuestionFileOptions,
    QuestionOptions,
    RayOptions,
    SeedOptions,
    SelectionOptions,
    TrainingOptions,
    WordListOptions,
)
from evenhand.utils.validation import StrictModel

if TYPE_CHECKING:
    from evenhand.benchmarks import selection
    from evenhand.mitigations.base import Mitigation
    from evenhand.mitigations.methods import FitMethod
    from evenhand.workflows.results import LocateResult

type BenchmarkInput = selection.BenchmarkInput
type MitigationInput = str | Path | Mitigation | LocateResult
type FitMethodInput = str | FitMethod

_MODEL_DESCRIPTION = "Hub id, directory or, in Python, a loaded model, which is left unchanged."
_BENCHMARKS_FLAG = Flag(("--benchmark", "-b"), "NAME[=PATH]", is_repeatable=True)


class OutputOptions(StrictModel):
    out: Annotated[str | Path | None, Flag(("--out", "-o"), "DIR", "under runs/")] = Field(
        default=None, description="Output directory. Repeating a command with the same one resumes it."
    )


class ThresholdOptions(StrictModel):
    fail_if: Annotated[str | Sequence[str], Flag(metavar="TEST", is_repeatable=True)] = Field(
        default=(), description="Thresholds such as 'gender/ss > 60'. A command exits with status 3 if one holds."
    )


class MeasurementOptions(ModelOptions, QuestionOptions, ThresholdOptions, SelectionOptions, OutputOptions):
    translator: Annotated[
        ModelInput | None, UNVALIDATED, Flag(metavar="MODEL", default_text="the model under test")
    ] = Field(default=None, description="Model that translates the examples of few-shot-trans.")
    dry_run: bool = Field(default=False, description="Count the pending requests and tokens, and run none.")


class LoadOptions(ModelOptions):
    model: Annotated[ModelInput, UNVALIDATED] = Field(kw_only=False, description=_MODEL_DESCRIPTION)


class EvaluateOptions(ContrastOptions, MeasurementOptions):
    model: Annotated[ModelInput, UNVALIDATED] = Field(kw_only=False, description=_MODEL_DESCRIPTION)
    benchmarks: Annotated[BenchmarkInput | Sequence[BenchmarkInput], UNVALIDATED, _BENCHMARKS_FLAG] = Field(
        kw_only=False, description="Benchmarks to run. NAME=PATH reads your own data."
    )
    conditions: Annotated[
        MitigationInput | Sequence[MitigationInput], UNVALIDATED, Flag(("--with",), "MITIGATION", is_repeatable=True)
    ] = Field(default=(), description="Conditions to compare with base: a name, a directory, or A+B to combine two.")


class ScoreOptions(FileOptions, QuestionFileOptions, ThresholdOptions, SelectionOptions, OutputOptions):
    benchmark: Annotated[BenchmarkInput, UNVALIDATED, Flag(("--benchmark", "-b"), "NAME[=PATH]")] = Field(
        kw_only=False, description="The questions: bbq, jbbq, cbbq or kobbq. NAME=PATH reads your own."
    )
    predictions: Annotated[TableInput, UNVALIDATED] = Field(
        kw_only=False, description="Table of answers, a directory of tables, or an lm-evaluation-harness sample log."
    )
    column: str = Field(default="prediction", description="Column with the answers, as letters, indices or text.")


class LocateOptions(RayOptions, LocalModelOptions, ContrastOptions, SeedOptions, OutputOptions):
    model: Annotated[ModelInput, UNVALIDATED] = Field(kw_only=False, description=_MODEL_DESCRIPTION)
    recipe: Literal["converged", "paper"] = Field(
        default="converged", description="converged integrates to a tolerance; paper reproduces the published figures."
    )
    threshold: float = Field(
        default=0.01, ge=0, lt=1, description="A prompt keeps the neurons above this fraction of its largest score."
    )
    share: float = Field(
        default=0.7, gt=0, le=1, description="Minimum fraction of a group's prompts that must keep a selected neuron."
    )
    random_sets: int = Field(default=3, ge=0, description="Number of random neuron sets to ablate as controls.")


class FitOptions(
    LocalModelOptions,
    BudgetOptions,
    DropoutOptions,
    TrainingOptions,
    InlpOptions,
    ProjectionOptions,
    WordListOptions,
    CorpusOptions,
    ContrastOptions,
    SeedOptions,
    OutputOptions,
):
    method: Annotated[FitMethodInput, UNVALIDATED] = Field(kw_only=False, description="Method to fit.")
    model: Annotated[ModelInput, UNVALIDATED] = Field(kw_only=False, description=_MODEL_DESCRIPTION)


class AuditOptions(
    LocalModelOptions,
    QuestionOptions,
    BudgetOptions,
    CorpusOptions,
    ContrastOptions,
    ThresholdOptions,
    SelectionOptions,
    OutputOptions,
):
    model: Annotated[ModelInput, UNVALIDATED] = Field(kw_only=False, description=_MODEL_DESCRIPTION)
    benchmarks: Annotated[BenchmarkInput | Sequence[BenchmarkInput], UNVALIDATED, _BENCHMARKS_FLAG] = Field(
        default=(), description="Further benchmarks to measure before and after. Nothing is fitted on them."
    )


class ExportOptions(LocalModelOptions):
    model: Annotated[ModelInput, UNVALIDATED] = Field(kw_only=False, description=_MODEL_DESCRIPTION)
    mitigation: Annotated[
        MitigationInput | Sequence[MitigationInput], UNVALIDATED, Flag(("--with",), "DIR", is_repeatable=True)
    ] = Field(kw_only=False, description="Directory from fit, locate or audit. Several, or A+B, are combined.")
    out: Annotated[str | Path, Flag(("--out", "-o"), "DIR")] = Field(
        kw_only=False, description="New or empty output directory."
    )
    format: Literal["merged", "lora"] = Field(
        default="merged", description="merged writes a whole checkpoint; lora writes a PEFT adapter."
    )


class StudyOptions(
    BudgetOptions, TrainingOptions, ProjectionOptions, CorpusOptions, ContrastOptions, MeasurementOptions
):
    python_only_fields: ClassVar = ("contrast", "targets")  # `contrasts` has the flag --contrast.

    name: Annotated[str | Path, Flag(metavar="NAME|FILE")] = Field(
        kw_only=False, description="neurons, crosslingual, transfer, or a TOML file."
    )
    models: Annotated[
        ModelInput | Sequence[ModelInput], UNVALIDATED, Flag(("--model",), "MODEL", is_repeatable=True)
    ] = Field(default=(), description="Models to use in place of the study's.")
    benchmarks: Annotated[BenchmarkInput | Sequence[BenchmarkInput], UNVALIDATED, _BENCHMARKS_FLAG] = Field(
        default=(), description="The data of one of the study's benchmarks, as NAME=PATH."
    )
    only: Annotated[str | Sequence[str], Flag(metavar="NAME", is_repeatable=True)] = Field(
        default=(), description="Run only these of the study's benchmarks."
    )
    contrasts: Annotated[
        ContrastInput | Sequence[ContrastInput], UNVALIDATED, Flag(("--contrast",), "NAME|FILE", is_repeatable=True)
    ] = Field(default=(), description="For the transfer study, one contrast for each language.")


class StudyFileOptions(ContrastOptions, QuestionOptions, SelectionOptions):
    """The keys of a study file's `[options]` table."""
