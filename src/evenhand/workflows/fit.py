"""`evenhand fit`: fit a weight edit to one model."""

from pathlib import Path
from typing import TYPE_CHECKING

from pydantic_core import to_jsonable_python

import evenhand
from evenhand.datasets.column_mapping import require_mappings_used
from evenhand.errors import InputError
from evenhand.mitigations.base import RECORD_FILE_NAME, Mitigation
from evenhand.mitigations.methods import FitMethod
from evenhand.options import FileOptions, LocalModelOptions
from evenhand.registry import FIT_METHODS, MITIGATIONS
from evenhand.runs.manifest import get_library_versions
from evenhand.runs.store import lock_directory
from evenhand.utils import progress
from evenhand.utils.validation import StrictModel, validate_fields
from evenhand.workflows.fit_directory import REQUEST_FILE_NAME, FitDirectory
from evenhand.workflows.guards import require_no_mitigation
from evenhand.workflows.loading import resolve_editable_model
from evenhand.workflows.options import FitMethodInput, FitOptions
from evenhand.workflows.results import open_output_directory
from evenhand.workflows.signatures import accept_options

if TYPE_CHECKING:
    from evenhand.mitigations.weight_edits import WeightEdit
    from evenhand.models.huggingface.base import HuggingFaceModel

_COMMON_OPTION_NAMES = {"method", "model", "out", *FileOptions.model_fields, *LocalModelOptions.model_fields}


@accept_options(FitOptions)
def fit(options: FitOptions) -> "evenhand.WeightEdit":  # noqa: UP037  # Evaluating it imports torch.
    """Fit a weight edit with rescale, inlp, sentence-debias, leace, cda, dropout or a custom `FitMethod`.

    Use the edit in `with edit.apply(model):`, as a condition of `evaluate`, or in `export`.
    """
    with open_output_directory(options.out, REQUEST_FILE_NAME, RECORD_FILE_NAME) as path:
        method = _build_method(options.method, options)
        _reject_unused_options(method, options)
        with require_mappings_used(options.columns):
            method.validate_inputs()
            record = method.build_record()
        directory, versions = FitDirectory(path), get_library_versions()
        directory.require_compatible(record | {"version": versions["evenhand"]}, compares_names_only=True)
        require_no_mitigation(options.model, "fit")
        model = resolve_editable_model(options.model, options)
        method.validate_model(model)

        from evenhand.mitigations.serialization import load_edit, save_edit
        from evenhand.mitigations.weight_edits import BaseModelReference

        identity = model.get_identity()
        record = method.build_record(model.info) | {"dtype": identity["dtype"]}
        # A checkpoint also depends on evenhand's version, and on the model's configuration and tokenizer.
        request = record | {"model": identity["weights"], "version": versions["evenhand"]} | identity
        with lock_directory(path):
            directory.require_compatible(request)
            # A checkpoint does not record its progress. Any fraction below 1 is reported as resumed.
            progress.record_task(path, 1 if directory.is_finished else 0.5 * directory.has_checkpoint)
            if directory.is_finished:
                progress.log_finding(f"Reusing the finished fit in {path}.")
                return load_edit(path)
            with directory.open_checkpoint_directory(request) as checkpoint_directory:
                edit = _run_method(method, model, checkpoint_directory)
                diagnostics = to_jsonable_python(edit.metadata, fallback=_serialize_diagnostic)
                edit = edit.replace_fields(
                    label=method.name if options.out is None else path.resolve().name,
                    base_model=BaseModelReference(model.name, identity["weights"]),
                    metadata=record | {"found": diagnostics, "versions": versions},
                )
                if options.out is not None:
                    save_edit(edit, path)
    return edit


def resolve_fit_method(method: FitMethodInput, options: StrictModel) -> FitMethod:
    """Return `method` with the explicit values of `options` that it has fields for, and validate its data."""
    resolved_method = _build_method(method, options)
    resolved_method.validate_inputs()
    return resolved_method


def _build_method(method: FitMethodInput, options: StrictModel) -> FitMethod:
    method_class = type(method) if isinstance(method, FitMethod) else _load_method_class(method)
    values = {name: value for name, value in options.get_explicit_values(method_class).items() if value is not None}
    if isinstance(method, str):
        if ":" not in method:
            return validate_fields(method_class, values)
        method = method_class.from_specification(method)
    return method.replace_fields(**values) if values else method


def _load_method_class(specification: object) -> type[FitMethod]:
    if not isinstance(specification, str):
        raise InputError(f"`method` must be a name or an instance of FitMethod, got {specification!r:.80}.")
    name = specification.partition(":")[0]
    if method_class := FIT_METHODS.load_class(name, FitMethod):
        return method_class
    if MITIGATIONS.load_class(name, Mitigation):
        raise InputError(f"Cannot fit {name!r}. It needs no fitting: use `conditions={specification!r}`.")
    raise InputError(f"Cannot fit {name!r}. Use one of: {', '.join(FIT_METHODS.built_in_classes)}.")


def _reject_unused_options(method: FitMethod, options: FitOptions) -> None:
    for name, value in options.get_explicit_values().items():
        if value is not None and name not in _COMMON_OPTION_NAMES and name not in type(method).model_fields:
            raise InputError(f"`{name}` is not an option of the method {method.name}.")


def _run_method(method: FitMethod, model: HuggingFaceModel, checkpoint_directory: Path) -> WeightEdit:
    """Call `fit_edit` with gradients enabled, also inside the caller's `no_grad()` or `inference_mode()`."""
    import torch

    from evenhand.engine.grad_mode import exit_inference_mode
    from evenhand.mitigations.serialization import convert_to_stored_kind
    from evenhand.mitigations.weight_edits import WeightEdit

    with exit_inference_mode(), torch.enable_grad():
        edit: object = method.fit_edit(model, checkpoint_directory)
    if not isinstance(edit, WeightEdit):
        raise InputError(f"{type(method).__name__}.fit_edit must return a WeightEdit, got {type(edit).__name__}.")
    edit.validate_model(model)
    return convert_to_stored_kind(edit, model.module)


def _serialize_diagnostic(value: object) -> object:
    """Convert a value that JSON cannot hold, so that a tensor or a NumPy scalar does not make saving fail."""
    return value.tolist() if hasattr(value, "tolist") else repr(value)
