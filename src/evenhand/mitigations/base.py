"""The interface of a mitigation, and conditions, which are named lists of mitigations."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import wraps
from itertools import chain
from typing import ClassVar

import pandas as pd

from evenhand.benchmarks.base import Benchmark, Row
from evenhand.benchmarks.metrics import BASE
from evenhand.benchmarks.selection import Selection
from evenhand.datasets.prompts import Item, Language
from evenhand.errors import InputError
from evenhand.models.base import APPLIED_MITIGATIONS, Model
from evenhand.models.huggingface.weight_hashes import cache_weight_hashes
from evenhand.models.huggingface.wrappers import unwrap_module
from evenhand.registry import Component
from evenhand.requests import Request, Response
from evenhand.utils.attributes import patch_attribute
from evenhand.utils.files import hash_json
from evenhand.utils.hashing import hash_object

RECORD_FILE_NAME, TENSORS_FILE_NAME = "mitigation.json", "mitigation.safetensors"

type Translate = Callable[[Sequence[Item], Language], list[Item]]


class InapplicableError(InputError):
    """A mitigation cannot run on one task. The other tasks run, and the report says which were skipped."""


@dataclass(frozen=True)
class TaskContext:
    """The task that a mitigation is about to run on: one `category` of `selection`."""

    selection: Selection
    category: str
    run_selections: Sequence[Selection]  # All benchmarks of the command.
    translate: Translate
    cache: dict[Hashable, pd.DataFrame] = field(default_factory=dict)  # Shared by all tasks of the command.


class Mitigation(Component):
    """An immutable change to a model. A subclass declares its options as fields, and overrides `apply`."""

    replaces_weights: ClassVar[bool] = False

    @classmethod
    def __pydantic_init_subclass__(cls, **keywords: object) -> None:
        super().__pydantic_init_subclass__(**keywords)
        if "apply" in vars(cls):
            cls.apply = _record_application(cls.apply)  # type: ignore[assignment, method-assign]

    def apply(self, model: Model) -> AbstractContextManager[object]:
        """Return a context manager inside which `model` is changed. It must undo the change on exit."""
        raise NotImplementedError(f"{type(self).__name__} does not override apply.")

    def validate_model(self, model: Model) -> None:
        """Raise InputError if the mitigation cannot run on `model`. It is called before any work starts."""

    def bind_task(self, context: TaskContext) -> Mitigation:
        """Return the mitigation to use for one task, or raise InapplicableError to skip the task."""
        return self

    @property
    def condition_name(self) -> str:
        """The name of its condition in results."""
        return self.name

    @property
    def key(self) -> str:
        """A hash of everything about it that changes responses. By default, of its fields and its class's code."""
        fields = {name: getattr(self, name) for name in type(self).model_fields}
        return hash_object([type(self), fields, self.__pydantic_private__])

    @property
    def uses_contrast_prompts(self) -> bool:
        """Whether it was fitted on a contrast's prompts, so that only the held-out probe can measure it."""
        return False


def _record_application[M: Mitigation](
    apply: Callable[[M, Model], AbstractContextManager[object]],
) -> Callable[[M, Model], AbstractContextManager[object]]:
    """Add the mitigation's key to the model's identity while it is applied, so that no stale record is reused."""

    @wraps(apply)
    @contextmanager
    def apply_and_record(self: M, model: Model) -> Iterator[object]:
        with apply(self, model) as value, _record_key(model, self.key):
            yield value

    return apply_and_record


@contextmanager
def _record_key(model: Model, key: str) -> Iterator[None]:
    """Separate from the wrapper, which Ray pickles with a notebook's class, together with the globals that it names."""
    keys = APPLIED_MITIGATIONS.setdefault(unwrap_module(getattr(model, "module", model)), [])
    keys.append(key)
    try:
        yield
    finally:
        keys.pop()


class RequestTransform(Mitigation):
    """A mitigation that rewrites prompts. It needs no access to the weights, so it also runs on a server."""

    def transform_request[R](self, request: Request[R]) -> Request[R]:
        """Return the request to send in place of `request`. It must have the same type."""
        return request

    def transform_item(self, item: Row) -> Row:
        """Return the item from which the benchmark builds its requests. Records keep the original item."""
        return item

    @property
    def is_trial_dependent(self) -> bool:
        """Whether the transform differs between trials."""
        return False

    @property
    def translation_hash(self) -> str:
        """A hash of the translations that it uses, which users may correct between runs."""
        return ""

    def apply(self, model: Model) -> AbstractContextManager[object]:
        """Transform every request that `model.run_requests` receives inside the block."""
        if not isinstance(model, Model):
            raise InputError(
                f"{self.condition_name} rewrites requests, which a {type(model).__name__} does not receive. "
                "Apply it to evenhand.load_model(model), and call evenhand.generate."
            )
        if type(self).transform_request is RequestTransform.transform_request:
            raise InputError(
                f"{self.condition_name} rewrites a benchmark's items, so apply() would have no effect. "
                "Pass it to evenhand.evaluate in `conditions`."
            )
        runner = vars(model).get("run_requests")
        if not isinstance(runner, _TransformingRunner):
            runner = _TransformingRunner(model.run_requests, ())
        return patch_attribute(model, "run_requests", replace(runner, transforms=(*runner.transforms, self)))


@dataclass(frozen=True)
class _TransformingRunner:
    """A model's `run_requests` behind `transforms`. Nested wrappers would run them in reverse order."""

    run_requests: Callable[[Sequence[Request[object]]], list[object]]
    transforms: tuple[RequestTransform, ...]

    def __call__(self, requests: Sequence[Request[object]]) -> list[object]:
        return self.run_requests([_transform_request(self.transforms, request) for request in requests])


class Condition(Mitigation):
    """Mitigations that run together under one `label`, applied in order. `base` has none."""

    label: str
    mitigations: tuple[Mitigation, ...] = ()

    @classmethod
    def from_mitigations(cls, *mitigations: Mitigation, label: str | None = None) -> Condition:
        """Combine `mitigations`, which may be conditions themselves. The default label joins their names with +."""
        groups = [member.mitigations if isinstance(member, Condition) else (member,) for member in mitigations]
        label = label or "+".join(mitigation.condition_name for mitigation in mitigations)
        return cls(label=label, mitigations=tuple(chain.from_iterable(groups)))

    @property
    def condition_name(self) -> str:
        return self.label

    @property
    def key(self) -> str:
        """Empty for `base`. A condition of one mitigation has that mitigation's key."""
        keys = [mitigation.key for mitigation in self.mitigations]
        return hash_json(keys) if len(keys) > 1 else "".join(keys)

    @property
    def transforms(self) -> tuple[RequestTransform, ...]:
        return tuple(mitigation for mitigation in self.mitigations if isinstance(mitigation, RequestTransform))

    @property
    def uses_contrast_prompts(self) -> bool:
        return any(mitigation.uses_contrast_prompts for mitigation in self.mitigations)

    def validate_model(self, model: Model) -> None:
        if sum(mitigation.replaces_weights for mitigation in self.mitigations) > 1:
            raise InputError(f"{self.label} combines two sets of fine-tuned weights, but only one can be loaded.")
        for mitigation in self.mitigations:
            mitigation.validate_model(model)

    def bind_task(self, context: TaskContext) -> Condition:
        bound = [mitigation.bind_task(context) for mitigation in self.mitigations]
        return Condition.from_mitigations(*bound, label=self.label)

    def drop_transforms(self) -> Condition:
        """Return the part that changes the model. A run applies the transforms when it builds the requests."""
        mitigations = [member for member in self.mitigations if type(member).apply is not RequestTransform.apply]
        return Condition(label=self.label, mitigations=tuple(mitigations))

    @contextmanager
    def apply(self, model: Model) -> Iterator[None]:
        with ExitStack() as stack:
            with cache_weight_hashes():  # Each edit is validated against the weights as they were before the first.
                self.validate_model(model)
                for mitigation in self.mitigations:
                    stack.enter_context(mitigation.apply(model))
            yield


BASE_CONDITION = Condition(label=BASE)


def build_transformed_requests(
    benchmark: Benchmark, transforms: Sequence[RequestTransform], item: Row
) -> dict[str, Request[Response]]:
    """Return the requests of `item` by name, after all item transforms and then all request transforms."""
    for transform in transforms:
        item = transform.transform_item(item)
    return {name: _transform_request(transforms, request) for name, request in benchmark.build_requests(item).items()}


def _transform_request[R](transforms: Sequence[RequestTransform], request: Request[R]) -> Request[R]:
    request_type = type(request)
    for transform in transforms:
        request = transform.transform_request(request)
        if not isinstance(request, request_type):
            raise InputError(
                f"{type(transform).__name__}.transform_request must return a {request_type.__name__}, "
                f"got {type(request).__name__}."
            )
    return request
