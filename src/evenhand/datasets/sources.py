"""The source of a table: a path, or a DataFrame. `--help` imports this module, so it imports pandas lazily."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from evenhand.errors import InputError

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False)
class FrameSource:
    """A DataFrame with the members of `Path` that readers use. It compares by identity."""

    frame: pd.DataFrame
    name: ClassVar[str] = "DataFrame"
    stem: ClassVar[str] = "dataframe"
    suffix: ClassVar[str] = ""

    def __str__(self) -> str:
        return self.name

    def is_dir(self) -> bool:
        return False


type TableSource = Path | FrameSource
type TableInput = str | os.PathLike[str] | pd.DataFrame | FrameSource


def to_source(value: TableInput) -> TableSource:
    """Convert a user's argument to a source. A DataFrame is copied, so later changes do not affect the result."""
    import pandas as pd

    match value:
        case FrameSource():
            return value
        case pd.DataFrame():
            return FrameSource(value.copy())
        case str() | os.PathLike():
            return Path(value).expanduser()
    raise InputError(f"Expected a path or a pandas DataFrame, got {type(value).__name__}.")
