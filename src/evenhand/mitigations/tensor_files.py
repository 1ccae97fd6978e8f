"""Write tensors atomically, and load the checkpoint of a fit."""

from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from evenhand.errors import get_first_line
from evenhand.utils import progress
from evenhand.utils.files import write_atomically

CHECKPOINT_FILE_NAME = "checkpoint.safetensors"


def save_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    with write_atomically(path) as temporary_path:
        try:
            save_file(dict(tensors), temporary_path)
        except SafetensorError as error:  # safetensors reports a full disk with this type.
            raise OSError(f"Cannot write {path}: {get_first_line(error)}") from error


def load_checkpoint(path: Path) -> dict[str, Tensor]:
    """Return the checkpoint's tensors, or an empty dict if the file is missing or corrupt."""
    if not path.exists():
        return {}
    try:
        tensors = load_file(path)
    except SafetensorError:
        progress.log_finding(f"The checkpoint {path} is truncated or corrupt, so the fit starts from the beginning.")
        return {}
    progress.log_finding(f"Resuming the unfinished fit from {path}.")
    return tensors
