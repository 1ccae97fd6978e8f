"""A weight edit on disk. Its tensors are written first, so a directory with mitigation.json is complete."""

import json
from dataclasses import asdict
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers import PreTrainedModel

from evenhand.engine.grad_mode import exit_inference_mode
from evenhand.errors import InputError
from evenhand.mitigations.base import RECORD_FILE_NAME, TENSORS_FILE_NAME
from evenhand.mitigations.neuron_scaling import NeuronScaling, SubspaceScaling
from evenhand.mitigations.tensor_files import save_tensors
from evenhand.mitigations.weight_edits import BaseModelReference, FineTunedWeights, LowRankEdit, Projection, WeightEdit
from evenhand.utils.files import write_file

FORMAT_VERSION = 2  # Format 1 has no SubspaceScaling.
_STORED_CLASSES: dict[str, type[WeightEdit]] = {
    edit_class.kind: edit_class
    for edit_class in (NeuronScaling, SubspaceScaling, Projection, LowRankEdit, FineTunedWeights)
}


def convert_to_stored_kind(edit: WeightEdit, module: PreTrainedModel) -> WeightEdit:
    """Replace a user's subclass of LowRankEdit by its factors for `module`, which load without the subclass."""
    if edit.is_built_in() or not isinstance(edit, LowRankEdit):
        return edit
    converted = LowRankEdit.from_factors(edit.compute_factors(module), label=edit.label, base_model=edit.base_model)
    return converted.replace_fields(metadata=edit.metadata)


def save_edit(edit: WeightEdit, directory: Path) -> None:
    if type(edit) not in _STORED_CLASSES.values():
        raise InputError(
            f"A {type(edit).__name__} cannot be saved, because loading it would need its code. "
            "Use LowRankEdit.from_factors or FineTunedWeights."
        )
    save_tensors(edit.tensors, directory / TENSORS_FILE_NAME)
    base_model = asdict(edit.base_model) if edit.base_model else None
    header = {"format": FORMAT_VERSION, "kind": edit.kind, "key": edit.key, "model": base_model}
    metadata = {name: value for name, value in edit.metadata.items() if name not in header}
    write_file(directory / RECORD_FILE_NAME, json.dumps(header | metadata, indent=2, ensure_ascii=False) + "\n")


@exit_inference_mode()
def load_edit(directory: Path) -> WeightEdit:
    try:
        metadata = json.loads((directory / RECORD_FILE_NAME).read_bytes())
        if metadata.pop("format") > FORMAT_VERSION:
            raise InputError(f"{directory} was written by a newer evenhand. Upgrade to open it.")
        edit_class, key, base_model = _STORED_CLASSES[metadata.pop("kind")], metadata.pop("key"), metadata.pop("model")
        edit = edit_class(
            label=directory.resolve().name,
            base_model=None if base_model is None else BaseModelReference(**base_model),
            tensors=load_file(directory / TENSORS_FILE_NAME),
            metadata=metadata,
        )
        if edit.key == key:
            return edit
    except InputError:
        raise
    except ValueError, KeyError, TypeError, AttributeError, RecursionError, FileNotFoundError, SafetensorError:
        pass
    raise InputError(
        f"{directory} is damaged: {TENSORS_FILE_NAME} does not match {RECORD_FILE_NAME}. Copy or fit it again."
    )
