"""Load the result of each kind of study from its run directory."""

import json
from functools import partial
from itertools import combinations
from pathlib import Path

import pandas as pd
from pydantic import BaseModel
from safetensors.numpy import load_file

from evenhand.attribution.overlap import compute_overlap
from evenhand.attribution.selection import select_neurons
from evenhand.mitigations.base import RECORD_FILE_NAME, TENSORS_FILE_NAME
from evenhand.reports.audit import ABLATION, REPAIR
from evenhand.reports.comparison import build_comparison_document, build_paper_table
from evenhand.reports.formatting import filter_rows
from evenhand.reports.recommendations import CONFIRMED, Recommendation, recommend_conditions
from evenhand.reports.study import build_study_document
from evenhand.reports.transfer import TransferReport, build_transfer_matrix
from evenhand.runs.manifest import StudyLayout
from evenhand.runs.store import Run
from evenhand.utils.files import sanitize_file_name
from evenhand.utils.validation import validate_fields
from evenhand.workflows.prompt_files import get_prompt_file_path
from evenhand.workflows.results import Result
from evenhand.workflows.run_results import (
    Evaluation,
    build_unfinished_error,
    load_evaluation,
    load_latest_run,
    load_locate_data,
    read_locate_settings,
)


class _TransferSettings(BaseModel):
    contrasts: list[str]


def list_evaluation_runs(run: Run) -> list[Run]:
    """Return the evaluation runs inside an audit or a study. Any other run is returned as it is."""
    if run.manifest.kind == "study":
        return [load_latest_run(run.directory / sanitize_file_name(name)) for name in _get_layout(run).runs]
    if run.manifest.kind in ("audit", "study neurons", "study transfer"):
        return [load_latest_run(run.directory / "eval")]
    return [run]


def _get_layout(run: Run) -> StudyLayout:
    if run.manifest.study is None:
        raise build_unfinished_error(run)
    return run.manifest.study


def load_study_result(run: Run) -> Result:
    layout, model_runs = _get_layout(run), list_evaluation_runs(run)
    evaluation = load_evaluation(*model_runs)
    advice, prompt_files = _build_advice(model_runs, evaluation, run.manifest.seed)
    build_document = partial(
        build_study_document,
        layout.title,
        layout.grids,
        evaluation.report_metrics,
        advice.replace({"model": evaluation.model_labels}),
        [*layout.notes, *evaluation.fields["notes"]],
        evaluation.provenance,
    )
    return Result(**evaluation.fields, tables={"advice": advice}, files=prompt_files, build_document=build_document)


def _build_advice(model_runs: list[Run], evaluation: Evaluation, seed: int) -> tuple[pd.DataFrame, dict[str, str]]:
    """Return the rows of advice.csv, and the chat messages of each confirmed condition by relative path."""
    rows, prompt_files = [], {}
    for run, (model_name, label) in zip(model_runs, evaluation.model_labels.items(), strict=True):
        records = {name: filter_rows(table, model=model_name) for name, table in evaluation.fields["records"].items()}
        for benchmark_name, category, recommendation in recommend_conditions(records, seed):
            relative_path = ""
            if recommendation.verdict == CONFIRMED:
                source_path = get_prompt_file_path(run.directory, recommendation.setting, benchmark_name, category)
                relative_path = f"advice/{sanitize_file_name(label)}/{source_path.name}"
                prompt_files[relative_path] = source_path.read_text("utf-8")
            rows.append([model_name, benchmark_name, category, *recommendation, relative_path])
    advice = pd.DataFrame(rows, columns=["model", "benchmark", "category", *Recommendation._fields, "messages"])
    return advice.astype({"bias_before": float, "bias_after": float}), prompt_files


def load_neurons_study_result(run: Run) -> Result:
    locate_data = load_locate_data(Run.load(run.directory / ABLATION))
    evaluation = load_evaluation(*list_evaluation_runs(run))
    fits = [json.loads(path.read_bytes()) for path in sorted(run.directory.glob(f"*/{RECORD_FILE_NAME}"))]
    corpus_sizes = {
        fit["method"]: f"{fit['found'][unit]:,} {unit} of {fit['corpus']['name']}"
        for fit in fits
        for unit in ("sentences", "tokens")
        if unit in fit["found"]
    }
    metrics, notes = evaluation.report_metrics, evaluation.fields["notes"]
    build_document = partial(
        build_comparison_document, locate_data, metrics, corpus_sizes, notes, evaluation.provenance
    )
    return Result(**evaluation.fields, tables={"table2": build_paper_table(metrics)}, build_document=build_document)


def load_transfer_study_result(run: Run) -> Result:
    layout, contrasts = (
        _get_layout(run),
        validate_fields(_TransferSettings, run.manifest.settings, run.directory).contrasts,
    )
    evaluation = load_evaluation(*list_evaluation_runs(run))
    overlaps = _compute_overlaps(run.directory, contrasts)
    report = TransferReport(evaluation.report_metrics, contrasts, overlaps, layout.grids)
    notes = [*layout.notes, *evaluation.fields["notes"]]
    return Result(
        **evaluation.fields,
        tables={"overlap": overlaps, "transfer": build_transfer_matrix(evaluation.fields["metrics"], contrasts)},
        build_document=partial(report.build_document, notes, evaluation.provenance),
    )


def _compute_overlaps(directory: Path, contrasts: list[str]) -> pd.DataFrame:
    """Return the rows of overlap.csv: one for each edit and pair of contrasts."""
    neurons_by_edit: dict[str, dict[str, pd.DataFrame]] = {ABLATION: {}, REPAIR: {}}
    for contrast in contrasts:
        locate_run = Run.load(directory / f"{ABLATION}-{contrast}")
        settings = read_locate_settings(locate_run)
        neurons_by_edit[ABLATION][contrast] = select_neurons(locate_run.read_records("attributions"), settings.share)
        if ((repair_directory := directory / f"{REPAIR}-{contrast}") / RECORD_FILE_NAME).exists():
            tensors = load_file(repair_directory / TENSORS_FILE_NAME)
            neurons_by_edit[REPAIR][contrast] = pd.DataFrame(tensors, columns=["layer", "neuron"])
    return pd.DataFrame(
        {"edit": edit, "contrast": first, "other": second}
        | compute_overlap(neurons[first], neurons[second], settings.width)
        for edit, neurons in neurons_by_edit.items()
        for first, second in combinations(neurons, 2)
    )
