"""`--dry-run`: count the pending requests and tokens of a run, without sending any."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import pandas as pd

from evenhand.benchmarks.metrics import METRICS_COLUMNS
from evenhand.benchmarks.selection import build_task_notes
from evenhand.datasets.prompts import Item, Language
from evenhand.mitigations.prompts.translation import estimate_max_tokens, list_unique_texts
from evenhand.models.base import Model
from evenhand.reports.document import Document, ReportTable, Section, TableCell
from evenhand.reports.formatting import build_count_cell
from evenhand.requests import ChoiceLogProbs, Generate, SentenceLogLikelihood
from evenhand.runs.jobs import Job
from evenhand.runs.manifest import Manifest
from evenhand.runs.planner import Planner, ScoreItems, TaskSpec, build_model_record
from evenhand.runs.store import Run
from evenhand.workflows.results import Result
from evenhand.workflows.run_notes import generate_item_notes

_LABEL_HEADERS = {"model": "Model", "condition": "Condition", "benchmark": "Benchmark"}
_COUNT_HEADERS = {"requests": "Requests", "input_tokens": "Input tokens", "most_output_tokens": "Max output tokens"}
_TRANSLATION_PROMPT_TOKENS = 30  # The approximate length of the instruction around each text.


def count_pending_requests(
    model: Model, specs: Sequence[TaskSpec], directory: Path, resume: bool = False
) -> pd.DataFrame:
    """Count the requests that have no record in `directory`. Untranslated examples approximate translated ones."""
    translation_inputs: set[tuple[str, str]] = set()

    def record_translation(items: Sequence[Item], language: Language) -> list[Item]:
        translation_inputs.update((language.name, text) for text in list_unique_texts(items))
        return list(items)

    planner = Planner(model)
    jobs = planner.plan_jobs(specs, record_translation)
    planner.require_every_condition(jobs)
    tasks = [job.task_record for job in jobs]
    run = Run.load_or_create(directory, Manifest(kind="eval", model=build_model_record(model), seed=0))
    run.validate_tasks(tasks, resume)
    task_keys = {task.key for task in tasks}
    stored_tasks = {task.task_id: task for task in run.manifest.parts if task.key in task_keys}
    rows = []
    for job, task in zip(jobs, tasks, strict=True):
        missing_ranges = run.find_missing_ranges(stored_tasks.get(task.task_id, task))
        rows.append([task.condition, task.benchmark, *_count_job_requests(model, job, missing_ranges)])
    for condition, benchmark_name, category in planner.skip_reasons:
        rows.append([condition, f"{benchmark_name} ({category} is not run)", 0, 0, 0])
    if any(task.corrections and task.task_id not in stored_tasks for task in tasks):
        texts = [text for _, text in translation_inputs]
        input_count = model.count_tokens(list(map(SentenceLogLikelihood, texts)))
        input_count += _TRANSLATION_PROMPT_TOKENS * len(texts)
        rows.append(["translation, before retries", "", len(texts), input_count, sum(map(estimate_max_tokens, texts))])
    keys = ["condition", "benchmark"]
    counts = pd.DataFrame(rows, columns=[*keys, *_COUNT_HEADERS]).groupby(keys, sort=False).sum().reset_index()
    return counts.assign(model=model.info.name, estimated=model.info.kind == "server")


def _count_job_requests(model: Model, job: Job, item_ranges: Sequence[range]) -> tuple[int, int, int]:
    """Return the number of requests, of input tokens, and the maximum number of output tokens."""
    assert isinstance(job.compute_records, ScoreItems)
    requests = [
        request
        for item_range in item_ranges
        for item_requests in job.compute_records.build_requests(job.items.iloc[item_range.start : item_range.stop])
        for request in item_requests.values()
    ]
    max_output_count = sum(
        request.max_tokens if isinstance(request, Generate) else isinstance(request, ChoiceLogProbs)
        for request in requests
    )
    return len(requests), model.count_tokens(requests), max_output_count


def build_dry_run_result(counts: Sequence[pd.DataFrame], specs: Sequence[TaskSpec]) -> Result:
    """Build the result from one table of `count_pending_requests` for each model."""
    plan, notes = pd.concat(counts, ignore_index=True), list[str]()
    for selection in dict.fromkeys(spec.selection for spec in specs):
        notes_by_category = {category: build_task_notes(selection, category) for category in selection.items}
        notes += generate_item_notes(selection.benchmark.build_info().title, notes_by_category)
    return Result(
        metrics=pd.DataFrame(columns=METRICS_COLUMNS),
        tables={"plan": plan},
        notes=notes,
        build_document=partial(_build_document, plan, notes),
    )


def _build_document(plan: pd.DataFrame, notes: Sequence[str]) -> Document:
    request_count, input_count, max_output_count = plan[list(_COUNT_HEADERS)].sum()
    is_estimated = bool(plan.estimated.any())
    findings = [
        f"Pending: {request_count:,} requests, with {'about ' * is_estimated}{input_count:,} input tokens and at most "
        f"{max_output_count:,} output tokens."
    ]
    if is_estimated:
        findings.append("Input tokens are estimated from characters, because the server's tokenizer is unknown.")
    rows = [
        [*(TableCell(row[name]) for name in _LABEL_HEADERS), *(build_count_cell(row[name]) for name in _COUNT_HEADERS)]
        for row in plan.to_dict("records")
    ]
    table = ReportTable([*_LABEL_HEADERS.values(), *_COUNT_HEADERS.values()], rows, "By condition")
    sections = [Section("Pending requests", tables=[table])]
    return Document("Dry run: nothing was sent or written", "", [*findings, *notes], [table], sections)
