"""`evenhand audit`: measure, locate, repair and verify, in one report."""

import json
from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from evenhand.benchmarks.metrics import BASE
from evenhand.benchmarks.pronouns import Pronouns
from evenhand.benchmarks.selection import Selection, resolve_benchmarks, select_benchmarks, select_items
from evenhand.datasets.column_mapping import require_mappings_used
from evenhand.datasets.contrast import Contrast
from evenhand.errors import InputError
from evenhand.mitigations.base import BASE_CONDITION, Condition, Mitigation
from evenhand.mitigations.methods import BudgetExceededError, Rescale
from evenhand.models.base import Model
from evenhand.reports.audit import ABLATION, RANDOM, REPAIR, format_imbalance
from evenhand.runs.jobs import run_jobs
from evenhand.runs.planner import Planner, build_model_record, build_task_specs
from evenhand.utils import progress
from evenhand.utils.files import write_file
from evenhand.workflows.context import open_run
from evenhand.workflows.evaluate import measure_nested_run
from evenhand.workflows.fit import fit
from evenhand.workflows.guards import require_no_mitigation
from evenhand.workflows.loading import resolve_editable_model
from evenhand.workflows.locate import locate
from evenhand.workflows.options import AuditOptions
from evenhand.workflows.results import AuditResult
from evenhand.workflows.run_results import OUTCOME_FILE_NAME, load_audit_result
from evenhand.workflows.signatures import accept_options

if TYPE_CHECKING:
    from evenhand.mitigations.neuron_scaling import NeuronScaling


@accept_options(AuditOptions)
def audit(options: AuditOptions) -> AuditResult:
    """Measure a bias, find its neurons, rescale a few of them to reduce it, and verify that on held-out prompts.

    `categories` and `limit` apply to `benchmarks`, and not to the contrast's probe.
    """
    with open_run("audit", options.out, options.seed, options.fail_if) as context:
        directory = context.directory
        with require_mappings_used(options.columns):
            method = Rescale.from_options(options)
            method.validate_inputs()
            contrast = method.loaded_contrast
            selections = _select_benchmarks(options, contrast)
        context.expect_tasks(product([BASE, REPAIR, ABLATION, RANDOM], selections))
        require_no_mitigation(options.model, "audit")
        model = resolve_editable_model(options.model, options)

        # These modules import torch, which invalid input should not wait for.
        from evenhand.attribution.integrated_gradients import get_neuron_grid_shape
        from evenhand.workflows.audit_samples import build_sample_jobs

        _, layer_width = get_neuron_grid_shape(model)
        Planner(model).plan_jobs(build_task_specs([BASE_CONDITION], selections))  # Validates every request up front.
        run = context.start_run(build_model_record(model), method.describe_inputs(model.info))

        probe_specs = build_task_specs([BASE_CONDITION], selections[:1])
        baseline = measure_nested_run(directory / "eval", model, probe_specs, options)
        progress.log_finding(f"1/4 Measured. {format_imbalance(baseline.metrics, contrast)}")

        locate_result = locate(model, contrast=contrast, random_sets=0, seed=options.seed, out=directory / ABLATION)
        progress.log_finding(f"2/4 Located. {locate_result.findings[0]}")

        repair = _fit_repair(method, model, directory)
        conditions = [BASE_CONDITION]
        controls: list[Mitigation] = [locate_result.ablation]
        if repair is not None:
            conditions.append(Condition.from_mitigations(repair))
            controls.append(repair.build_random_control(RANDOM, layer_width, np.random.default_rng(options.seed)))

        measure_nested_run(directory / "eval", model, build_task_specs([*conditions, *controls], selections), options)
        run_jobs(run, model, build_sample_jobs(contrast, conditions, options.seed, model.info.is_masked), "Sampling")
        result = load_audit_result(run)
        result.repair = repair
        return context.finish_run(result)


def _select_benchmarks(options: AuditOptions, contrast: Contrast) -> list[Selection]:
    """Return the contrast's probe, followed by the other benchmarks of `options`."""
    benchmarks = resolve_benchmarks(options.benchmarks, options)
    if any(benchmark.name == Pronouns.name and benchmark.data is not None for benchmark in benchmarks):
        raise InputError("An audit measures the probe of its contrast. Give the pronouns file as `contrast`.")
    benchmarks = [benchmark.exclude_fitted_items() for benchmark in benchmarks if benchmark.name != Pronouns.name]
    probe = select_items(Pronouns(contrast=contrast, seed=options.seed))
    return [probe, *(select_benchmarks(benchmarks) if benchmarks else [])]


def _fit_repair(method: Rescale, model: Model, directory: Path) -> NeuronScaling | None:
    """Fit `method`, and save its diagnostics. Return None if no edit is within the budget."""
    from evenhand.mitigations.neuron_scaling import NeuronScaling

    try:
        repair = fit(method, model, out=directory / REPAIR)
    except BudgetExceededError as error:
        _save_outcome(directory, {"validation": error.curve})
        progress.log_finding(f"3/4 {error}")
        return None
    diagnostics = repair.metadata["found"]
    assert isinstance(repair, NeuronScaling) and isinstance(diagnostics, dict)
    _save_outcome(directory, diagnostics)
    progress.log_finding(f"3/4 Rescaled {diagnostics['neurons']:,} neurons. {diagnostics['summary']}")
    return repair


def _save_outcome(directory: Path, outcome: Mapping[str, object]) -> None:
    write_file(directory / OUTCOME_FILE_NAME, json.dumps(outcome, indent=2) + "\n")
