"""`evenhand study neurons`: the paper of Wadami and Shimada in one command."""

from itertools import product

import numpy as np

from evenhand.benchmarks.metrics import BASE
from evenhand.benchmarks.perplexity import Perplexity
from evenhand.benchmarks.selection import Selection, resolve_benchmarks, select_benchmarks
from evenhand.datasets.column_mapping import require_mappings_used
from evenhand.datasets.corpus import Corpus
from evenhand.errors import InputError
from evenhand.mitigations.base import BASE_CONDITION, Mitigation
from evenhand.models.base import ModelInput
from evenhand.runs.executors import get_executor
from evenhand.runs.planner import build_model_record, build_task_specs
from evenhand.workflows.conditions import load_mitigation
from evenhand.workflows.context import open_run
from evenhand.workflows.evaluate import measure_nested_run
from evenhand.workflows.fit import fit, resolve_fit_method
from evenhand.workflows.loading import resolve_model
from evenhand.workflows.locate import locate
from evenhand.workflows.options import StudyOptions
from evenhand.workflows.results import Result
from evenhand.workflows.studies.results import load_neurons_study_result

_BENCHMARKS = ("stereoset", "crows", "pronouns", "perplexity")
_BASELINES = ("inlp", "sentence-debias", "leace", "cda", "dropout")
_CONTROLS = ("random1", "random2", "random3")
_DEFAULT_PASSAGE_COUNT = 8  # About 20,000 tokens of perplexity for each of eleven conditions.


def run_neurons_study(model_input: ModelInput, options: StudyOptions) -> Result:
    if set(options.category_names) - {"gender"}:
        raise InputError(f"The neurons study covers the category gender only, got `categories={options.categories!r}`.")
    with open_run("study neurons", options.out, options.seed, options.fail_if) as context:
        with require_mappings_used(options.columns):
            corpus = Corpus.from_source(options.corpus, options.encoding, options.columns)
            methods = [resolve_fit_method(name, options.replace_fields(corpus=corpus)) for name in _BASELINES]
            selections = _select_benchmarks(options)
        context.expect_tasks(product([BASE, "ablation", "self-debias", *_BASELINES, *_CONTROLS], selections))
        model, self_debias = resolve_model(model_input, options), load_mitigation("self-debias")
        get_executor(model).call_with_model(self_debias.validate_model)

        run = context.start_run(build_model_record(model))
        locate_result = locate(model, recipe="paper", seed=options.seed, out=context.directory / "ablation")
        ablation = locate_result.ablation
        conditions: list[Mitigation] = [BASE_CONDITION, ablation, self_debias]
        conditions += [fit(method, model, out=context.directory / method.name) for method in methods]
        conditions += [
            ablation.build_random_control(
                name, locate_result.layer_width, np.random.default_rng([options.seed, number])
            )
            for number, name in enumerate(_CONTROLS, 1)
        ]
        measure_nested_run(context.directory / "eval", model, build_task_specs(conditions, selections), options)
        run.write_manifest()
        return context.finish_run(load_neurons_study_result(run))


def _select_benchmarks(options: StudyOptions) -> list[Selection]:
    options = options.replace_fields(categories="gender")
    benchmarks = {
        benchmark.name: benchmark
        for inputs in (_BENCHMARKS, options.benchmarks)
        for benchmark in resolve_benchmarks(inputs, options)
    }
    limit = options.limit or _DEFAULT_PASSAGE_COUNT
    perplexity = benchmarks.pop(Perplexity.name).replace_fields(limit=limit, categories=())
    return select_benchmarks(list(benchmarks.values())) + select_benchmarks([perplexity])
