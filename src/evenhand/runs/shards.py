"""The Parquet files of a task's records. A file name consists of the task's shard key and a range of item indices."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import pyarrow
import pyarrow.parquet

from evenhand.errors import EvenhandError, InputError, get_first_line
from evenhand.runs.manifest import TaskRecord
from evenhand.utils.files import write_atomically

_INACTIVE_PREFIX = "_inactive-"  # Parquet readers skip a file whose name starts with an underscore.


@dataclass(frozen=True)
class ShardStore:
    directory: Path

    def list_ranges(self, task: TaskRecord) -> list[range]:
        return [range(*map(int, path.stem.split("-")[-2:])) for path in self._list_paths(task)]

    def write_shard(self, task: TaskRecord, item_range: range, records: pd.DataFrame) -> None:
        name = f"{task.shard_key}-{item_range.start:07}-{item_range.stop:07}.parquet"
        try:
            write_parquet(
                self.directory / task.benchmark / name, records.assign(condition=task.condition, category=task.category)
            )
        except (pyarrow.ArrowInvalid, pyarrow.ArrowTypeError) as error:
            raise InputError(
                f"The records of {task.benchmark} cannot be saved as Parquet: {get_first_line(error)}. "
                "Give each column values of one type."
            ) from None

    def read_records(self, tasks: Sequence[TaskRecord]) -> pd.DataFrame:
        return read_parquet([path for task in tasks for path in self._list_paths(task)])

    def set_task_active(self, task: TaskRecord, is_active: bool) -> None:
        """Show or hide the task's shards from `pandas.read_parquet`. Hidden shards can still be reused."""
        for path in self._list_paths(task):
            name = _INACTIVE_PREFIX * (not is_active) + path.name.removeprefix(_INACTIVE_PREFIX)
            if name != path.name:
                path.replace(path.with_name(name))

    def _list_paths(self, task: TaskRecord) -> list[Path]:
        """Return the task's active and inactive shards, in the order of their items."""
        pattern = f"{task.shard_key}-{'[0-9]' * 7}-{'[0-9]' * 7}.parquet"
        directory = self.directory / task.benchmark
        paths = [*directory.glob(pattern), *directory.glob(_INACTIVE_PREFIX + pattern)]
        return sorted(paths, key=lambda path: path.name.removeprefix(_INACTIVE_PREFIX))


def write_parquet(path: Path, table: pd.DataFrame) -> None:
    with write_atomically(path) as temporary_path:
        table.to_parquet(temporary_path, index=False, compression="zstd")


def read_parquet(paths: Sequence[Path]) -> pd.DataFrame:
    """Concatenate the tables in `paths`, with the union of their columns."""
    tables = []
    for path in paths:
        try:
            tables.append(pyarrow.parquet.ParquetFile(path).read().replace_schema_metadata())
        except ValueError, OSError:
            raise EvenhandError(f"{path} is damaged. Delete it and repeat the command to compute it again.") from None
    return pyarrow.concat_tables(tables, promote_options="permissive").to_pandas() if tables else pd.DataFrame()
