"""From a study's grids to its benchmarks and task specifications."""

from collections.abc import Mapping, Sequence

from evenhand.benchmarks.base import Benchmark
from evenhand.benchmarks.selection import Selection, resolve_benchmarks
from evenhand.datasets.catalog import load_catalog
from evenhand.datasets.study import Study, StudyGrid
from evenhand.errors import InputError
from evenhand.runs.planner import TaskSpec
from evenhand.utils.sequences import ensure_list
from evenhand.utils.validation import StrictModel, validate_fields
from evenhand.workflows.conditions import load_conditions
from evenhand.workflows.options import StudyFileOptions, StudyOptions


def merge_options(design: Study, options: StudyOptions) -> StudyFileOptions:
    """Return the study file's options, overridden by the caller's."""
    file_options = validate_fields(StudyFileOptions, design.options, f"{options.name}: options")
    return file_options.replace_fields(**options.get_explicit_values(StudyFileOptions))


def resolve_study_benchmarks(
    design: Study, options: StudyOptions, benchmark_options: StrictModel
) -> tuple[list[Benchmark], list[str]]:
    """Return the benchmarks to run, and a note for each one whose data is gated and absent."""
    specifications = list(dict.fromkeys(name for grid in design.grid for name in grid.benchmarks))
    benchmarks = {benchmark.name: benchmark for benchmark in resolve_benchmarks(specifications, benchmark_options)}
    overrides = {benchmark.name: benchmark for benchmark in resolve_benchmarks(options.benchmarks, benchmark_options)}
    only: list[str] = ensure_list(options.only)
    if unknown_names := {*overrides, *only} - benchmarks.keys():
        raise InputError(f"This study has no benchmark {min(unknown_names)}. It has: {', '.join(benchmarks)}.")
    benchmarks |= {name: override for name, override in overrides.items() if override.data is not None}
    if only:
        return [benchmark for name, benchmark in benchmarks.items() if name in only], []
    notes = []
    for name, entry in load_catalog().items():
        if name in benchmarks and benchmarks[name].data is None and not (entry.files or entry.get_path("").is_dir()):
            del benchmarks[name]
            notes.append(
                f"{entry.title} was not run, because its data is available only on application to its authors."
            )
    return list(benchmarks.values()), notes


def restrict_grids(design: Study, selections: Sequence[Selection]) -> list[StudyGrid]:
    """Return the grids that have one of `selections`, each with the bare names of those benchmarks."""
    available_names, grids = {selection.benchmark.name for selection in selections}, []
    for grid in design.grid:
        benchmarks = resolve_benchmarks(grid.benchmarks, StrictModel())
        if names := tuple(benchmark.name for benchmark in benchmarks if benchmark.name in available_names):
            grids.append(grid.replace_fields(benchmarks=names[:1] if grid.first_benchmark_only else names))
    return grids


def build_grid_specs(grids: Sequence[StudyGrid], selections: Mapping[str, Selection]) -> list[TaskSpec]:
    """Return each distinct pair of a condition and a benchmark in `grids`."""
    specs = {
        (condition.label, name): TaskSpec(condition, selections[name])
        for grid in grids
        for condition in load_conditions(grid.conditions)
        for name in grid.benchmarks
    }
    return list(specs.values())
