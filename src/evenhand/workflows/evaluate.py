"""`evenhand eval`: benchmarks under conditions."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

from evenhand.benchmarks.selection import resolve_benchmarks, select_benchmarks
from evenhand.datasets.column_mapping import require_mappings_used
from evenhand.mitigations.prompts.translation import Translator
from evenhand.models.base import Model, get_model_name
from evenhand.options import ModelOptions
from evenhand.runs.jobs import run_jobs
from evenhand.runs.manifest import SkippedTask
from evenhand.runs.planner import Planner, TaskSpec, build_model_record, build_task_specs
from evenhand.utils.validation import StrictModel
from evenhand.workflows.conditions import load_conditions
from evenhand.workflows.context import RunContext, open_run
from evenhand.workflows.dry_run import build_dry_run_result, count_pending_requests
from evenhand.workflows.loading import resolve_model
from evenhand.workflows.options import EvaluateOptions, MeasurementOptions
from evenhand.workflows.prompt_files import save_prompt_files
from evenhand.workflows.results import Result
from evenhand.workflows.run_results import load_evaluation_result
from evenhand.workflows.signatures import accept_options

_MODEL_SPECIFIC_OPTIONS = ("revision", "ffn", "tokenizer", "ray", "workers")


@accept_options(EvaluateOptions)
def evaluate(options: EvaluateOptions) -> Result:
    """Measure a model on benchmarks, unchanged and under each condition.

    `benchmarks` takes names, `Benchmark` objects, and mappings such as `{"crows": frame}`. `conditions` takes names,
    directories and `Mitigation` objects. The result covers this call only, even if `out` holds earlier tasks.
    """
    with open_run("eval", options.out, options.seed, options.fail_if) as context:
        with require_mappings_used(options.columns):
            benchmarks = resolve_benchmarks(options.benchmarks, options)
            conditions = load_conditions(options.conditions)
            if any(condition.uses_contrast_prompts for condition in conditions):
                benchmarks = [benchmark.exclude_fitted_items() for benchmark in benchmarks]
            specs = build_task_specs(conditions, select_benchmarks(benchmarks))
        context.expect_tasks((condition.label, selection) for condition, selection in specs)
        model = resolve_model(options.model, options)
        if options.dry_run:
            return build_dry_run_result([count_pending_requests(model, specs, context.directory)], specs)
        return context.finish_run(_measure_tasks(context, model, specs, options))


def measure_nested_run(
    directory: Path, model: Model, specs: Sequence[TaskSpec], options: StrictModel, resume: bool = False
) -> Result:
    """Measure `specs` in a subdirectory of an audit or a study. With `resume`, a server's finished tasks are reused."""
    measurement_options = MeasurementOptions.from_options(options)
    with open_run("eval", directory, measurement_options.seed) as context:
        return _measure_tasks(context, model, specs, measurement_options, resume)


def _measure_tasks(
    context: RunContext, model: Model, specs: Sequence[TaskSpec], options: MeasurementOptions, resume: bool = False
) -> Result:
    model.reset_state()
    planner = Planner(model)
    # This plan has English examples in place of translations, so that an invalid run writes and translates nothing.
    jobs = planner.plan_jobs(specs)
    planner.require_every_condition(jobs)
    run = context.start_run(build_model_record(model))
    run.validate_tasks([job.task_record for job in jobs], resume)
    if translated_conditions := {job.task_record.condition for job in jobs if job.task_record.corrections}:
        jobs = [job for job in jobs if job.task_record.condition not in translated_conditions]
        translator = _build_translator(model, options, context.directory / "translations")
        jobs += planner.plan_jobs(specs, translator, only=translated_conditions)
    skipped_tasks = [SkippedTask(title=task_id, reason=reason) for task_id, reason in planner.skip_reasons.items()]
    run.select_tasks([job.task_record for job in jobs], skipped_tasks)
    run_jobs(run, model, jobs, "Scoring")
    save_prompt_files(context.directory, jobs)
    return load_evaluation_result(run.restrict_to_latest())


def _build_translator(model: Model, options: MeasurementOptions, cache_directory: Path) -> Translator:
    """A translator that is given by name runs on the device or the server of `model`."""
    translator = model if options.translator is None else options.translator
    values = options.get_explicit_values(ModelOptions) if isinstance(translator, str | Path) else {}
    model_options = ModelOptions.model_validate(
        {name: values[name] for name in values.keys() - _MODEL_SPECIFIC_OPTIONS}
    )
    max_tokens = options.max_tokens if "max_tokens" in options.model_fields_set else None
    load_translator = cache(lambda: resolve_model(translator, model_options))
    return Translator(get_model_name(translator), load_translator, cache_directory, max_tokens, options.seed)
