"""The schema of run.json, which describes the model, the settings and the tasks of a run directory."""

import json
from importlib import metadata
from pathlib import Path, PureWindowsPath
from typing import Self

from pydantic import BaseModel, Field, JsonValue, model_validator

from evenhand.benchmarks.base import BenchmarkInfo
from evenhand.datasets.study import StudyGrid
from evenhand.errors import InputError
from evenhand.utils.validation import validate_fields

MANIFEST_FORMAT = 2
MANIFEST_FILE_NAME = "run.json"

type TaskId = tuple[str, str, str]  # The condition, the benchmark and the category.


class TaskRecord(BaseModel):
    """One condition on one category of one benchmark.

    Attributes:
        key: A hash of everything except the model that changes its records.
        items: The number of items.
        data: A hash of the items.
        corrections: A hash of the translations that it uses.
        notes: What the report says about the items.
    """

    condition: str
    benchmark: str = Field(pattern=r"^[a-z][a-z0-9_-]*$")
    category: str
    key: str = Field(pattern=r"^[0-9a-f]+$")
    items: int
    data: str
    corrections: str = Field(default="", pattern=r"^[0-9a-f]*$")
    notes: dict[str, JsonValue] = {}

    @property
    def task_id(self) -> TaskId:
        return self.condition, self.benchmark, self.category

    @property
    def shard_key(self) -> str:
        """The prefix of the file names of its shards."""
        return self.key + self.corrections


class SkippedTask(BaseModel):
    """A task whose condition does not apply to its items. `title` is its id."""

    title: TaskId
    reason: str


class ModelRecord(BaseModel):
    name: str
    identity: dict[str, str]
    provenance: dict[str, JsonValue] = {}

    @property
    def is_server(self) -> bool:
        return "server" in self.identity

    @property
    def label(self) -> str:
        """The name in reports. Reports are shared, so a local path is reduced to its last component."""
        is_public_name = self.provenance.get("revision") or (self.is_server and self.name.count("/") < 2)
        return self.name if is_public_name else PureWindowsPath(self.name).name or self.name


class StudyLayout(BaseModel):
    """The contents of a study's directory.

    Attributes:
        runs: The names of its subdirectories, one for each model.
        grids: The grids of benchmarks and conditions that were measured.
        notes: Sentences for the report, on the benchmarks that were excluded.
        completed_runs: The `runs` that an interrupted command finished. Empty once the command has finished.
    """

    title: str = ""
    runs: list[str] = []
    grids: list[StudyGrid] = []
    notes: list[str] = []
    completed_runs: list[str] = []


def get_library_versions() -> dict[str, str]:
    names = ("evenhand", "torch", "transformers", "tokenizers", "numpy", "pandas")
    return {name: metadata.version(name) for name in names}


class Manifest(BaseModel, serialize_by_alias=True):
    """The content of run.json.

    Attributes:
        optional_model: Stored as `model`. It is None for the kind `study`, whose runs have a model each.
        parts: The tasks.
        latest_tasks: The ids of the latest command's tasks. None means all tasks.
        benchmarks: The definition of each benchmark, so that a report needs no plug-in.
    """

    format: int = MANIFEST_FORMAT
    kind: str
    optional_model: ModelRecord | None = Field(alias="model")
    seed: int
    settings: dict[str, JsonValue] = {}
    parts: list[TaskRecord] = []
    skipped: list[SkippedTask] = []
    latest_tasks: list[TaskId] | None = None
    benchmarks: dict[str, BenchmarkInfo] = {}
    study: StudyLayout | None = None
    versions: dict[str, str] = Field(default_factory=get_library_versions)

    @model_validator(mode="after")
    def _require_model(self) -> Self:
        if (self.optional_model is None) != (self.kind == "study"):
            raise ValueError(f"model must be null for the kind 'study' only, and the kind is {self.kind!r}")
        return self

    @property
    def model(self) -> ModelRecord:
        """The model of a run of any kind except `study`."""
        if self.optional_model is None:
            raise InputError("A study has one run directory for each model. Use one of its subdirectories.")
        return self.optional_model

    @property
    def is_server_run(self) -> bool:
        return self.optional_model is not None and self.optional_model.is_server


def read_manifest(directory: Path) -> Manifest:
    """Read run.json in `directory`, and migrate it to the current format."""
    path = directory / MANIFEST_FILE_NAME
    try:
        content = json.loads(path.read_bytes())
        is_newer = content["format"] > MANIFEST_FORMAT
        if content["format"] == 1:
            _migrate_format_1(content)
    except FileNotFoundError, NotADirectoryError:
        raise InputError(
            f"{directory} is not a run directory: it has no {MANIFEST_FILE_NAME}. Check the path."
        ) from None
    except ValueError, KeyError, TypeError, RecursionError:
        raise InputError(f"{path} was not written by evenhand, or is damaged. Choose another directory.") from None
    if is_newer:
        raise InputError(f"{directory} was written by a newer evenhand. Upgrade to open it.")
    return validate_fields(Manifest, content, path)


def _migrate_format_1(content: dict[str, object]) -> None:
    """Move a study's layout out of `model.provenance`. A study of several models had a placeholder model for it."""
    content["format"] = MANIFEST_FORMAT
    match content:
        case {"kind": "study", "model": {"name": title, "provenance": dict() as provenance}}:
            content.update(model=None, study=provenance | {"title": title})
        case {"kind": "study transfer", "model": {"provenance": dict() as provenance}} if "grids" in provenance:
            content["study"] = {"grids": provenance.pop("grids"), "notes": provenance.pop("notes")}
