"""`evenhand study transfer`: whether neurons that are edited for one language change the bias in the others."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path

import numpy as np

from evenhand.benchmarks.metrics import BASE
from evenhand.benchmarks.pronouns import Pronouns
from evenhand.benchmarks.selection import select_benchmarks, select_items
from evenhand.datasets.column_mapping import require_mappings_used
from evenhand.datasets.contrast import Contrast
from evenhand.datasets.study import Study
from evenhand.errors import InputError
from evenhand.mitigations.base import BASE_CONDITION, Condition, Mitigation
from evenhand.mitigations.methods import BudgetExceededError, Rescale
from evenhand.models.base import Model, ModelInput
from evenhand.models.loading import require_editable_model
from evenhand.options import ContrastInput
from evenhand.reports.audit import ABLATION, RANDOM, REPAIR
from evenhand.runs.executors import get_executor
from evenhand.runs.manifest import StudyLayout
from evenhand.runs.planner import Planner, build_model_record, build_task_specs
from evenhand.utils import progress
from evenhand.utils.files import sanitize_file_name
from evenhand.utils.sequences import ensure_list
from evenhand.workflows.conditions import load_mitigation
from evenhand.workflows.context import open_run
from evenhand.workflows.evaluate import measure_nested_run
from evenhand.workflows.fit import fit
from evenhand.workflows.gates import list_expected_tasks, validate_gates
from evenhand.workflows.loading import resolve_model
from evenhand.workflows.locate import locate
from evenhand.workflows.options import StudyOptions
from evenhand.workflows.results import Result
from evenhand.workflows.studies.grids import merge_options, resolve_study_benchmarks, restrict_grids
from evenhand.workflows.studies.results import load_transfer_study_result

_DEFAULT_CONTRASTS = ("gender", "gender-ja", "gender-zh", "gender-ko")
_EDIT_NAMES = (ABLATION, RANDOM, REPAIR)


def run_transfer_study(design: Study, model_input: ModelInput, options: StudyOptions) -> Result:
    inputs: list[ContrastInput] = ensure_list(options.contrasts) or list(_DEFAULT_CONTRASTS)
    probe_benchmarks = [Pronouns(contrast=contrast, seed=options.seed) for contrast in inputs]
    contrasts = {probe.loaded_contrast.name: probe.loaded_contrast for probe in probe_benchmarks}
    if len(contrasts) < max(2, len(inputs)) or any(name != sanitize_file_name(name) for name in contrasts):
        raise InputError("The transfer study needs two or more `contrasts`, with distinct names of one word.")
    probes = [select_items(benchmark) for benchmark in probe_benchmarks]
    probe_tasks = list(product([BASE, *(f"{edit}-{name}" for name in contrasts for edit in _EDIT_NAMES)], probes))
    grid_labels = {
        condition: _label_condition(condition, next(iter(contrasts))) for condition in design.grid[0].conditions
    }

    with open_run("study transfer", options.out, options.seed, options.fail_if) as context:
        with require_mappings_used(options.columns):
            method = Rescale.from_options(options)
            method.validate_inputs()
            benchmarks, notes = resolve_study_benchmarks(design, options, merge_options(design, options))
            # The user's files are validated before the model loads. Published data is fetched for chat models only.
            user_selections = {
                benchmark.name: select_items(benchmark) for benchmark in benchmarks if benchmark.data is not None
            }
        probe_gates = [gate for gate in context.gates if gate.metric_name in Pronouns.metrics]
        validate_gates(probe_gates, list_expected_tasks(probe_tasks))

        model = resolve_model(model_input, options)
        if not get_executor(model).call_with_model(_has_chat_template):
            benchmarks, notes = [], []
        questions = [
            user_selections.get(benchmark.name) or select_benchmarks([benchmark])[0] for benchmark in benchmarks
        ]
        Planner(model).plan_jobs(build_task_specs([BASE_CONDITION], probes + questions))  # Validates every request.
        context.expect_tasks([*probe_tasks, *product([BASE, *grid_labels.values()], questions)])

        run = context.start_run(build_model_record(model), {"contrasts": list(contrasts)})
        edits = [_build_edits(model, contrast, method, context.directory) for contrast in contrasts.values()]
        conditions = _build_grid_conditions(list(grid_labels), edits[0])
        specs = build_task_specs([BASE_CONDITION, *(edit for by_name in edits for edit in by_name.values())], probes)
        specs += build_task_specs([BASE_CONDITION, *conditions], questions)
        measure_nested_run(context.directory / "eval", model, specs, options)

        labels = tuple(condition.label for condition in conditions)
        grids = [grid.replace_fields(conditions=labels) for grid in restrict_grids(design, questions)]
        run.update_study(StudyLayout(grids=grids, notes=notes))
        return context.finish_run(load_transfer_study_result(run))


def _has_chat_template(model: Model) -> bool:
    return require_editable_model(model).has_chat_template


def _build_edits(model: Model, contrast: Contrast, method: Rescale, directory: Path) -> dict[str, Mitigation]:
    """Return the ablation for `contrast`, its random control, and the rescale edit if one is within the budget."""
    output_directory = directory / f"{ABLATION}-{contrast.name}"
    result = locate(model, contrast=contrast, random_sets=0, seed=method.seed, out=output_directory)
    progress.log_finding(f"{contrast.name}: {result.findings[0]}")
    rng = np.random.default_rng(method.seed)
    control = result.ablation.build_random_control(f"{RANDOM}-{contrast.name}", result.layer_width, rng)
    edits: dict[str, Mitigation] = {ABLATION: result.ablation, RANDOM: control}
    with suppress(BudgetExceededError):  # The report names the contrasts that have no edit.
        edits[REPAIR] = fit(
            method.replace_fields(contrast=contrast), model, out=directory / f"{REPAIR}-{contrast.name}"
        )
    return edits


def _label_condition(specification: str, contrast_name: str) -> str:
    """Return the label of a grid's condition, such as `rescale-gender+instruct-eng` for `rescale+instruct-eng`."""
    return "+".join(f"{name}-{contrast_name}" if name in _EDIT_NAMES else name for name in specification.split("+"))


def _build_grid_conditions(specifications: Sequence[str], edits: Mapping[str, Mitigation]) -> list[Condition]:
    """Return the grid's conditions, except those that need a rescale edit which `edits` lacks."""
    return [
        Condition.from_mitigations(*(edits.get(name) or load_mitigation(name) for name in names))
        for names in (specification.split("+") for specification in specifications)
        if REPAIR in edits or REPAIR not in names
    ]
