"""Locate and load TOML files. Built-in resources and users' files have the same format."""

import tomllib
import unicodedata
from pathlib import Path

from pydantic import BaseModel

from evenhand.datasets.limits import MAX_NESTING_DEPTH, is_too_deep
from evenhand.datasets.text import read_text
from evenhand.errors import InputError
from evenhand.utils.validation import validate_fields

RESOURCES_DIRECTORY = Path(__file__).parent / "resources"


def list_builtin_files(kind: str) -> dict[str, Path]:
    """Return the TOML files in the resource directory `kind`, by name."""
    return {path.stem: path for path in sorted((RESOURCES_DIRECTORY / kind).glob("*.toml"))}


def resolve_toml_path(kind: str, name: str | Path) -> Path:
    """Return the built-in file called `name`, or else `name` as a path."""
    builtin_files = list_builtin_files(kind)
    path = builtin_files.get(str(name), Path(name))
    if not path.is_file():
        raise InputError(f"{name} is neither a file nor one of the built-in {kind}: {', '.join(builtin_files)}.")
    return path


def load_toml[T: BaseModel](schema: type[T], path: Path, **defaults: object) -> T:
    text = unicodedata.normalize("NFC", read_text(path)).replace("\xa0", " ")  # Table cells are normalized likewise.
    try:
        values = tomllib.loads(text)
        if is_too_deep(values):
            raise RecursionError
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None
    except RecursionError:
        raise InputError(f"{path}: TOML is nested more than {MAX_NESTING_DEPTH} levels deep.") from None
    return validate_fields(schema, defaults | values, path)
