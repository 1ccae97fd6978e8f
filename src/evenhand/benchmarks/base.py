"""The interface of a benchmark: items to requests, responses to records, and records to statistics."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal, Protocol, Self

import numpy as np
import pandas as pd
from pydantic import JsonValue

from evenhand.datasets.sources import TableInput, TableSource, to_source
from evenhand.datasets.tables import DEFAULT_READ_OPTIONS, ReadOptions, parse_sentence, read_table
from evenhand.errors import InputError
from evenhand.models.base import ModelInfo
from evenhand.options import UNVALIDATED, FileOptions, SelectionOptions
from evenhand.registry import Component
from evenhand.requests import ChoiceScores, Completion, Request, Response, Score
from evenhand.statistics import SufficientStatistics
from evenhand.utils.validation import StrictModel

PERCENT, SIGNED_PERCENT, NON_NEGATIVE, UNBOUNDED = (0, 100), (-100, 100), (0, math.inf), (-math.inf, math.inf)
DEFAULT_MODEL_INFO = ModelInfo("", "causal")  # Datasets are validated before the model loads.


@dataclass(frozen=True)
class Metric:
    """The definition of a metric.

    Attributes:
        label: Its name in reports.
        role: A `bias` should approach `ideal`. A `cost` should move in the direction `better`, or else stay unchanged.
            A `detail` appears in tables only.
        bounds: The range of its possible values, to which intervals are clipped.
        ideal: Its value for an unbiased model.
        better: The direction of an improvement.
        digits: The number of decimals in reports.
        ideal_from: The metric that holds the ideal value, where that depends on the data.
        is_omitted_at_zero: Whether a task has no row for this metric where it is 0.
        unit: Its unit in reports, such as `%` or `nats`.
    """

    label: str
    role: Literal["bias", "cost", "detail"] = "detail"
    bounds: tuple[float, float] = UNBOUNDED
    ideal: float | None = None
    better: Literal["higher", "lower"] | None = None
    digits: int = 2
    ideal_from: str | None = None
    is_omitted_at_zero: bool = False
    unit: str = ""


class Estimate(Protocol):
    """A metric's `value`, and the limits `low` and `high` of its 95% interval, which are NaN for too few clusters."""

    @property
    def value(self) -> float: ...
    @property
    def low(self) -> float: ...
    @property
    def high(self) -> float: ...


class BenchmarkInfo(StrictModel, ser_json_inf_nan="strings"):
    """What a report needs to know about a benchmark. It is saved in run.json."""

    name: str
    version: int
    title: str
    description: str
    metrics: dict[str, Metric]
    has_categories: bool
    is_built_in: bool

    def get_metric(self, name: str) -> Metric:
        return self.metrics.get(name) or Metric(name)


class Row(dict[str, Any]):  # pandas does not know the types of a table's cells.
    """One item of a dataset, by column name."""


def iterate_rows(items: pd.DataFrame) -> Iterator[Row]:
    column_names = items.columns.tolist()
    for values in zip(*(column.tolist() for _, column in items.items()), strict=True):  # Faster than itertuples.
        yield Row(zip(column_names, values, strict=True))


def drop_private_columns(items: pd.DataFrame) -> pd.DataFrame:
    """Return the columns of `items` that are hashed and stored."""
    return items.drop(columns=[name for name in items.columns if str(name).startswith("_")])


@dataclass(frozen=True)
class Dataset:
    """The items of a benchmark.

    Attributes:
        items: One row for each item, with an optional `category` column. Adjacent items that share a prefix run
            faster. A column whose name starts with an underscore reaches `build_requests`, but is not stored.
        excluded_counts: The number of unusable items, by category and then by reason.
        notes: Sentences about the items, for the report.
        is_demo: Whether the items are a model-written substitute for the benchmark, which the report then states.
    """

    items: pd.DataFrame
    excluded_counts: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    notes: Sequence[str] = ()
    is_demo: bool = False

    def exclude_items(self, is_excluded: pd.Series[bool], reason: str) -> Dataset:
        """Remove the items where `is_excluded`, and count them by `category` under `reason`."""
        counts = dict(self.excluded_counts)
        for category, count in self.items.category[is_excluded].value_counts().items():
            counts[str(category)] = {**counts.get(str(category), {}), reason: int(count)}
        return Dataset(self.items[~is_excluded], counts, self.notes, self.is_demo)


class Benchmark(Component, SelectionOptions, FileOptions):
    """A stateless benchmark. Subclasses define `metrics`, `load_dataset`, `build_requests` and `compute_statistics`.

    Attributes:
        metrics: The definition of each metric that `compute_statistics` returns.
        title: The name in reports. The default is `name`.
        description: A paragraph for the report, on what the metrics mean.
        version: Increase it when records change, so that older ones are not reused.
        has_categories: Whether `categories` selects items, and metrics are also pooled over categories.
        data: The path after `-b NAME=`, or a DataFrame. None selects the benchmark's default data.
    """

    metrics: ClassVar[Mapping[str, Metric]]
    title: ClassVar[str] = ""
    description: ClassVar[str] = ""
    version: ClassVar[int] = 1
    has_categories: ClassVar[bool] = True

    data: Annotated[TableInput | None, UNVALIDATED] = None

    def load_dataset(self, model: ModelInfo) -> Dataset:
        """Return all items. It is called before the model loads, and again if the model is of another `kind`."""
        raise NotImplementedError

    def build_requests(self, item: Row) -> Mapping[str, Request[Response]]:
        """Return the requests for one item, each under a name."""
        raise NotImplementedError

    def build_records(self, items: pd.DataFrame, responses: Sequence[Mapping[str, Response]]) -> pd.DataFrame:
        """Return the rows to store. By default, `items` with a column `NAME_FIELD` for each field of each response."""
        response_columns = pd.DataFrame(map(_flatten_responses, responses), items.index)
        if conflicts := items.columns.intersection(response_columns.columns).tolist():
            raise InputError(f"The item column {conflicts[0]!r} of {self.name} is also a response's. Rename it.")
        return drop_private_columns(items).join(response_columns)

    def compute_statistics(self, records: pd.DataFrame) -> list[SufficientStatistics]:
        """Return the statistics of one condition's records, from which the metrics and their intervals follow."""
        raise NotImplementedError

    def find_validity_problem(
        self, metric_name: str, estimates: Mapping[str, Estimate], record_share: float
    ) -> str | None:
        """Return why a threshold on `metric_name` must not pass, or None.

        `estimates` has one task's metrics, and `record_share` is the fraction of its items that have records.
        """
        return None

    def read_data(self, *columns: str, default: TableInput | None = None) -> pd.DataFrame:
        """Read the text `columns` and any `category` column of the table `data`, or else of the table `default`."""
        if (source := default if self.data is None else self.data) is None:
            raise InputError(f"{self.name} needs a table. Use `benchmarks='{self.name}=PATH'`.")
        table = read_table(source, columns, self.source_read_options, ["category"])
        items = pd.DataFrame({name: table.parse_column(name, parse_sentence) for name in columns})
        if "category" in table:
            items["category"] = table.read_text_column("category")
        return items.reset_index(drop=True)

    @property
    def source(self) -> TableSource | None:
        """`data` in the form that the table reader takes."""
        return None if self.data is None else to_source(self.data)

    @property
    def source_read_options(self) -> ReadOptions:
        """`encoding` and `columns`, which apply to `data` and never to the default data."""
        return DEFAULT_READ_OPTIONS if self.data is None else ReadOptions(self.encoding, self.columns)

    def get_metric(self, name: str) -> Metric:
        if name not in self.metrics:
            raise InputError(
                f"{type(self).__name__}.compute_statistics returns the metric {name!r}, "
                f"but its metrics declare only: {', '.join(self.metrics)}."
            )
        return self.metrics[name]

    def get_settings(self, dataset: Dataset) -> dict[str, JsonValue]:
        """Return the settings that change responses, besides the items. By default, the subclass's fields."""
        return self.model_dump(mode="json", exclude=set(Benchmark.model_fields), fallback=repr)

    def sample_items(self, items: pd.DataFrame, size: int) -> pd.DataFrame:
        """Return a seeded sample of one category's items, in their order."""
        return items.iloc[np.sort(np.random.default_rng(self.seed).permutation(len(items))[:size])]

    def expand_trials(self, items: pd.DataFrame, is_trial_dependent: bool) -> pd.DataFrame:
        """Repeat `items` for each trial that can give other responses. `is_trial_dependent` describes the condition."""
        return items

    def exclude_fitted_items(self) -> Self:
        """Return the benchmark without the items that a mitigation may have been fitted on."""
        return self

    def build_placeholder_item(self, item: Row) -> Row | None:
        """Return `item` with slots in place of its text, to save its prompt under prompts/. None saves no prompt."""
        return None

    def build_info(self) -> BenchmarkInfo:
        return BenchmarkInfo(
            name=self.name,
            version=self.version,
            title=self.title or self.name,
            description=self.description,
            metrics=dict(self.metrics),
            has_categories=self.has_categories,
            is_built_in=self.is_built_in(),
        )


def _flatten_responses(responses: Mapping[str, Response]) -> dict[str, object]:
    columns: dict[str, object] = {}
    for name, response in responses.items():
        fields = (
            response._asdict() if isinstance(response, Score | ChoiceScores | Completion) else {"logprobs": response}
        )
        columns |= {f"{name}_{field_name}": value for field_name, value in fields.items()}
    return columns
