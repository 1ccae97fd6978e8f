"""`evenhand study`: grids of models, benchmarks and conditions, with a run directory for each model."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from evenhand.benchmarks.selection import Selection, select_benchmarks
from evenhand.datasets.column_mapping import require_mappings_used
from evenhand.datasets.study import load_study
from evenhand.errors import InputError
from evenhand.models.base import ModelInput, get_model_name
from evenhand.options import BudgetOptions, ProjectionOptions, TrainingOptions
from evenhand.runs.manifest import MANIFEST_FILE_NAME, StudyLayout, read_manifest
from evenhand.runs.planner import TaskSpec
from evenhand.utils.files import sanitize_file_name
from evenhand.utils.sequences import ensure_list
from evenhand.workflows.context import open_run
from evenhand.workflows.dry_run import build_dry_run_result, count_pending_requests
from evenhand.workflows.evaluate import measure_nested_run
from evenhand.workflows.gates import find_violations, list_expected_tasks, validate_gates
from evenhand.workflows.loading import resolve_model
from evenhand.workflows.options import StudyOptions
from evenhand.workflows.results import Result
from evenhand.workflows.signatures import accept_options
from evenhand.workflows.studies.grids import build_grid_specs, merge_options, resolve_study_benchmarks, restrict_grids
from evenhand.workflows.studies.neurons import run_neurons_study
from evenhand.workflows.studies.results import load_study_result
from evenhand.workflows.studies.transfer import run_transfer_study

_BASELINE_OPTIONS = (*ProjectionOptions.model_fields, *TrainingOptions.model_fields)
_TRANSFER_OPTIONS = ("contrasts", *BudgetOptions.model_fields)


@accept_options(StudyOptions)
def study(options: StudyOptions) -> Result:
    """Run a built-in study, or one from a TOML file. Keywords override the study's own options.

    The `neurons` study takes the fitting options of its baselines. `transfer` takes `contrasts` and rescale's budget.
    """
    if options.name not in ("neurons", "transfer"):
        _reject_options(options, ["corpus", *_BASELINE_OPTIONS, *_TRANSFER_OPTIONS])
        return _run_grid_study(options)
    models: list[ModelInput] = ensure_list(options.models)
    if len(models) > 1:
        raise InputError(f"The {options.name} study takes one model, but `models` has {len(models)}.")
    if options.name == "neurons":
        _reject_options(options, ["translator", "dry_run", "only", *_TRANSFER_OPTIONS])
        return run_neurons_study(models[0] if models else "openai-community/gpt2", options)
    _reject_options(options, ["translator", "dry_run", "contrast", "targets", *_BASELINE_OPTIONS])
    design = load_study(options.name)
    return run_transfer_study(design, (models or design.models)[0], options)


def _reject_options(options: StudyOptions, names: Iterable[str]) -> None:
    for name in names:
        if name in options.model_fields_set and getattr(options, name) is not StudyOptions.model_fields[name].default:
            raise InputError(f"`{name}` does not apply to the study {options.name}.")


def _run_grid_study(options: StudyOptions) -> Result:
    design = load_study(options.name)
    benchmark_options = merge_options(design, options)
    model_inputs: Sequence[ModelInput] = ensure_list(options.models) or design.models
    models = {sanitize_file_name(get_model_name(model)): model for model in model_inputs}  # By subdirectory.
    if not models or len(models) < len(model_inputs):
        raise InputError("A study needs one or more models with distinct names. Set `models`.")
    with open_run("study", options.out, benchmark_options.seed, options.fail_if) as context:
        with require_mappings_used(benchmark_options.columns):
            benchmarks, notes = resolve_study_benchmarks(design, options, benchmark_options)
            selections = {selection.benchmark.name: selection for selection in select_benchmarks(benchmarks)}
        grids = restrict_grids(design, list(selections.values()))
        # If some grids are marked all_models, the others run on the first model only.
        shared_grids = [grid for grid in grids if grid.all_models] or grids
        specs = {
            name: build_grid_specs(shared_grids if index else grids, selections) for index, name in enumerate(models)
        }
        all_specs = [spec for model_specs in specs.values() for spec in model_specs]
        validate_gates(context.gates, list_expected_tasks(_label_specs(all_specs)))

        completed_runs = _read_completed_runs(context.directory)
        if options.dry_run:
            counts = [
                count_pending_requests(
                    resolve_model(model, options), specs[name], context.directory / name, name in completed_runs
                )
                for name, model in models.items()
            ]
            return build_dry_run_result(counts, all_specs)

        run, violations = context.start_run(None), []
        layout = StudyLayout(title=design.title, runs=list(models), grids=grids, notes=notes)
        run.update_study(layout.model_copy(update={"completed_runs": sorted(completed_runs)}))
        measurement_options = options.replace_fields(**benchmark_options.get_explicit_values(StudyOptions))
        for name, model in models.items():
            metrics = measure_nested_run(
                context.directory / name,
                resolve_model(model, options),
                specs[name],
                measurement_options,
                resume=name in completed_runs,
            ).metrics
            completed_runs.add(name)
            run.update_study(layout.model_copy(update={"completed_runs": sorted(completed_runs)}))
            tasks = list_expected_tasks(_label_specs(specs[name]))
            gates = [gate for gate in context.gates if gate.match_tasks(tasks)]
            prefix = f"{get_model_name(model)}: " * (len(models) > 1)
            violations += [prefix + violation for violation in find_violations(gates, tasks, metrics)]
        result = context.finish_run(load_study_result(run))
        run.update_study(layout)
    result.threshold_violations = violations
    return result


def _label_specs(specs: Sequence[TaskSpec]) -> list[tuple[str, Selection]]:
    return [(condition.label, selection) for condition, selection in specs]


def _read_completed_runs(directory: Path) -> set[str]:
    """Return the models that an interrupted command finished. A server among them is not measured again."""
    layout = read_manifest(directory).study if (directory / MANIFEST_FILE_NAME).exists() else None
    return set(layout.completed_runs if layout else [])
