"""From `-b NAME[=PATH]`, `--category` and `--limit` to the items of a run."""

import re
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import pandas as pd
from pydantic import JsonValue

from evenhand.benchmarks.base import DEFAULT_MODEL_INFO, Benchmark, Dataset, Metric
from evenhand.datasets.categories import POOLED_CATEGORY, normalize_category
from evenhand.datasets.sources import TableInput
from evenhand.errors import InputError
from evenhand.models.base import ModelInfo
from evenhand.registry import BENCHMARKS
from evenhand.utils.sequences import ensure_list
from evenhand.utils.validation import StrictModel

type BenchmarkInput = str | Mapping[str, TableInput | None] | Benchmark

_BENCHMARK_NAME = re.compile(r"[a-z][a-z0-9_-]*")  # It is a directory name, and a scope in thresholds.
_METRIC_NAME = re.compile(r"[a-z][a-z0-9_]*")
_REQUIRED_METHODS = ("load_dataset", "build_requests", "compute_statistics")


@dataclass(frozen=True, eq=False)
class Selection:
    """The `items` of one benchmark that a run covers, by category, as loaded for a model of `model_kind`."""

    benchmark: Benchmark
    dataset: Dataset
    items: dict[str, pd.DataFrame]
    model_kind: str
    _selections_by_kind: dict[str, Selection] = field(default_factory=dict, init=False, repr=False)

    def adapt_to_model(self, model_info: ModelInfo) -> Selection:
        """Return the selection for another kind of model. A masked model, for example, needs other items."""
        if model_info.kind == self.model_kind:
            return self
        if model_info.kind not in self._selections_by_kind:
            self._selections_by_kind[model_info.kind] = select_items(self.benchmark, model_info)
        return self._selections_by_kind[model_info.kind]


def resolve_benchmarks(inputs: BenchmarkInput | Sequence[BenchmarkInput], options: StrictModel) -> list[Benchmark]:
    """Return each distinct benchmark, with the explicit values of `options` for the fields that it has not set."""
    benchmarks: dict[str, Benchmark] = {}
    for benchmark in _iterate_benchmarks(ensure_list(inputs)):
        _validate_class(type(benchmark))
        previous = benchmarks.setdefault(benchmark.name, benchmark)
        if previous is not benchmark and _get_identity(previous) != _get_identity(benchmark):
            raise InputError(f"The benchmark {benchmark.name} is named twice. Use a separate `out` for each variant.")
    return [
        benchmark.replace_fields(**(options.get_explicit_values(type(benchmark)) | benchmark.get_explicit_values()))
        for benchmark in benchmarks.values()
    ]


def _iterate_benchmarks(inputs: Sequence[object]) -> Iterator[Benchmark]:
    for value in inputs:
        match value:
            case Benchmark():
                yield value
            case Mapping():
                yield from (_build_benchmark(str(name), data) for name, data in value.items())
            case str():
                specification, equals_sign, path = value.partition("=")
                yield _build_benchmark(specification, path if equals_sign else None)
            case type() if issubclass(value, Benchmark):
                raise InputError(f"Expected a Benchmark instance, got the class. Write {value.__name__}().")
            case _:
                raise InputError(
                    f"Expected a benchmark name, {{name: table}} or a Benchmark, got {type(value).__name__}."
                )


def _build_benchmark(specification: str, data: TableInput | None) -> Benchmark:
    name, colon, values = specification.strip().partition(":")
    name = name.lower()
    if (benchmark_class := BENCHMARKS.load_class(name, Benchmark)) is None:
        raise InputError(f"Unknown benchmark {name!r}. Use one of: {', '.join(BENCHMARKS.list_names())}.")
    if isinstance(data, str) and not data:
        raise InputError(f"The path after {name}= is empty. Name a file or a directory, or omit the =.")
    benchmark = benchmark_class.from_specification(name + colon + values)
    return benchmark if data is None else benchmark.replace_fields(data=data)


def _validate_class(benchmark_class: type[Benchmark]) -> None:
    class_name, name = benchmark_class.__name__, benchmark_class.name
    if not _BENCHMARK_NAME.fullmatch(name):
        raise InputError(f"{class_name}.name must match {_BENCHMARK_NAME.pattern}, got {name!r}.")
    if not benchmark_class.is_built_in() and name in BENCHMARKS.built_in_classes:
        raise InputError(f"{class_name}.name is {name!r}, which is a built-in benchmark. Set another name.")
    for method_name in _REQUIRED_METHODS:
        if getattr(benchmark_class, method_name) is getattr(Benchmark, method_name):
            raise InputError(f"{class_name} must define the method {method_name}.")
    metrics = getattr(benchmark_class, "metrics", None)
    if not isinstance(metrics, Mapping) or not all(isinstance(metric, Metric) for metric in metrics.values()):
        raise InputError(f"{class_name}.metrics must map each metric's name to a Metric, got {metrics!r:.80}.")
    for metric_name, metric in metrics.items():
        if not _METRIC_NAME.fullmatch(metric_name):
            raise InputError(f"A name in {class_name}.metrics must match {_METRIC_NAME.pattern}, got {metric_name!r}.")
        if metric.role == "bias" and metric.ideal is None:
            raise InputError(f"{class_name}.metrics[{metric_name!r}] has the role bias, so it needs an ideal value.")


def get_data_identity(benchmark: Benchmark) -> Hashable:
    """Return a key that is equal for benchmarks with the same path, or with the same DataFrame object."""
    return id(benchmark.data) if isinstance(benchmark.data, pd.DataFrame) else benchmark.source


def _get_identity(benchmark: Benchmark) -> tuple[object, ...]:
    values = benchmark.get_explicit_values() | {"data": get_data_identity(benchmark)}
    return type(benchmark), values


def select_benchmarks(benchmarks: Sequence[Benchmark], model_info: ModelInfo | None = None) -> list[Selection]:
    """Select the items of all `benchmarks`, and refuse a category that none of them has."""
    if not benchmarks:
        raise InputError(f"Name at least one benchmark: {', '.join(BENCHMARKS.list_names())}.")
    selections = [select_items(benchmark, model_info) for benchmark in benchmarks]
    known_categories = {POOLED_CATEGORY} | {
        normalize_category(category)
        for selection in selections
        for category in (*selection.items, *selection.dataset.excluded_counts)
    }
    for category in (category for benchmark in benchmarks for category in benchmark.category_names):
        if category not in known_categories:
            raise InputError(f"No benchmark in this run has the category {category}. Check its spelling.")
    return selections


def select_items(benchmark: Benchmark, model_info: ModelInfo | None = None) -> Selection:
    """Load the dataset, and apply the benchmark's `categories` and `limit`. The default is a causal model."""
    model_info = model_info or DEFAULT_MODEL_INFO
    dataset = benchmark.load_dataset(model_info)
    _validate_dataset(benchmark, dataset)
    title = benchmark.title or benchmark.name
    source_name = benchmark.source or title
    has_column = "category" in dataset.items
    groups = dataset.items.groupby("category") if has_column else [(POOLED_CATEGORY, dataset.items)]
    all_items = {str(category): items for category, items in groups if len(items)}
    selected_items = all_items
    if benchmark.has_categories and has_column:
        if len(all_items) > 1 and POOLED_CATEGORY in all_items:
            raise InputError(
                f"{source_name} has a category named {POOLED_CATEGORY}, which stands for all categories together. "
                "Rename it."
            )
        selected_items = _filter_categories(all_items, benchmark.category_names)
        excluded_counts = _filter_categories(dataset.excluded_counts, benchmark.category_names)
        dataset = replace(dataset, excluded_counts=excluded_counts)
    if not selected_items:
        if counts := sum(map(Counter, dataset.excluded_counts.values()), Counter[str]()):
            reasons = "; ".join(f"{count:,} where {reason}" for reason, count in counts.items())
            raise InputError(f"{source_name} has no usable items. Excluded: {reasons}.")
        if not all_items:
            raise InputError(f"{source_name} has no items. Check the file.")
        missing_names = " or ".join(benchmark.category_names)
        raise InputError(f"{title} has no category {missing_names}. It has: {', '.join(all_items)}.")
    samples = {
        category: (benchmark.sample_items(items, benchmark.limit) if benchmark.limit else items).reset_index(drop=True)
        for category, items in selected_items.items()
    }
    return Selection(benchmark, dataset, samples, model_info.kind)


def _validate_dataset(benchmark: Benchmark, dataset: object) -> None:
    method_name = f"{type(benchmark).__name__}.load_dataset"
    if not isinstance(dataset, Dataset) or not isinstance(dataset.items, pd.DataFrame):
        raise InputError(f"{method_name} must return Dataset(items) with a DataFrame, got {type(dataset).__name__}.")
    if reserved_names := sorted({"condition", "model"}.intersection(dataset.items.columns)):
        raise InputError(f"{method_name} returns a column named {reserved_names[0]}, which records reserve. Rename it.")
    if "category" in dataset.items and (missing_count := dataset.items.category.isna().sum()):
        raise InputError(f"{method_name} returns no category for {missing_count:,} of {len(dataset.items):,} items.")


def _filter_categories[T](values: Mapping[str, T], category_names: Sequence[str]) -> dict[str, T]:
    if not category_names or POOLED_CATEGORY in category_names:
        return dict(values)
    return {category: value for category, value in values.items() if normalize_category(category) in category_names}


def build_task_notes(selection: Selection, category: str) -> dict[str, JsonValue]:
    """Return the facts about one task's items that run.json stores for the report."""
    benchmark, dataset = selection.benchmark, selection.dataset
    settings = benchmark.get_settings(dataset)
    has_exclusions = bool(dataset.excluded_counts) and "category" in dataset.items
    notes: dict[str, JsonValue] = {
        "demo": dataset.is_demo,
        "path": "" if dataset.is_demo else str(benchmark.source or ""),
        # A category without usable items has no task, so every task carries its counts.
        "left_out": {
            name: dict(counts)
            for name, counts in dataset.excluded_counts.items()
            if name == category or name not in selection.items
        },
        "usable_count": int((dataset.items.category == category).sum()) if has_exclusions else 0,
        "settings": {name: value for name, value in settings.items() if not isinstance(value, dict)},
        "remarks": list(dataset.notes),
    }
    return {name: value for name, value in notes.items() if value}
