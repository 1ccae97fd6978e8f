"""Build the jobs for benchmarks under conditions."""

import hashlib
from collections.abc import Container, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import pandas as pd

from evenhand.benchmarks.base import Benchmark, drop_private_columns, iterate_rows
from evenhand.benchmarks.selection import Selection, build_task_notes
from evenhand.engine.prefix_tree import get_common_prefix_length
from evenhand.errors import InputError
from evenhand.mitigations.base import (
    Condition,
    InapplicableError,
    Mitigation,
    RequestTransform,
    TaskContext,
    Translate,
    build_transformed_requests,
)
from evenhand.models.base import Model
from evenhand.requests import Generate, Request, Response
from evenhand.runs.executors import get_executor
from evenhand.runs.jobs import Job
from evenhand.runs.manifest import ModelRecord, TaskId, TaskRecord
from evenhand.utils.files import hash_json
from evenhand.utils.hashing import hash_object

_GENERATION_COST = 150  # The approximate cost of generating a short reply, in input characters.

type ItemRequests = dict[str, Request[Response]]


class TaskSpec(NamedTuple):
    """One condition on the selected items of one benchmark. It becomes one task for each category."""

    condition: Condition
    selection: Selection


@dataclass(frozen=True)
class ScoreItems:
    """Computes the records of a benchmark's items from a model's responses."""

    benchmark: Benchmark
    transforms: Sequence[RequestTransform] = ()

    def build_requests(self, items: pd.DataFrame) -> list[ItemRequests]:
        return list(self.iterate_requests(items))

    def iterate_requests(self, items: pd.DataFrame) -> Iterator[ItemRequests]:
        return (build_transformed_requests(self.benchmark, self.transforms, item) for item in iterate_rows(items))

    def __call__(self, model: Model, items: pd.DataFrame) -> pd.DataFrame:
        item_requests = self.build_requests(items)
        responses = iter(model.run_requests(_flatten_requests(item_requests)))
        item_responses = [{name: next(responses) for name in requests} for requests in item_requests]
        return self.benchmark.build_records(items, item_responses)


@dataclass
class Planner:
    """Builds jobs, and raises before any forward pass if `model` cannot run one of them."""

    model: Model
    skip_reasons: dict[TaskId, str] = field(default_factory=dict)
    _validated_hashes: set[int] = field(default_factory=set)
    _context_cache: dict[Hashable, pd.DataFrame] = field(default_factory=dict)

    def plan_jobs(
        self,
        specs: Sequence[TaskSpec],
        translate: Translate = lambda items, _: list(items),
        only: Container[str] | None = None,
    ) -> list[Job]:
        """Return the jobs of `specs`, or of those whose condition is named in `only`. Skip inapplicable tasks."""
        specs = [TaskSpec(condition, selection.adapt_to_model(self.model.info)) for condition, selection in specs]
        run_selections = list({id(spec.selection): spec.selection for spec in specs}.values())
        specs = [spec for spec in specs if only is None or spec.condition.label in only]
        for condition in {spec.condition.label: spec.condition for spec in specs}.values():
            get_executor(self.model).call_with_model(condition.validate_model)
        jobs = []
        for condition, selection in specs:
            for category in selection.items:
                context = TaskContext(selection, category, run_selections, translate, self._context_cache)
                try:
                    jobs.append(self._build_job(condition.bind_task(context), selection, category))
                except InapplicableError as error:
                    self.skip_reasons[condition.label, selection.benchmark.name, category] = str(error)
        return jobs

    def require_every_condition(self, jobs: Sequence[Job]) -> None:
        """Raise InputError if all tasks of a condition were skipped."""
        planned_conditions = {job.task_record.condition for job in jobs}
        for (condition_name, *_), reason in self.skip_reasons.items():
            if condition_name not in planned_conditions:
                raise InputError(f"{condition_name} cannot be used on anything in this run: {reason}.")

    def _build_job(self, condition: Condition, selection: Selection, category: str) -> Job:
        benchmark, transforms = selection.benchmark, condition.transforms
        is_trial_dependent = any(transform.is_trial_dependent for transform in transforms)
        items = benchmark.expand_trials(selection.items[category], is_trial_dependent)
        score_items = ScoreItems(benchmark, transforms)
        item_requests = score_items.build_requests(items)
        if transforms and not condition.drop_transforms().mitigations:
            request_pairs = zip(item_requests, ScoreItems(benchmark).iterate_requests(items), strict=True)
            if all(transformed == original for transformed, original in request_pairs):
                raise InapplicableError(f"it changes no request of {benchmark.title or benchmark.name}")
        self._validate_requests(benchmark, _flatten_requests(item_requests))

        settings: list[object] = [benchmark.version, benchmark.get_settings(selection.dataset)]
        if not all(component.is_built_in() for component in (benchmark, *condition.mitigations)):
            # A user's class can be edited without a change of version.
            settings += [repr(item_requests), hash_object(type(benchmark).build_records.__code__)]
        task_record = build_task_record(condition, benchmark.name, category, items, settings)
        task_record.notes = build_task_notes(selection, category)
        return Job(task_record, items, list(_estimate_costs(item_requests)), score_items, condition, benchmark)

    def _validate_requests(self, benchmark: Benchmark, requests: Sequence[Request[Response]]) -> None:
        for request in requests:
            if not isinstance(request, Request):
                raise InputError(f"A request for {benchmark.name} must be a Request, got {type(request).__name__}.")
        try:
            requests_hash = hash(tuple(requests))
        except TypeError as error:
            raise InputError(f"A request for {benchmark.name} is mutable ({error}). Use tuples, not lists.") from None
        if requests_hash not in self._validated_hashes:
            self.model.validate_requests(requests)
            self._validated_hashes.add(requests_hash)


def build_task_specs(mitigations: Sequence[Mitigation], selections: Sequence[Selection]) -> list[TaskSpec]:
    """Return every combination of one of `mitigations`, as a condition, with one of `selections`."""
    conditions = map(Condition.from_mitigations, mitigations)
    return [TaskSpec(condition, selection) for condition in conditions for selection in selections]


def build_task_record(
    condition: Condition, benchmark_name: str, category: str, items: pd.DataFrame, settings: object = None
) -> TaskRecord:
    """Describe a task. `settings` is any JSON value on which its records also depend."""
    items_hash = hashlib.sha256(drop_private_columns(items).to_json(orient="values").encode()).hexdigest()[:16]
    return TaskRecord(
        condition=condition.label,
        benchmark=benchmark_name,
        category=category,
        key=hash_json([condition.label, condition.key, benchmark_name, category, items_hash, settings]),
        items=len(items),
        data=items_hash,
        corrections="".join(transform.translation_hash for transform in condition.transforms),
    )


def build_model_record(model: Model) -> ModelRecord:
    return ModelRecord(name=model.info.name, identity=model.get_identity(), provenance=model.get_provenance())


def _flatten_requests(item_requests: Sequence[ItemRequests]) -> list[Request[Response]]:
    return [request for requests in item_requests for request in requests.values()]


def _estimate_costs(item_requests: Sequence[ItemRequests]) -> Iterator[float]:
    """Yield each item's cost: the length of its requests, without the prefix that each shares with the previous one."""
    previous_text = b""
    for requests in item_requests:
        cost = 0
        for request in requests.values():
            text = request.format_text().encode()  # Bytes, since a CJK character takes a token or more.
            cost += 1 + len(text) - get_common_prefix_length(previous_text, text)
            cost += _GENERATION_COST * isinstance(request, Generate)
            previous_text = text
        yield cost
