"""Load the results of `eval`, `locate` and `audit` from their run directories."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypedDict

import pandas as pd

from evenhand.attribution.selection import select_neurons
from evenhand.benchmarks.base import BenchmarkInfo
from evenhand.errors import InputError
from evenhand.options import BudgetOptions
from evenhand.reports.audit import ABLATION, REPAIR, AuditReport, FitOutcome
from evenhand.reports.document import Section
from evenhand.reports.evaluation import build_evaluation_document
from evenhand.reports.locate import build_locate_document
from evenhand.reports.locate_data import LocateData, LocateSettings
from evenhand.reports.measurements import MetricsTable
from evenhand.runs.manifest import MANIFEST_FILE_NAME, ModelRecord
from evenhand.runs.metrics import load_metrics
from evenhand.runs.store import Run
from evenhand.utils.commands import format_command
from evenhand.utils.files import sanitize_file_name
from evenhand.utils.validation import validate_fields
from evenhand.workflows.results import AuditResult, LocateResult, Result
from evenhand.workflows.run_notes import build_provenance_section, generate_run_notes

OUTCOME_FILE_NAME = "outcome.json"  # The diagnostics of an audit's fit, also if no edit met the budget.
_RESUME_HINT = "Repeat the command that created it to resume."


class _ResultFields(TypedDict):
    metrics: pd.DataFrame
    records: dict[str, pd.DataFrame]
    benchmarks: dict[str, BenchmarkInfo]
    notes: list[str]


@dataclass(frozen=True)
class Evaluation:
    """The finished tasks of one or more evaluation runs.

    Attributes:
        fields: The keywords that every result of these runs has.
        model_labels: Maps the values of the `model` column, which may be local paths, to the names in a report.
    """

    fields: _ResultFields
    model_labels: dict[str, str]
    provenance: Section

    @property
    def report_metrics(self) -> MetricsTable:
        return MetricsTable(self.fields["metrics"].replace({"model": self.model_labels}), self.fields["benchmarks"])


def load_evaluation(*runs: Run) -> Evaluation:
    name_counts = Counter(run.manifest.model.name for run in runs)
    metric_tables, notes, model_labels = [], [], {}
    benchmarks: dict[str, BenchmarkInfo] = {}
    record_tables: dict[str, list[pd.DataFrame]] = {}
    for run, label in zip(runs, _build_model_labels(runs), strict=True):
        run_metrics = load_metrics(run)
        if run_metrics.metrics.empty:
            raise InputError(f"{run.directory} has no finished task. {_RESUME_HINT}")
        model_name = run.manifest.model.name
        if name_counts[model_name] > 1:
            model_name += f" ({run.directory})"
        model_labels[model_name] = label
        metric_tables.append(run_metrics.metrics.assign(model=model_name))
        for name in run_metrics.metrics.benchmark.unique():
            record_tables.setdefault(name, []).append(run_metrics.records[name].assign(model=model_name))
        benchmarks |= run_metrics.benchmarks
        notes += [f"{label}. " * (len(runs) > 1) + note for note in generate_run_notes(run, run_metrics)]
    fields = _ResultFields(
        metrics=pd.concat(metric_tables, ignore_index=True),
        records={name: pd.concat(tables) for name, tables in record_tables.items()},
        benchmarks=benchmarks,
        notes=notes,
    )
    return Evaluation(fields, model_labels, build_provenance_section([run.manifest for run in runs]))


def _build_model_labels(runs: Sequence[Run]) -> list[str]:
    """Return a distinct label, without a local path, for the model of each run."""
    labels = [run.manifest.model.label for run in runs]
    # A study names its subdirectories after its models' full paths, so the parent directory's name is used.
    directories = [
        path.parent if (path.parent / MANIFEST_FILE_NAME).exists() else path
        for path in (run.directory.resolve() for run in runs)
    ]
    for suffixes in ([directory.name for directory in directories], range(1, len(runs) + 1)):
        labels = [
            f"{run.manifest.model.label} ({suffix})" if labels.count(label) > 1 else label
            for run, label, suffix in zip(runs, labels, suffixes, strict=True)
        ]
    return labels


def load_evaluation_result(*runs: Run) -> Result:
    evaluation = load_evaluation(*runs)
    build_document = partial(
        build_evaluation_document, evaluation.report_metrics, evaluation.fields["notes"], evaluation.provenance
    )
    return Result(**evaluation.fields, build_document=build_document)


def load_latest_run(directory: Path) -> Run:
    """Load the evaluation run inside an audit or a study, with only the tasks of the latest command."""
    return Run.load(directory).restrict_to_latest()


def build_unfinished_error(run: Run) -> InputError:
    return InputError(f"{run.directory} is unfinished. {_RESUME_HINT}")


def read_locate_settings(run: Run) -> LocateSettings:
    return validate_fields(LocateSettings, run.manifest.settings, run.directory / MANIFEST_FILE_NAME)


def load_locate_data(run: Run) -> LocateData:
    metrics, records, benchmarks = load_metrics(run)
    if "prompts" not in records or len(run.list_finished_tasks()) < len(run.manifest.parts):
        raise build_unfinished_error(run)
    settings = read_locate_settings(run)
    neurons = select_neurons(records["attributions"], settings.share)
    tokens = records.get("tokens", neurons.assign(favours="", opposes=""))[["layer", "neuron", "favours", "opposes"]]
    neurons = neurons.merge(tokens, on=["layer", "neuron"], how="left")
    return LocateData(run.manifest.model.label, settings, neurons, records, MetricsTable(metrics, benchmarks))


def load_locate_result(run: Run) -> LocateResult:
    data, model = load_locate_data(run), run.manifest.model
    return LocateResult(
        metrics=data.metrics.rows,
        records=data.records,
        benchmarks=dict(data.metrics.benchmarks),
        tables={"neurons": data.neurons},
        build_document=partial(build_locate_document, data, build_provenance_section([run.manifest])),
        model_name=model.name,
        weight_hash=model.identity["weights"],
        layer_width=data.settings.width,
    )


def load_audit_result(run: Run) -> AuditResult:
    if not run.list_finished_tasks():
        raise build_unfinished_error(run)
    model, outcome_path = run.manifest.model, run.directory / OUTCOME_FILE_NAME
    evaluation = load_evaluation(load_latest_run(run.directory / "eval"))
    budget = {name: run.manifest.settings.get(name) for name in BudgetOptions.model_fields}
    report = AuditReport(
        load_locate_data(Run.load(run.directory / ABLATION)),
        evaluation.report_metrics,
        run.read_records("samples"),
        validate_fields(FitOutcome, json.loads(outcome_path.read_bytes()), outcome_path),
        validate_fields(BudgetOptions, budget, run.directory / MANIFEST_FILE_NAME),
    )
    local_step = shareable_step = ""
    if report.outcome.test:
        local_step = _format_export_step(model, model.name, run.directory)
        shareable_step = _format_export_step(model, model.label, Path(run.directory.resolve().name))
    build_document = partial(report.build_document, evaluation.fields["notes"], evaluation.provenance, shareable_step)
    result = AuditResult(**evaluation.fields, next_step=local_step, build_document=build_document)
    result.records["samples"] = report.samples
    return result


def _format_export_step(model: ModelRecord, model_name: str, audit_directory: Path) -> str:
    load_options = model.provenance.get("loaded_with")
    options = (load_options if isinstance(load_options, dict) else {}) | {"ffn": model.provenance.get("ffn")}
    output_directory = f"{sanitize_file_name(Path(model_name).name)}-repaired"
    arguments = ["export", model_name, "--with", audit_directory / REPAIR, "-o", output_directory]
    return f"Export the repaired model: {format_command(*arguments, options=options)}"
