"""The interface of an executor, which computes shards where the model is loaded, and its local implementation."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, Protocol

from evenhand.models.base import Model
from evenhand.utils import progress

if TYPE_CHECKING:
    import pandas as pd

    from evenhand.mitigations.base import Condition
    from evenhand.runs.manifest import TaskRecord

type ComputeRecords = Callable[[Model, pd.DataFrame], pd.DataFrame]  # From a model and items to their records.


@dataclass(frozen=True)
class Shard:
    """Consecutive items of one task. Shards can be computed in any order, on any worker, and more than once."""

    task_record: TaskRecord
    item_range: range
    items: pd.DataFrame
    cost: float
    compute_records: ComputeRecords
    condition: Condition


class Executor(Protocol):
    def run_shards(self, shards: Sequence[Shard]) -> Generator[tuple[Shard, pd.DataFrame]]:
        """Yield each shard with its records, in the order of completion, and advance the current progress stage."""

    def call_with_model[T](self, function: Callable[[Model], T]) -> T:
        """Return `function(model)`, called in a process that has the model's weights."""


@dataclass(frozen=True)
class LocalExecutor:
    model: Model

    def run_shards(self, shards: Sequence[Shard]) -> Generator[tuple[Shard, pd.DataFrame]]:
        for condition, condition_shards in group_by_condition(shards):
            with apply_condition(self.model, condition):
                for shard in condition_shards:
                    with progress.track_shard(shard.cost):
                        yield shard, shard.compute_records(self.model, shard.items)

    def call_with_model[T](self, function: Callable[[Model], T]) -> T:
        return function(self.model)


def get_executor(model: Model) -> Executor:
    """Return the executor of a model that is loaded in other processes, or else a local executor."""
    return getattr(model, "executor", None) or LocalExecutor(model)


def group_by_condition(shards: Sequence[Shard]) -> Iterator[tuple[Condition, list[Shard]]]:
    """Yield consecutive shards that change the model in the same way, and their condition without its transforms."""

    def get_group_key(shard: Shard) -> tuple[str, list[int]]:
        return shard.condition.label, list(map(id, shard.condition.drop_transforms().mitigations))

    for _, group in groupby(shards, get_group_key):
        condition_shards = list(group)
        yield condition_shards[0].condition.drop_transforms(), condition_shards


@contextmanager
def apply_condition(model: Model, condition: Condition) -> Iterator[None]:
    """Apply `condition`, and let the calls inside the block share a prefix cache."""
    with condition.apply(model), model.open_inference_session():
        yield
