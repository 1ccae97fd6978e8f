"""The files besides weights that loaders and converters need, and that `save_pretrained` does not write."""

import json
import shutil
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars
from transformers import PreTrainedTokenizerBase
from transformers.dynamic_module_utils import get_relative_imports

from evenhand.errors import get_first_line
from evenhand.models.huggingface.base import HuggingFaceModel

# An allowlist, because a training directory also holds old weights, optimizer state, logs and credentials.
# The tokenizer writes its own chat templates; chat_template.json is a processor's.
_PATTERNS = (
    *("tokenizer.model", "tokenizer.model.v[0-9]", "spiece.model", "sentencepiece*.model"),
    *("*.tiktoken", "tiktoken.model", "tekken.json", "vocab.json", "vocab.txt", "merges.txt"),
    *("added_tokens.json", "special_tokens_map.json", "chat_template.json"),
    *("*processor_config.json", "audio_tokenizer_config.json"),
    *(
        convert_case(stem) + suffix
        for stem in ("license", "licence", "*[-_]license", "copying", "notice", "use_policy")
        for convert_case in (str.lower, str.upper, str.capitalize)
        for suffix in ("", ".txt", ".md", ".pdf")
    ),
    "LICEN[CS]E[-_]*",
)


def get_hub_snapshot(model: HuggingFaceModel, name: str) -> Path | None:
    """Return the cached snapshot that `model` was loaded from if `name` is a hub id, and None for a local path."""
    cache_name = f"models--{name.replace('/', '--')}"
    return next((path for path in model.checkpoint_directories if path.parent.parent.name == cache_name), None)


def download_auxiliary_files(model: HuggingFaceModel) -> Iterator[str]:
    """Add the files to each cached hub snapshot, which has only what loading needed. Yield a note for each failure."""
    for name in dict.fromkeys([model.base_name, model.name]):
        if snapshot := get_hub_snapshot(model, name):
            try:
                with disable_progress_bars():
                    snapshot_download(name, revision=snapshot.name, allow_patterns=[*_list_patterns(model), "*.py"])
            except OSError as error:
                yield (
                    f"Only the cached files of {name} were copied, so its tokenizer.model, processor configuration or "
                    f"licence may be missing. The download failed with: {get_first_line(error)}"
                )


def copy_auxiliary_files(model: HuggingFaceModel, destination: Path) -> None:
    """Copy the files that `destination` lacks. The tokenizer's directory takes precedence, then the adapter's."""
    sources = model.checkpoint_directories[::-1]
    if (tokenizer_name := model.tokenizer.name_or_path) and Path(tokenizer_name).is_dir():
        sources = [Path(tokenizer_name), *sources]
    patterns = _list_patterns(model)
    for source in sources:
        for path in source.iterdir():
            if any(fnmatchcase(path.name, pattern) for pattern in patterns):
                _copy_if_missing(path, destination)
    _restore_added_tokens(model.tokenizer, destination / "tokenizer_config.json")
    _copy_remote_code(sources, destination)


def _list_patterns(model: HuggingFaceModel) -> list[str]:
    return [*_PATTERNS, *model.tokenizer.vocab_files_names.values()]


def _copy_if_missing(path: Path, destination: Path) -> None:
    if path.is_file() and not (destination / path.name).exists():
        shutil.copyfile(path, destination / path.name)


def _restore_added_tokens(tokenizer: PreTrainedTokenizerBase, config_path: Path) -> None:
    """Write `added_tokens_decoder`, which `save_pretrained` omits.

    llama.cpp reads the control tokens of a SentencePiece vocabulary from it. Without it, transformers would also let a
    copied special_tokens_map.json override the saved special tokens.
    """
    added_tokens = {index: token.__getstate__() for index, token in tokenizer.added_tokens_decoder.items()}
    config = {"added_tokens_decoder": added_tokens} | json.loads(config_path.read_bytes())
    config_path.write_text(json.dumps(config, indent=2, ensure_ascii=False) + "\n", "utf-8")


def _copy_remote_code(sources: list[Path], destination: Path) -> None:
    """Copy the modules that an `auto_map` names and those that they import, but no other Python file."""
    module_names: list[str] = []
    for path in destination.glob("*config.json"):
        auto_map = json.loads(path.read_bytes()).get("auto_map") or {}
        for entry in auto_map.values() if isinstance(auto_map, dict) else [auto_map]:
            references = entry if isinstance(entry, list) else [entry]
            module_names += [reference.rpartition(".")[0] for reference in references if reference]
    module_paths = {path.stem: path for source in sources[::-1] for path in source.glob("*.py")}
    while module_names:
        if module_path := module_paths.pop(module_names.pop(), None):
            _copy_if_missing(module_path, destination)
            module_names += get_relative_imports(module_path)
