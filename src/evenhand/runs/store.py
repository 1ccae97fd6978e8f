"""A run directory. Each shard of records is written atomically, so an interrupted run can always be resumed."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Self

import filelock
import pandas as pd
from pydantic import JsonValue

from evenhand.benchmarks.base import Benchmark
from evenhand.benchmarks.metrics import BASE
from evenhand.errors import InputError
from evenhand.runs.compatibility import find_version_change, require_same_run, require_same_tasks
from evenhand.runs.manifest import (
    MANIFEST_FILE_NAME,
    Manifest,
    SkippedTask,
    StudyLayout,
    TaskId,
    TaskRecord,
    read_manifest,
)
from evenhand.runs.shards import ShardStore
from evenhand.utils import progress
from evenhand.utils.files import PARTIAL_SUFFIX, write_file

PLUGIN_METRICS_DIRECTORY_NAME = "plugin-metrics"
_RECORDS_DIRECTORY_NAME = "records"
_LOCK_FILE_NAME = ".lock"
_IGNORED_FILE_NAMES = {_LOCK_FILE_NAME, ".DS_Store", "Thumbs.db"}


def validate_output_directory(directory: Path, *marker_names: str) -> None:
    """Raise InputError unless `directory` is new, is empty, or has one of `marker_names` (by default, run.json)."""
    if file_path := next((path for path in (directory, *directory.parents) if path.is_file()), None):
        raise InputError(f"{directory} cannot be a directory, because {file_path} is a file. Choose another `out`.")
    if directory.is_dir() and not any((directory / name).exists() for name in marker_names or [MANIFEST_FILE_NAME]):
        for path in sorted(directory.iterdir()):
            if path.name not in _IGNORED_FILE_NAMES and path.suffix != PARTIAL_SUFFIX:
                raise InputError(
                    f"{directory} holds other files, such as {path.name}. Set `out` to a new or empty directory."
                )


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Hold an exclusive lock on `directory`. The operating system releases it if the process is killed."""
    directory.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(directory / _LOCK_FILE_NAME, timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(f"Another process is working in {directory}. Wait for it, or choose another `out`.") from None
    try:
        yield
    finally:
        lock.release()


@dataclass
class Run:
    """A run directory and its manifest.

    Attributes:
        expiry_reason: Why the stored records cannot be reused. They are archived when the first new shard is saved.
    """

    directory: Path
    manifest: Manifest
    expiry_reason: str | None = None

    @classmethod
    def load(cls, directory: Path) -> Self:
        return cls(directory, read_manifest(directory))

    @classmethod
    def load_or_create(cls, directory: Path, manifest: Manifest) -> Self:
        """Return a new run, or the stored run if it has the model and settings of `manifest`. Nothing is written."""
        validate_output_directory(directory)
        if not (directory / MANIFEST_FILE_NAME).exists():
            return cls(directory, manifest)
        stored = read_manifest(directory)
        require_same_run(directory, stored, manifest)
        version_change = find_version_change(stored, manifest)
        inherited_fields = ["study"] if manifest.kind == "study" else []  # Other kinds set it when they finish.
        if not version_change:
            inherited_fields += ["parts", "skipped", "latest_tasks", "benchmarks"]
            if manifest.is_server_run:  # Its provenance describes the requests that produced the stored records.
                inherited_fields.append("optional_model")
        inherited_values = {name: getattr(stored, name) for name in inherited_fields}
        return cls(directory, manifest.model_copy(update=inherited_values), version_change)

    @classmethod
    @contextmanager
    def open_for_writing(cls, directory: Path, manifest: Manifest) -> Iterator[Self]:
        cls.load_or_create(directory, manifest)  # Raises for an incompatible directory before a lock file is created.
        with lock_directory(directory):
            for temporary_path in directory.rglob(f".*{PARTIAL_SUFFIX}"):
                temporary_path.unlink()
            run = cls.load_or_create(directory, manifest)
            if not (directory / MANIFEST_FILE_NAME).exists():
                run.write_manifest()
            yield run

    @property
    def shards(self) -> ShardStore:
        return ShardStore(self.directory / _RECORDS_DIRECTORY_NAME)

    def validate_tasks(self, tasks: Sequence[TaskRecord], resume: bool = False) -> None:
        """Decide whether `tasks` may reuse the stored records, and refuse other items or settings. Nothing is written.

        The model behind a server's name can change, so its records are reused only to finish an interrupted command:
        if one of `tasks` is unfinished, or if `resume` is true.
        """
        task_ids = {task.task_id for task in tasks}
        is_interrupted = resume or any(
            task.task_id in task_ids and self.find_missing_ranges(task) for task in self.manifest.parts
        )
        if self.manifest.is_server_run and self.manifest.parts and not is_interrupted:
            self.expiry_reason = "the model behind a server's name can change"
            self.manifest.parts, self.manifest.skipped, self.manifest.benchmarks = [], [], {}
        started = [task for task in self.manifest.parts if task.condition == BASE and self.shards.list_ranges(task)]
        require_same_tasks(self.directory, started, tasks)

    def select_tasks(self, tasks: Sequence[TaskRecord], skipped: Sequence[SkippedTask] = ()) -> None:
        """Mark `tasks` and `skipped` as those of the latest command. `add_tasks` saves them.

        An earlier task stays in the run if it is of another benchmark, or another condition on the same items with
        the same settings. Any other would be pooled or paired with `tasks` wrongly, so it is deactivated.
        """
        task_ids = [task.task_id for task in tasks] + [task.title for task in skipped]
        benchmark_names = {task.benchmark for task in tasks}
        shard_keys = {task.shard_key for task in tasks}
        base_keys = {task.key for task in tasks if task.condition == BASE}
        comparable = {task.task_id[1:] for task in self.manifest.parts if task.key in base_keys}

        def is_retained(task_id: TaskId) -> bool:
            return task_id[1] not in benchmark_names or (task_id[1:] in comparable and task_id not in task_ids)

        for task in self.manifest.parts:
            if not is_retained(task.task_id) and task.shard_key not in shard_keys:
                self.shards.set_task_active(task, False)
        self.manifest.parts = [task for task in self.manifest.parts if is_retained(task.task_id)]
        self.manifest.skipped = [*(task for task in self.manifest.skipped if is_retained(task.title)), *skipped]
        self.manifest.latest_tasks = task_ids

    def restrict_to_latest(self) -> Self:
        """Return a view for reading that has only the latest command's tasks."""
        if (task_ids := self.manifest.latest_tasks) is None:
            return self
        tasks = [task for task in self.manifest.parts if task.task_id in task_ids]
        skipped = [task for task in self.manifest.skipped if task.title in task_ids]
        manifest = self.manifest.model_copy(update={"parts": tasks, "skipped": skipped})
        return replace(self, manifest=manifest, expiry_reason=None)

    def add_benchmark(self, benchmark: Benchmark) -> None:
        """Add the definition of `benchmark` to the manifest. Call it before `add_tasks`, which saves the manifest."""
        self.manifest.benchmarks = self.manifest.benchmarks | {benchmark.name: benchmark.build_info()}

    def add_tasks(self, tasks: Sequence[TaskRecord]) -> None:
        """Save `tasks` in the manifest. Each replaces a stored task of the same id."""
        tasks_by_id = {task.task_id: task for task in tasks}
        for task in self.manifest.parts:
            if tasks_by_id.get(task.task_id, task).key != task.key:
                self.shards.set_task_active(task, False)
        self.manifest.parts = list(({task.task_id: task for task in self.manifest.parts} | tasks_by_id).values())
        if not self.expiry_reason:
            for task in tasks:
                self.shards.set_task_active(task, True)
            self.write_manifest()

    def update_provenance(self, provenance: dict[str, JsonValue]) -> None:
        if provenance != self.manifest.model.provenance:
            self.manifest.model.provenance = provenance
            self.write_manifest()

    def update_study(self, layout: StudyLayout) -> None:
        """Save `layout`. Raise InputError if the directory holds a study with another title."""
        if (stored := self.manifest.study) and stored.title != layout.title:
            raise InputError(
                f"{self.directory} holds the study {stored.title!r}, not {layout.title!r}. Choose another `out`."
            )
        self.manifest.study = layout
        self.write_manifest()

    def write_manifest(self) -> None:
        if self.expiry_reason:
            self._archive_expired_run()
        write_file(self.directory / MANIFEST_FILE_NAME, self.manifest.model_dump_json(indent=2) + "\n")

    def _archive_expired_run(self) -> None:
        archive = next(path for index in count(1) if not (path := self.directory / "archive" / str(index)).exists())
        archive.mkdir(parents=True)
        shutil.copy(self.directory / MANIFEST_FILE_NAME, archive)
        for name in (_RECORDS_DIRECTORY_NAME, PLUGIN_METRICS_DIRECTORY_NAME, "metrics.csv", "report.html"):
            if (self.directory / name).exists():
                (self.directory / name).rename(archive / name)
        progress.log_finding(f"Measuring again, because {self.expiry_reason}. The earlier run is now in {archive}.")
        self.expiry_reason = None

    def find_missing_ranges(self, task: TaskRecord) -> list[range]:
        """Return the ranges of item indices for which `task` has no reusable records."""
        missing_ranges, next_index = [], 0
        stored_ranges = [] if self.expiry_reason else self.shards.list_ranges(task)
        for item_range in [*stored_ranges, range(task.items, task.items)]:
            if item_range.start > next_index:
                missing_ranges.append(range(next_index, item_range.start))
            next_index = item_range.stop
        return missing_ranges

    def save_shard(self, task: TaskRecord, item_range: range, records: pd.DataFrame) -> None:
        if self.expiry_reason:
            self.write_manifest()
        self.shards.write_shard(task, item_range, records)

    def list_finished_tasks(self, benchmark_name: str | None = None) -> list[TaskRecord]:
        tasks = [task for task in self.manifest.parts if benchmark_name in (None, task.benchmark)]
        return [task for task in tasks if not self.find_missing_ranges(task)]

    def read_records(self, benchmark_name: str, category: str | None = None) -> pd.DataFrame:
        """Return the records of a benchmark's finished tasks, in one category or in all."""
        tasks = self.list_finished_tasks(benchmark_name)
        return self.shards.read_records([task for task in tasks if category in (None, task.category)])
