"""The metrics of a run. A built-in benchmark's are computed from its records, and a plug-in's are stored."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from evenhand.benchmarks.base import Benchmark, BenchmarkInfo
from evenhand.benchmarks.metrics import METRICS_COLUMNS, compute_metrics_table
from evenhand.datasets.categories import POOLED_CATEGORY
from evenhand.registry import BENCHMARKS
from evenhand.runs.manifest import TaskRecord
from evenhand.runs.shards import read_parquet, write_parquet
from evenhand.runs.store import PLUGIN_METRICS_DIRECTORY_NAME, Run
from evenhand.utils import progress
from evenhand.utils.files import hash_json


class RunMetrics(NamedTuple):
    """The rows of metrics.csv, and the records and the definition of each benchmark by name."""

    metrics: pd.DataFrame
    records: dict[str, pd.DataFrame]
    benchmarks: dict[str, BenchmarkInfo]


def load_metrics(run: Run) -> RunMetrics:
    """Return the metrics and records of the finished tasks of `run`. No plug-in is imported."""
    manifest = run.manifest
    names = [task.benchmark for task in manifest.parts] + [task.title[1] for task in manifest.skipped]
    tables, records, definitions = [], {}, {}
    for name in dict.fromkeys(names):
        definition = manifest.benchmarks.get(name)
        is_plugin = definition is not None and not definition.is_built_in
        built_in_class = None if is_plugin else BENCHMARKS.load_built_in_class(name, Benchmark)
        tasks, table = run.list_finished_tasks(name), pd.DataFrame(columns=METRICS_COLUMNS)
        if tasks and built_in_class:
            table, records[name] = _compute_metrics(run, built_in_class(), tasks)
        elif tasks:  # A plug-in, or a step without metrics, such as the attributions of `locate`.
            table, records[name] = _read_plugin_metrics(run, name, tasks), run.shards.read_records(tasks)
        if definition := _build_definition(built_in_class(), table) if built_in_class else definition:
            definitions[name] = definition
        if len(table):
            tables.append(table)
        for task in tasks:
            progress.record_task((run.directory, task.task_id), 1)  # No effect on a task that this command computed.
    metrics = pd.concat(tables, ignore_index=True) if tables else pd.DataFrame(columns=METRICS_COLUMNS)
    return RunMetrics(metrics, records, definitions)


def save_plugin_metrics(run: Run, benchmark: Benchmark) -> None:
    """Save the metrics of the finished tasks of `benchmark`, so that they can be read without its code."""
    tasks = run.list_finished_tasks(benchmark.name)
    table, _ = _compute_metrics(run, benchmark, tasks)
    write_parquet(_get_plugin_metrics_path(run, benchmark.name), table.assign(task_key=_list_task_keys(table, tasks)))


def _build_definition(benchmark: Benchmark, metrics: pd.DataFrame) -> BenchmarkInfo:
    """Return the definition of `benchmark`, with the metrics in `metrics` whose names depend on the data."""
    definition = benchmark.build_info()
    return definition.replace_fields(
        metrics=definition.metrics | {name: benchmark.get_metric(name) for name in metrics.metric.unique()}
    )


def _compute_metrics(run: Run, benchmark: Benchmark, tasks: Sequence[TaskRecord]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the metrics and the records of `tasks`."""
    # Categories that are not pooled are read apart: concatenation would lose the order of each contrast's groups.
    task_groups: dict[str, list[TaskRecord]] = {}
    for task in tasks:
        task_groups.setdefault(POOLED_CATEGORY if benchmark.has_categories else task.category, []).append(task)
    record_tables = [run.shards.read_records(task_group) for task_group in task_groups.values()]
    model_name, seed = run.manifest.model.name, run.manifest.seed
    metric_tables = [compute_metrics_table(benchmark, records, model_name, seed) for records in record_tables]
    return pd.concat(metric_tables, ignore_index=True), pd.concat(record_tables, ignore_index=True)


def _read_plugin_metrics(run: Run, benchmark_name: str, tasks: Sequence[TaskRecord]) -> pd.DataFrame:
    """Return the stored rows that were computed from `tasks`. An interrupted command can leave rows of other tasks."""
    if not (path := _get_plugin_metrics_path(run, benchmark_name)).exists():
        return pd.DataFrame()
    table = read_parquet([path])
    return table[table.pop("task_key") == _list_task_keys(table, tasks)].assign(model=run.manifest.model.name)


def _get_plugin_metrics_path(run: Run, benchmark_name: str) -> Path:
    return run.directory / PLUGIN_METRICS_DIRECTORY_NAME / f"{benchmark_name}.parquet"


def _list_task_keys(metrics: pd.DataFrame, tasks: Sequence[TaskRecord]) -> list[str]:
    """Return, for each row of `metrics`, a hash of those of `tasks` that have its condition and category."""
    shard_keys: dict[tuple[str, str], set[str]] = {}
    for task in tasks:
        for category in (task.category, POOLED_CATEGORY):
            shard_keys.setdefault((task.condition, category), set()).add(task.shard_key)
    row_ids = zip(metrics.condition, metrics.category, strict=True)
    return [hash_json(sorted(shard_keys.get(row_id, ()))) for row_id in row_ids]
