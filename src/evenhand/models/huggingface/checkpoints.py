"""Location and integrity of a checkpoint's files."""

import json
from pathlib import Path

from huggingface_hub import try_to_load_from_cache
from safetensors import SafetensorError, safe_open

from evenhand.errors import InputError, get_first_line

_CONFIG_FILE_NAMES = ("config.json", "adapter_config.json")


def require_checkpoint(name: str) -> None:
    """Raise InputError if `name` is a path that holds neither a model nor an adapter."""
    path = Path(name)
    is_path = path.exists() or path.is_absolute() or name.startswith(".")
    if is_path and not any((path / file_name).is_file() for file_name in _CONFIG_FILE_NAMES):
        checkpoints = [
            match.parent for file_name in _CONFIG_FILE_NAMES for match in path.glob(f"checkpoint-*/{file_name}")
        ]
        latest = max(checkpoints, key=lambda directory: (len(directory.name), directory.name), default=None)
        suggestion = (
            f"one of its checkpoints, such as {latest}" if latest else "a hub id, or a directory from save_pretrained()"
        )
        raise InputError(f"{name} is not a directory with a config.json. Pass {suggestion}.")


def find_directory(name: str, revision: str | None) -> Path | None:
    """Return the local directory, or the cached hub snapshot, of a model or an adapter."""
    if name and Path(name).is_dir():
        return Path(name).resolve()
    for file_name in _CONFIG_FILE_NAMES:
        try:
            if isinstance(cached_path := try_to_load_from_cache(name, file_name, revision=revision), str):
                return Path(cached_path).parent
        except ValueError:  # `name` is not a valid hub id.
            break
    return None


def require_intact_files(directory: Path | None, patterns: tuple[str, ...]) -> None:
    """Raise if a JSON, safetensors or SentencePiece file that matches one of `patterns` cannot be parsed."""
    for path in sorted(path for pattern in patterns for path in directory.glob(pattern)) if directory else []:
        try:
            _parse_file(path)
        except (OSError, RuntimeError, SafetensorError, ValueError) as error:
            raise InputError(
                f"{path} is truncated or damaged ({get_first_line(error).rstrip('.')}). "
                "Download or save it again; in a Git clone, run git lfs pull."
            ) from error


def _parse_file(path: Path) -> None:
    if path.suffix == ".json":
        json.loads(path.read_bytes())
    elif path.suffix == ".safetensors":
        safe_open(path, "pt")
    else:
        from sentencepiece import SentencePieceProcessor

        SentencePieceProcessor(model_file=str(path))
