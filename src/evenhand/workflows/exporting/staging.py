"""Fill an output directory so that a failed or killed export leaves no loadable checkpoint, and can be repeated.

Files are staged inside the output directory, which may be the working directory, a symbolic link or a mount point and
so cannot be replaced by a rename.
"""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from evenhand.errors import EvenhandError, InputError
from evenhand.runs.store import lock_directory, validate_output_directory
from evenhand.utils.files import PARTIAL_SUFFIX, write_file

_STAGING_NAME = f"export{PARTIAL_SUFFIX}"
_CHECKPOINT_NAME = "checkpoint"
_JOURNAL_NAME = "journal.json"  # Lists the files that are being moved into the output directory.
_CONFIG_FILE_NAMES = ("config.json", "adapter_config.json")
_IGNORED_NAMES = {_STAGING_NAME, ".DS_Store", "Thumbs.db", "lost+found"}


@contextmanager
def stage_directory(output_directory: Path) -> Iterator[Path]:
    """Yield an empty directory, whose files are moved into `output_directory` if the block succeeds."""
    validate_output_directory(output_directory, ".")
    output_directory = output_directory.resolve()  # A symbolic link's target may not exist yet.
    new_directories = [path for path in (output_directory, *output_directory.parents) if not path.exists()]
    staging = output_directory / _STAGING_NAME
    with lock_directory(staging):
        try:
            _roll_back(staging)
            _require_empty(output_directory)
            (staging / _CHECKPOINT_NAME).mkdir()
            yield staging / _CHECKPOINT_NAME
            _require_empty(output_directory)
            _commit_files(staging)
        finally:
            _roll_back(staging)
            shutil.rmtree(staging, ignore_errors=True)  # On Windows and NFS, the open lock file cannot be deleted.
            with suppress(OSError):  # A directory is not empty.
                for path in new_directories:
                    path.rmdir()


@contextmanager
def write_export_files(directory: Path, description: str, model_card: str) -> Iterator[None]:
    """Write `model_card`, and translate any error of the block that writes the other files into EvenhandError."""
    try:
        (directory / "README.md").write_text(model_card, "utf-8")
        yield
    except Exception as error:  # tokenizers reports a full disk as a bare Exception.
        message = " ".join(str(error).split()).rstrip(".")
        raise EvenhandError(f"Cannot write {description}: {message}. Nothing was exported.") from error
    for path in directory.glob("*.safetensors"):  # safetensors creates files that only their owner can read.
        shutil.copymode(directory / "README.md", path)


def _require_empty(directory: Path) -> None:
    if names := sorted({path.name for path in directory.iterdir()} - _IGNORED_NAMES):
        raise InputError(f"{directory} is not a new or empty directory: it holds {names[0]}. Choose another `out`.")


def _commit_files(staging: Path) -> None:
    """Move the staged files into the output directory. The configuration is last, since loaders require it."""
    paths = sorted((staging / _CHECKPOINT_NAME).iterdir(), key=lambda path: path.name in _CONFIG_FILE_NAMES)
    write_file(staging / _JOURNAL_NAME, json.dumps([path.name for path in paths]))
    for path in paths:
        path.rename(staging.parent / path.name)
    (staging / _JOURNAL_NAME).unlink()


def _roll_back(staging: Path) -> None:
    """Delete what an interrupted export wrote, including the files that it had already moved."""
    checkpoint, journal = staging / _CHECKPOINT_NAME, staging / _JOURNAL_NAME
    if journal.exists():
        moved_names = set(json.loads(journal.read_bytes())) - {path.name for path in checkpoint.iterdir()}
        for path in list(staging.parent.iterdir()):
            if path.name in moved_names:
                path.rename(checkpoint / path.name)
        journal.unlink()
    if checkpoint.exists():
        shutil.rmtree(checkpoint)
