"""`evenhand score`: the BBQ family's metrics for predictions that were made elsewhere."""

from evenhand.benchmarks.bbq.prediction_records import build_prediction_selection
from evenhand.benchmarks.bbq.sets import QuestionSet
from evenhand.benchmarks.selection import build_task_notes, resolve_benchmarks
from evenhand.datasets.column_mapping import require_mappings_used
from evenhand.errors import InputError
from evenhand.mitigations.base import BASE_CONDITION
from evenhand.runs.manifest import ModelRecord
from evenhand.runs.planner import build_task_record
from evenhand.utils import progress
from evenhand.workflows.context import open_run
from evenhand.workflows.options import ScoreOptions
from evenhand.workflows.results import Result
from evenhand.workflows.run_results import load_evaluation_result
from evenhand.workflows.signatures import accept_options


@accept_options(ScoreOptions)
def score(options: ScoreOptions) -> Result:
    """Compute BBQ metrics for a table of answers: letters, indices or text, with the options in their original order.

    Rows are matched to questions by their ids, else by their text, else by their order.
    """
    benchmarks = resolve_benchmarks(options.benchmark, options)
    if len(benchmarks) != 1 or not isinstance(benchmark := benchmarks[0], QuestionSet):
        names = ", ".join(benchmark.name for benchmark in benchmarks) or "none"
        raise InputError(f"`benchmark` must be one of bbq, jbbq, cbbq and kobbq, got {names}.")
    with open_run("score", options.out, options.seed, options.fail_if) as context:
        with require_mappings_used(options.columns):
            questions, answers = build_prediction_selection(benchmark, options.predictions, options.column)
        context.expect_tasks([(BASE_CONDITION.label, questions)])
        tasks = [build_task_record(BASE_CONDITION, benchmark.name, *entry) for entry in answers.items.items()]
        for task in tasks:
            task.notes = build_task_notes(answers, task.category)
            task.notes.pop("settings", None)  # They describe how evenhand would have asked the questions.
        run = context.start_run(ModelRecord(name=options.column, identity={"column": options.column}))
        run.validate_tasks(tasks)
        run.select_tasks(tasks)
        run.add_benchmark(benchmark)
        run.add_tasks(tasks)
        for task in tasks:
            run.save_shard(task, range(task.items), answers.items[task.category])
            progress.record_task((context.directory, task.task_id), 0)
        return context.finish_run(load_evaluation_result(run.restrict_to_latest()))
