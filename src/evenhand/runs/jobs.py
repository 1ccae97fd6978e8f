"""Split tasks into shards, and compute and save those that a run lacks."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

import pandas as pd
from pydantic import JsonValue

from evenhand.benchmarks.base import Benchmark
from evenhand.mitigations.base import Condition
from evenhand.models.base import Model
from evenhand.runs.executors import ComputeRecords, Shard, get_executor
from evenhand.runs.manifest import TaskRecord
from evenhand.runs.metrics import save_plugin_metrics
from evenhand.runs.store import Run
from evenhand.utils import progress


@dataclass(frozen=True)
class Job:
    """A task, with everything that is needed to compute its records.

    Attributes:
        costs: The estimated cost of each item, in the unit of `Model.get_shard_size`.
        benchmark: None for a task without metrics, such as attribution.
    """

    task_record: TaskRecord
    items: pd.DataFrame
    costs: Sequence[float]
    compute_records: ComputeRecords
    condition: Condition
    benchmark: Benchmark | None = None

    def build_shard(self, item_range: range) -> Shard:
        rows = slice(item_range.start, item_range.stop)
        items, cost = self.items.iloc[rows], sum(self.costs[rows])
        return Shard(self.task_record, item_range, items, cost, self.compute_records, self.condition)


def run_jobs(run: Run, model: Model, jobs: Sequence[Job], description: str) -> None:
    """Add `jobs` to `run`, and compute and save their missing records. `description` labels the progress bar."""
    benchmarks = {job.benchmark.name: job.benchmark for job in jobs if job.benchmark}.values()
    for benchmark in benchmarks:
        run.add_benchmark(benchmark)
    run.add_tasks([job.task_record for job in jobs])

    shard_size = model.get_shard_size()
    shards: list[Shard] = []
    for job in jobs:
        missing_ranges = run.find_missing_ranges(job.task_record)
        for missing_range in missing_ranges:
            shards += map(job.build_shard, _split_into_shards(job.costs, missing_range, shard_size))
        reused_fraction = 1 - sum(map(len, missing_ranges)) / job.task_record.items
        progress.record_task((run.directory, job.task_record.task_id), reused_fraction)
    if shards:
        with progress.track_stage(description, sum(shard.cost for shard in shards)):
            _run_shards(run, model, shards)

    for benchmark in benchmarks:
        if not benchmark.is_built_in():
            save_plugin_metrics(run, benchmark)


def _run_shards(run: Run, model: Model, shards: Sequence[Shard]) -> None:
    stored_provenance = {} if run.expiry_reason else run.manifest.model.provenance
    # Closing the generator removes the condition from the model, also if a shard cannot be saved.
    with closing(get_executor(model).run_shards(shards)) as results:
        for shard, records in results:
            run.save_shard(shard.task_record, shard.item_range, records)
            if run.manifest.is_server_run:  # The parameters that a server accepts are known only from its responses.
                run.update_provenance(_merge_provenance(stored_provenance, model.get_provenance()))


def _merge_provenance(stored: dict[str, JsonValue], current: dict[str, JsonValue]) -> dict[str, JsonValue]:
    """Describe both the requests before an interruption and those after it."""
    merged = stored | current
    for key in stored.keys() & current.keys():
        stored_value, current_value = stored[key], current[key]
        if isinstance(stored_value, list) and isinstance(current_value, list):
            merged[key] = list(dict.fromkeys(stored_value + current_value))
        elif str(current_value) not in str(stored_value):
            merged[key] = f"{stored_value}, then {current_value}"
        else:
            merged[key] = stored_value
    return merged


def _split_into_shards(costs: Sequence[float], item_range: range, shard_size: float) -> Iterator[range]:
    """Split by estimated cost and not by elapsed time, so that a resumed run forms the same batches."""
    start, total_cost = item_range.start, 0.0
    for index in item_range:
        if index > start and total_cost + costs[index] > shard_size:
            yield range(start, index)
            start, total_cost = index, 0.0
        total_cost += costs[index]
    yield range(start, item_range.stop)
