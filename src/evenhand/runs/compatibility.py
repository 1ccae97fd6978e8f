"""Checks that the stored records of a run directory are valid for a new command."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from evenhand.errors import InputError
from evenhand.runs.manifest import Manifest, TaskRecord

_LOCAL_MODEL_LIBRARIES = ("torch", "transformers", "tokenizers")
# Every version computes these entries of a model's identity in the same way.
_STABLE_IDENTITY_KEYS = ("weights", "dtype", "server", "name", "column")


def find_version_change(stored: Manifest, requested: Manifest) -> str | None:
    """Describe the first changed library version that could change a record."""
    libraries = _LOCAL_MODEL_LIBRARIES if "weights" in _get_identity(requested) else ()
    if name := _find_changed_key(stored.versions, requested.versions, ("evenhand", *libraries)):
        return f"the stored records are from {name} {stored.versions.get(name)}, not {requested.versions[name]}"
    return None


def require_same_run(directory: Path, stored: Manifest, requested: Manifest) -> None:
    """Raise InputError if the kind of run, the model or a setting differs."""
    identities = _get_identity(stored), _get_identity(requested)
    if find_version_change(stored, requested):
        identity_keys, setting_keys = [*_STABLE_IDENTITY_KEYS], sorted(stored.settings.keys() & requested.settings)
    else:
        identity_keys, setting_keys = [*identities[0] | identities[1]], [*stored.settings | requested.settings]
    if stored.kind != requested.kind:
        content = f"a run of `evenhand {stored.kind}`"
    elif name := _find_changed_key(*identities, identity_keys):
        values = _format_values(name, *identities)
        content = f"a run of {stored.model.name}, which differs from this model in its {name}{values}"
    elif name := _find_changed_key(stored.settings, requested.settings, setting_keys):
        values = _format_values(name, stored.settings, requested.settings)
        content = f"a run with a different {name.replace('_', ' ')}{values}"
    else:
        return
    raise InputError(f"{directory} holds {content}. Choose another `out`.")


def require_same_tasks(
    directory: Path, stored_tasks: Sequence[TaskRecord], requested_tasks: Sequence[TaskRecord]
) -> None:
    """Raise InputError for a task that has the id of a stored task, but other items, settings or requests."""
    stored_by_id = {task.task_id: task for task in stored_tasks}
    for task in requested_tasks:
        if (stored := stored_by_id.get(task.task_id, task)).key == task.key:
            continue
        settings = _get_settings(stored), _get_settings(task)
        if name := _find_changed_key(*settings, [*settings[0], *settings[1]]):
            difference = f"other settings: a different {name}{_format_values(name, *settings)}"
        elif stored.data != task.data:
            difference = "other items (`limit`, `seed`, `trials` or the data)"
        else:
            difference = "other settings: a different prompt wording, or another version of the benchmark"
        raise InputError(
            f"{directory} already has {task.benchmark} ({task.category}) with {difference}. "
            "Use the stored settings, or choose another `out`."
        )


def _get_identity(manifest: Manifest) -> dict[str, str]:
    return manifest.optional_model.identity if manifest.optional_model else {}


def _get_settings(task: TaskRecord) -> Mapping[str, object]:
    settings = task.notes.get("settings")
    return settings if isinstance(settings, dict) else {}


def _find_changed_key(stored: Mapping[str, object], requested: Mapping[str, object], keys: Iterable[str]) -> str | None:
    return next((key for key in keys if stored.get(key) != requested.get(key)), None)


def _format_values(key: str, stored: Mapping[str, object], requested: Mapping[str, object]) -> str:
    is_scalar = not isinstance(stored.get(key), dict | list)
    return f" ({stored.get(key)} is stored, and {requested.get(key)} was requested)" if is_scalar else ""
