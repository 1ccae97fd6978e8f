"""`evenhand report`: rebuild a result from stored records, or compare several runs."""

from collections.abc import Callable
from pathlib import Path

from evenhand.errors import InputError
from evenhand.runs.store import Run, lock_directory
from evenhand.workflows.results import Result
from evenhand.workflows.run_results import load_audit_result, load_evaluation_result, load_locate_result
from evenhand.workflows.studies.results import (
    list_evaluation_runs,
    load_neurons_study_result,
    load_study_result,
    load_transfer_study_result,
)

_RESULT_LOADERS: dict[str, Callable[[Run], Result]] = {
    "locate": load_locate_result,
    "eval": load_evaluation_result,
    "score": load_evaluation_result,
    "audit": load_audit_result,
    "study": load_study_result,
    "study neurons": load_neurons_study_result,
    "study transfer": load_transfer_study_result,
}


def report(*directories: str | Path, out: str | Path | None = None) -> Result:
    """Rebuild a run's tables and report from its records, or compare several runs. It loads no model or plug-in.

    Args:
        directories: Run directories. The files of a single run are rewritten in place, unless `out` is set.
        out: The HTML file to write the report to.
    """
    runs = [Run.load(directory) for directory in dict.fromkeys(map(Path, directories))]
    if not runs:
        raise InputError("Name at least one run directory.")
    if out is not None and not _is_report_path(Path(out)):
        raise InputError(f"{out} is neither a new .html file nor an earlier report. Choose another `out`.")
    if len(runs) > 1:
        result = load_evaluation_result(*(model_run for run in runs for model_run in list_evaluation_runs(run)))
    elif load_result := _RESULT_LOADERS.get(runs[0].manifest.kind):
        result = load_result(runs[0])
    else:
        raise InputError(f"{runs[0].directory} has a run of the kind {runs[0].manifest.kind!r}, which has no report.")
    if out is not None:
        result.save_report(out)
    elif len(runs) == 1:
        with lock_directory(runs[0].directory):
            result.write_files(runs[0].directory)
    return result


def _is_report_path(path: Path) -> bool:
    return path.suffix.lower() in (".html", ".htm") and (
        not path.exists() or (path.is_file() and b'name="generator" content="evenhand"' in path.read_bytes())
    )
