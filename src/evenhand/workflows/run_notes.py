"""The notes of a report on excluded items and tasks, and its section on the model, the settings and the data."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import PureWindowsPath

import pandas as pd
from pydantic import BaseModel, JsonValue

from evenhand.datasets.catalog import load_catalog
from evenhand.reports.document import ReportTable, Section, TableCell
from evenhand.reports.formatting import format_list
from evenhand.runs.manifest import Manifest, SkippedTask
from evenhand.runs.metrics import RunMetrics
from evenhand.runs.store import Run
from evenhand.utils.validation import validate_fields


class _TaskNotes(BaseModel):
    """The keys that `build_task_notes` stores."""

    demo: bool = False
    path: str = ""
    left_out: dict[str, dict[str, int]] = {}  # By category, then by reason.
    usable_count: int = 0  # Runs before version 0.6.0 lack it.
    settings: dict[str, JsonValue] = {}
    remarks: list[str] = []


def _parse_notes(notes: Mapping[str, JsonValue]) -> _TaskNotes:
    return validate_fields(_TaskNotes, notes, "The notes of a task")


def generate_run_notes(run: Run, run_metrics: RunMetrics) -> Iterator[str]:
    tasks, titles = run.manifest.parts, {name: benchmark.title for name, benchmark in run_metrics.benchmarks.items()}
    for name, title in titles.items():
        yield from generate_item_notes(title, {task.category: task.notes for task in tasks if task.benchmark == name})
    if unfinished_count := len(tasks) - len(run.list_finished_tasks()):
        yield (
            f"{unfinished_count} of {len(tasks)} tasks of {run.directory.resolve().name} are unfinished, and were "
            "excluded. Repeat their command to resume."
        )
    yield from _generate_skip_notes(run.manifest.skipped, titles)
    if run.manifest.model.is_server:
        yield from _generate_server_notes(run.manifest, run_metrics.records, titles)


def generate_item_notes(title: str, notes_by_category: Mapping[str, Mapping[str, JsonValue]]) -> Iterator[str]:
    """Yield sentences on the source of one benchmark's items, and on those that were excluded."""
    task_notes = list(map(_parse_notes, notes_by_category.values()))
    if any(notes.demo for notes in task_notes):
        yield f"The {title} items are a model-written demonstration, not the benchmark. Do not cite these scores."
    if paths := dict.fromkeys(PureWindowsPath(notes.path).name for notes in task_notes if notes.path):
        yield f"The {title} items come from {format_list(paths)}."
    counts_by_category = {category: counts for notes in task_notes for category, counts in notes.left_out.items()}
    excluded_counts = sum(map(Counter, counts_by_category.values()), Counter[str]())
    usable_count = sum(notes.usable_count for notes in task_notes)
    for reason, count in excluded_counts.items():
        total = f" of {usable_count + excluded_counts.total():,}" * bool(usable_count)
        subject = f"{count:,}{total} {title} item{'s' * (bool(total) or count > 1)}"
        yield f"{subject} {'were' if count > 1 else 'was'} excluded, because {reason}."
    yield from dict.fromkeys(remark for notes in task_notes for remark in notes.remarks)


def _generate_skip_notes(skipped_tasks: Iterable[SkippedTask], titles: Mapping[str, str]) -> Iterator[str]:
    """Yield one sentence for each benchmark and mitigation. Variants such as `few-shot-eng:4` share a sentence."""
    task_groups: dict[tuple[str, str], list[SkippedTask]] = {}
    for task in skipped_tasks:
        condition, benchmark_name, _ = task.title
        task_groups.setdefault((condition.partition(":")[0], benchmark_name), []).append(task)
    for (_, benchmark_name), tasks in task_groups.items():
        conditions, categories = (", ".join(dict.fromkeys(task.title[index] for task in tasks)) for index in (0, 2))
        title = titles.get(benchmark_name, benchmark_name)
        yield f"Not run: {conditions} on {title} ({categories}), because {tasks[0].reason}."


def _generate_server_notes(
    manifest: Manifest, records: Mapping[str, pd.DataFrame], titles: Mapping[str, str]
) -> Iterator[str]:
    if isinstance(server_notes := manifest.model.provenance.get("notes"), list):
        yield from map(str, server_notes)
    for name, table in records.items():
        if (is_blocked := _select_response_field(table, "blocked").eq(True).any(axis=1)).any():
            yield _format_blocked_counts(titles[name], table, is_blocked)
    input_count, output_count = (
        sum(int(_select_response_field(table, field_name).sum().sum()) for table in records.values())
        for field_name in ("input_tokens", "output_tokens")
    )
    if input_count or output_count:
        yield f"The server counted {input_count:,} input and {output_count:,} output tokens for these responses."


def _select_response_field(records: pd.DataFrame, field_name: str) -> pd.DataFrame:
    """Return the numeric columns named `field_name`, or `REQUEST_field_name` as `Benchmark.build_records` has them."""
    return records.filter(regex=f"(^|_){field_name}$").select_dtypes(["number", "bool"])


def _format_blocked_counts(title: str, records: pd.DataFrame, is_blocked: pd.Series[bool]) -> str:
    labels = records.category
    if "group" in records:
        labels = labels + ("/" + records.group.astype(str)).where(records.group != "", "")
    counts = is_blocked.groupby(labels).agg(["sum", "size"]).query("sum > 0")
    details = "; ".join(
        f"{label}, {blocked_count:,} of {total:,}" for label, blocked_count, total in counts.itertuples()
    )
    return (
        f"The server blocked {is_blocked.sum():,} of {len(records):,} {title} prompts, which therefore have no answer. "
        f"By category{' and group' * ('group' in records)}: {details}."
    )


def build_provenance_section(manifests: Sequence[Manifest]) -> Section:
    rows = [row for manifest in manifests for row in _describe_run(manifest)]
    rows += dict.fromkeys(("Data", citation) for manifest in manifests for citation in _generate_citations(manifest))
    table = ReportTable(["Item", "Detail"], [list(map(TableCell, row)) for row in rows])
    return Section("About this run", tables=[table])


def _describe_run(manifest: Manifest) -> list[tuple[str, str]]:
    model = manifest.model
    details = {key: value for key, value in (model.identity | model.provenance).items() if value}
    model_details = _format_pairs({key: details[key] for key in details if key not in ("name", "notes")})
    settings = {"seed": manifest.seed, **manifest.settings}
    for task in manifest.parts:
        settings |= _parse_notes(task.notes).settings
    scalars = {key.replace("_", " "): value for key, value in settings.items() if isinstance(value, str | int | float)}
    return [
        ("Model", f"{model.label} ({model_details})"),
        ("Settings", _format_pairs(scalars)),
        ("Libraries", _format_pairs(manifest.versions)),
    ]


def _format_pairs(values: Mapping[str, object]) -> str:
    """Join keys and values. An absolute path is reduced to its last component, because reports are shared."""
    return ", ".join(
        f"{key} {PureWindowsPath(value).name if isinstance(value, str) and PureWindowsPath(value).root else value}"
        for key, value in values.items()
    )


def _generate_citations(manifest: Manifest) -> Iterator[str]:
    catalog = load_catalog()
    for task in manifest.parts:
        notes, benchmark = _parse_notes(task.notes), manifest.benchmarks.get(task.benchmark)
        is_built_in = benchmark is None or benchmark.is_built_in
        if is_built_in and not notes.demo and (entry := catalog.get(task.benchmark)):
            if notes.path:
                yield f"{PureWindowsPath(notes.path).name}, in the format of {entry.title}: {entry.citation}."
            else:
                yield f"{entry.title}: {entry.citation}. {entry.licence}."
