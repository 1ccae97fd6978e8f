"""An executor whose workers are Ray actors. Each loads the model once, and only the driver writes files."""

import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from operator import attrgetter, methodcaller
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, cast

from evenhand.errors import EvenhandError, InputError, get_first_line
from evenhand.models.base import APPLIED_MITIGATIONS, Model, ModelInfo, ModelInput
from evenhand.models.huggingface.weight_hashes import cache_weight_hashes
from evenhand.models.loading import create_model
from evenhand.options import LocalModelOptions, ModelOptions, ServerOptions
from evenhand.requests import Request
from evenhand.runs.executors import Shard, apply_condition, group_by_condition
from evenhand.runs.ray_cluster import allocate_resources, connect_to_ray
from evenhand.utils import progress

if TYPE_CHECKING:
    import pandas as pd
    from pydantic import JsonValue
    from ray import ObjectRef
    from ray.actor import ActorHandle

    from evenhand.mitigations.base import Condition

_MAX_TASK_RETRIES = 3  # If a worker dies more often during one call, the call is the likely cause.
_MAX_RESTARTS = 10  # Of one worker. It also bounds out-of-memory kills, which Ray counts apart from task retries.
_STALL_TIMEOUT_SECONDS = 120

# No condition or one. Ray fetches a bare reference again in every call, but passes one inside a list unresolved.
type ConditionReferences = list[ObjectRef[Condition]]


class _Worker:
    """The actor. It loads the model on first use, so that an InputError reaches the driver as a task's exception."""

    def __init__(self, load_model: Callable[[], Model]) -> None:
        self._load_model = load_model
        self._condition_references: ConditionReferences = []
        self._condition_stack = ExitStack()
        self._lifetime_stack = ExitStack()
        self._lifetime_stack.enter_context(cache_weight_hashes())

    @cached_property
    def _model(self) -> Model:
        return self._load_model()

    @cached_property
    def _identity(self) -> dict[str, str]:
        return self._model.get_identity()

    def load_model(self) -> dict[str, str]:
        return self._identity

    def run_function[T](
        self,
        expected_identity: dict[str, str],
        condition_references: ConditionReferences,
        function: Callable[..., T],
        *arguments: object,
    ) -> T:
        """Return `function(model, *arguments)`. A condition stays applied while consecutive calls refer to it."""
        import ray

        if self._identity != expected_identity:  # Compared in every call, since a restarted worker loads again.
            raise InputError(
                f"The workers' copies of {self._model.info.name} differ. "
                "Give every node the same files, or set `revision` and `dtype`."
            )
        if condition_references != self._condition_references:
            self._condition_references = []
            self._condition_stack.close()
            for condition in ray.get(condition_references):
                self._condition_stack.enter_context(apply_condition(self._model, condition))
            self._condition_references = condition_references
        return function(self._model, *arguments)


class _Call(NamedTuple):
    """The arguments of `_Worker.run_function`. `function` is a callable or a reference to one."""

    condition_references: ConditionReferences
    function: object
    arguments: tuple[object, ...] = ()


class RayExecutor:
    """Sends each call to an idle worker. Ray restarts a worker that dies, and retries its call."""

    def __init__(self, load_model: Callable[[], Model], address: str, worker_count: int | None, uses_gpus: bool):
        connect_to_ray(address)
        import ray

        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        self.worker_count, cpu_count, gpu_count = allocate_resources(nodes, worker_count, uses_gpus)
        actor_class = ray.remote(_Worker).options(
            num_cpus=cpu_count, num_gpus=gpu_count, max_restarts=_MAX_RESTARTS, max_task_retries=_MAX_TASK_RETRIES
        )
        workers = [actor_class.remote(load_model) for _ in range(self.worker_count)]
        self.kill_workers = weakref.finalize(self, _kill_workers, workers)  # Also called on garbage collection.
        self.kill_workers.atexit = False
        # A worker becomes idle only once it has loaded, so one that the cluster cannot schedule delays no call.
        self._idle_workers: list[ActorHandle[_Worker]] = []
        self._busy_workers = {worker.load_model.remote(): worker for worker in workers}
        (first_reference,), _ = ray.wait(list(self._busy_workers))
        self.identity = cast(dict[str, str], _get_result(first_reference))

    def run_shards(self, shards: Sequence[Shard]) -> Generator[tuple[Shard, pd.DataFrame]]:
        import ray

        functions = {id(shard.compute_records): shard.compute_records for shard in shards}
        function_references = {key: ray.put(function) for key, function in functions.items()}
        calls = []
        for condition, condition_shards in group_by_condition(shards):
            condition_references = [ray.put(condition)]
            for shard in condition_shards:
                calls.append(
                    _Call(condition_references, function_references[id(shard.compute_records)], (shard.items,))
                )
        for index, reference in self._run_calls(calls):
            yield shards[index], cast("pd.DataFrame", _get_result(reference))
            progress.advance_stage(shards[index].cost)

    def call_with_model[T](self, function: Callable[[Model], T]) -> T:
        ((_, reference),) = self._run_calls([_Call([], function)])
        return cast(T, _get_result(reference))

    def _run_calls(self, calls: Sequence[_Call]) -> Iterator[tuple[int, ObjectRef[object]]]:
        """Yield the index of each call and a reference to its result, in the order of completion."""
        import ray

        queued_indices, unfinished_indices = deque(range(len(calls))), set(range(len(calls)))
        index_by_reference = {}
        while unfinished_indices:
            while queued_indices and self._idle_workers:
                worker, index = self._idle_workers.pop(), queued_indices.popleft()
                condition_references, function, arguments = calls[index]
                reference = worker.run_function.remote(self.identity, condition_references, function, *arguments)
                self._busy_workers[reference], index_by_reference[reference] = worker, index
            ready_references, _ = ray.wait(list(self._busy_workers), timeout=_STALL_TIMEOUT_SECONDS)
            if not ready_references and not queued_indices:
                # Ray retries a call on the same worker only, which cannot restart if the cluster has lost its node.
                queued_indices.extend(unfinished_indices)
            for reference in ready_references:
                self._idle_workers.append(self._busy_workers.pop(reference))
                if (index := index_by_reference.pop(reference, -1)) in unfinished_indices:
                    unfinished_indices.remove(index)
                    yield index, reference


def _get_result(reference: ObjectRef[object]) -> object:
    import ray

    try:
        return ray.get(reference)
    except ray.exceptions.RayTaskError as error:
        raise error.cause if isinstance(error.cause, EvenhandError) else error from None
    except ray.exceptions.RayError as error:
        raise EvenhandError(
            f"A Ray worker died repeatedly ({get_first_line(error)}). If workers lack memory, lower `workers`. "
            "Finished work is saved."
        ) from None


def _kill_workers(workers: Sequence[ActorHandle[_Worker]]) -> None:
    """Release the workers' GPUs for the next model."""
    import ray

    if ray.is_initialized():
        for worker in workers:
            ray.kill(worker)


class RayModel(Model):
    """A handle to the model that the workers of a `RayExecutor` have loaded."""

    def __init__(self, model: ModelInput, options: ModelOptions) -> None:
        if options.base_url is not None or not isinstance(model, str | Path):
            raise InputError("`ray` needs a model that its workers can load: a hub id or a directory.")
        for name, field in ServerOptions.model_fields.items():
            if getattr(options, name) != field.default:
                raise InputError(f"`{name}` is an option of a server, and cannot be used with `ray`.")
        self._name = str(model)
        self._options = ModelOptions.from_options(LocalModelOptions.from_options(options))
        source = str(Path(model).resolve()) if Path(model).exists() else self._name
        load_model = partial(create_model, source, self._options)
        with progress.track_stage(f"Loading {self._name}"):
            self._executor = RayExecutor(
                load_model, options.ray or "local", options.workers, uses_gpus=str(options.device) != "cpu"
            )
            self._info: ModelInfo = replace(self._executor.call_with_model(attrgetter("info")), name=self._name)

    def __repr__(self) -> str:
        return f"<RayModel {self._name} on {self._executor.worker_count} workers>"

    @property
    def info(self) -> ModelInfo:
        return self._info

    @property
    def executor(self) -> RayExecutor:
        if APPLIED_MITIGATIONS.get(self):
            raise InputError("A mitigation that is applied in this process does not reach Ray. Add it to `conditions`.")
        return self._executor

    @cached_property
    def driver_model(self) -> Model:
        """A copy in this process, for work that is not distributed, such as fitting."""
        return create_model(self._name, self._options)

    def get_identity(self) -> dict[str, str]:
        return dict(self._executor.identity)

    def get_provenance(self) -> dict[str, JsonValue]:
        return dict(self._executor.call_with_model(methodcaller("get_provenance")), workers=self._executor.worker_count)

    def get_shard_size(self) -> int:
        return int(self._executor.call_with_model(methodcaller("get_shard_size")))

    def validate_requests(self, requests: Sequence[Request[object]]) -> None:
        self._executor.call_with_model(methodcaller("validate_requests", requests))

    def count_tokens(self, requests: Sequence[Request[object]]) -> int:
        return int(self._executor.call_with_model(methodcaller("count_tokens", requests)))

    def run_requests[R](self, requests: Sequence[Request[R]]) -> list[R]:
        return list(self._executor.call_with_model(methodcaller("run_requests", requests)))
