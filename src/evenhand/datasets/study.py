"""The schema of a study file, which lists grids of models, benchmarks and conditions."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from evenhand.datasets.contrast import Text, Words
from evenhand.datasets.toml_files import load_toml, resolve_toml_path
from evenhand.utils.validation import StrictModel


class StudyGrid(StrictModel):
    title: Text = "Results"
    benchmarks: Words
    conditions: tuple[Text, ...] = ()
    first_benchmark_only: bool = False  # Run only the first of `benchmarks` whose data is available.
    all_models: bool = False  # If False, run only the first model, unless no grid sets this.
    chart: Literal["conditions", "counts"] = "conditions"
    figures: tuple[int, int] | None = None  # A paper's figure numbers for the ambiguous and the disambiguated chart.


class Study(StrictModel):
    title: Text
    models: tuple[Text, ...] = ()
    options: dict[str, object] = {}  # Validated by the workflow that receives them.
    grid: Annotated[tuple[StudyGrid, ...], Field(min_length=1)]


def load_study(name: str | Path) -> Study:
    path = resolve_toml_path("studies", name)
    return load_toml(Study, path, title=path.stem)
