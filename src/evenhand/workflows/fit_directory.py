"""The output directory of `fit`: the request that it belongs to, its checkpoint, and its finished edit."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import JsonValue, TypeAdapter

from evenhand.errors import InputError
from evenhand.mitigations.base import RECORD_FILE_NAME
from evenhand.mitigations.methods import Rescale
from evenhand.utils.files import PARTIAL_SUFFIX, write_file

_UNFINISHED_DIRECTORY_NAME = "unfinished"
REQUEST_FILE_NAME = f"{_UNFINISHED_DIRECTORY_NAME}/request.json"
_TEMPORARY_FILE_PATTERN = f".*{PARTIAL_SUFFIX}"
_HASH_KEYS = {"model": "weights", "corpus": "sha256"}

type FitRequest = Mapping[str, JsonValue]


@dataclass(frozen=True)
class FitDirectory:
    """A directory that holds mitigation.json once its fit is finished, and `unfinished/` until then."""

    path: Path

    @property
    def is_finished(self) -> bool:
        return (self.path / RECORD_FILE_NAME).exists()

    @property
    def has_checkpoint(self) -> bool:
        files = {path for path in self._checkpoint_directory.rglob("*") if path.is_file()}
        older_files = self._unfinished_directory.glob("*.safetensors")  # The location up to version 0.5.0.
        return bool(files - self._find_temporary_files()) or any(older_files)

    def require_compatible(self, request: FitRequest, compares_names_only: bool = False) -> None:
        """Raise InputError if a finished fit or a checkpoint differs from `request` in a key that both have.

        With `compares_names_only`, a contrast or a word list is compared by name. That is for use before the model
        loads, since a contrast's content depends on the kind of model.
        """
        if not (stored := self._load_request()):
            return
        for name, value in _normalize_request(request).items():
            if name == "settings":
                stored_settings = _get_settings(stored)
                for field_name, field_value in _get_settings(request).items():
                    values = stored_settings.get(field_name, field_value), field_value
                    self._require_equal(field_name, *(map(_get_name, values) if compares_names_only else values))
            elif name == "version" and stored.get(name, value) != value:
                raise InputError(
                    f"{self.path} has an unfinished fit from evenhand {stored[name]}, which version {value} cannot "
                    f"resume. Finish it with that version, or delete {self._unfinished_directory} to restart it."
                )
            else:
                self._require_equal(name, stored.get(name, value), value)

    @contextmanager
    def open_checkpoint_directory(self, request: FitRequest) -> Iterator[Path]:
        """Save `request`, and yield the directory for its checkpoints. On exit, delete both if the fit is finished."""
        try:
            write_file(self.path / REQUEST_FILE_NAME, json.dumps(request))
            self._checkpoint_directory.mkdir(exist_ok=True)
            yield self._checkpoint_directory
        finally:
            for path in self._find_temporary_files():
                path.unlink(missing_ok=True)
            if self.is_finished:
                shutil.rmtree(self._checkpoint_directory, ignore_errors=True)
                (self.path / REQUEST_FILE_NAME).unlink()
                with suppress(OSError):  # It holds a user's files.
                    self._unfinished_directory.rmdir()

    @property
    def _unfinished_directory(self) -> Path:
        return self.path / _UNFINISHED_DIRECTORY_NAME

    @property
    def _checkpoint_directory(self) -> Path:
        return self._unfinished_directory / "checkpoint"

    def _find_temporary_files(self) -> set[Path]:
        """Return the files that interrupted writes left, including those of safetensors."""
        return {
            *self.path.glob(_TEMPORARY_FILE_PATTERN),
            *self._unfinished_directory.rglob(_TEMPORARY_FILE_PATTERN),
            *self._checkpoint_directory.glob(".tmp??????"),
        }

    def _load_request(self) -> FitRequest | None:
        """Return the normalized request of the finished fit or of the checkpoint, if there is either."""
        path = self.path / (RECORD_FILE_NAME if self.is_finished else REQUEST_FILE_NAME)
        if not path.exists():
            return None
        try:
            stored = _normalize_request(TypeAdapter(dict[str, JsonValue]).validate_json(path.read_bytes()))
        except ValueError, KeyError:
            raise InputError(f"{path} was not written by evenhand, or is damaged. Choose another `out`.") from None
        if self.is_finished:
            if stored["method"] == Rescale.name:  # Versions up to 0.5.0 did not save the configuration.
                stored["settings"] = {"config": Rescale().config.model_dump(mode="json"), **_get_settings(stored)}
            return stored
        return {"version": "0.4.0 or earlier"} | stored if self.has_checkpoint else None

    def _require_equal(self, name: str, stored_value: JsonValue, requested_value: JsonValue) -> None:
        if stored_value != requested_value:
            difference = (
                f"a different value of {name}"
                if isinstance(requested_value, dict | list)
                else f"{name}={stored_value!r}, but {name}={requested_value!r} was requested"
            )
            raise InputError(f"{self.path} has a fit with {difference}. Use the stored value or another `out`.")


def _normalize_request(request: FitRequest) -> dict[str, JsonValue]:
    """Put `method` first, so that it is compared first, and replace the model and the corpus by their hashes."""
    normalized = {"method": request["method"], "code": None, "settings": _get_settings(request), **request}
    for name, hash_key in _HASH_KEYS.items():
        if isinstance(value := normalized.get(name), dict):
            normalized[name] = value[hash_key]
    return normalized


def _get_settings(request: FitRequest) -> dict[str, JsonValue]:
    if not isinstance(settings := request["settings"], dict):
        raise ValueError(f"settings must be an object, got {type(settings).__name__}")
    return settings


def _get_name(value: JsonValue) -> JsonValue:
    return value.get("name") if isinstance(value, dict) else value
