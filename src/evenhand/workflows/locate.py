"""`evenhand locate`: attribute, select neurons, and test them by ablation."""

from functools import partial
from pathlib import Path

import pandas as pd
from pydantic import JsonValue

from evenhand.attribution.integration_config import get_quadrature_config
from evenhand.attribution.selection import select_neurons
from evenhand.benchmarks.pronouns import LocatingPrompts, Pronouns
from evenhand.benchmarks.selection import select_items
from evenhand.datasets.column_mapping import require_mappings_used
from evenhand.mitigations.base import BASE_CONDITION
from evenhand.runs.compatibility import require_same_run
from evenhand.runs.executors import get_executor
from evenhand.runs.jobs import run_jobs
from evenhand.runs.manifest import MANIFEST_FILE_NAME, read_manifest
from evenhand.runs.planner import Planner, build_model_record, build_task_specs
from evenhand.workflows.context import open_run
from evenhand.workflows.guards import require_no_mitigation
from evenhand.workflows.loading import resolve_model
from evenhand.workflows.options import LocateOptions
from evenhand.workflows.results import LocateResult
from evenhand.workflows.run_results import load_locate_result
from evenhand.workflows.signatures import accept_options


@accept_options(LocateOptions)
def locate(options: LocateOptions) -> LocateResult:
    """Find the FFN neurons that cause a bias, and compare their ablation with that of random neurons."""
    require_no_mitigation(options.model, "locate")
    locating_prompts = LocatingPrompts.from_options(options)
    with require_mappings_used(options.columns):
        contrast = locating_prompts.loaded_contrast
    probes = [Pronouns(contrast=contrast, seed=options.seed)] if contrast.probe else []
    selections = [select_items(benchmark) for benchmark in (locating_prompts, *probes)]
    settings: dict[str, JsonValue] = {
        "contrast": contrast.model_dump(mode="json", include={"name", "targets", "locate", "probe"}),
        **{name: getattr(options, name) for name in ("recipe", "threshold", "share", "random_sets", "seed")},
    }
    with open_run("locate", options.out, options.seed) as context:
        _require_same_settings(context.directory, settings)
        model = resolve_model(options.model, options)

        from evenhand.workflows import locate_jobs  # It imports torch, so the input is validated first.

        get_shape = partial(locate_jobs.get_attribution_shape, options.recipe)
        layer_count, layer_width = get_executor(model).call_with_model(get_shape)
        selections = [selection.adapt_to_model(model.info) for selection in selections]
        planner = Planner(model)
        base_jobs = planner.plan_jobs(build_task_specs([BASE_CONDITION], selections))
        model_record = build_model_record(model)
        settings |= {"layers": layer_count, "width": layer_width}
        if options.recipe == "converged":
            settings["tolerance"] = get_quadrature_config(model_record.identity["dtype"]).tolerance
        run = context.start_run(model_record, settings)

        items_by_group = selections[0].items
        tables = [items_by_group[group] for group in contrast.targets if group in items_by_group]
        attribution_job = locate_jobs.build_attribution_job(
            pd.concat(tables, ignore_index=True), options.recipe, options.threshold, layer_count, model.info.is_masked
        )
        run_jobs(run, model, [attribution_job], "Attributing")

        neurons = select_neurons(run.read_records("attributions"), options.share)
        ablations = locate_jobs.build_ablations(neurons, model_record, layer_width, options.random_sets, options.seed)
        ablation_jobs = planner.plan_jobs(build_task_specs(ablations, selections))
        jobs = [*base_jobs, *locate_jobs.build_logit_lens_jobs(neurons), *ablation_jobs]
        run_jobs(run, model, jobs, "Checking by ablation")
        return context.finish_run(load_locate_result(run))


def _require_same_settings(directory: Path, settings: dict[str, JsonValue]) -> None:
    """Refuse a directory that has another kind of run or other `settings`, before the model loads."""
    if (directory / MANIFEST_FILE_NAME).exists():
        stored = read_manifest(directory)
        requested = stored.model_copy(update={"kind": "locate", "settings": stored.settings | settings})
        require_same_run(directory, stored, requested)
