"""Parse one command's arguments, call its workflow, and print the result."""

import shlex
from argparse import ArgumentParser
from collections.abc import Mapping, Sequence
from pathlib import Path

import evenhand
from evenhand.cli.flags import add_arguments, convert_to_keywords, format_flags
from evenhand.options import ContrastOptions, LocalModelOptions
from evenhand.utils.files import sanitize_file_name
from evenhand.utils.progress import count_tasks, show_progress
from evenhand.utils.validation import StrictModel
from evenhand.workflows import options

_THRESHOLD_VIOLATED = 3
_OPTIONS_CLASSES: dict[str, type[StrictModel]] = {
    "audit": options.AuditOptions,
    "eval": options.EvaluateOptions,
    "locate": options.LocateOptions,
    "fit": options.FitOptions,
    "export": options.ExportOptions,
    "score": options.ScoreOptions,
    "study": options.StudyOptions,
}


def run_command(command: str, parser: ArgumentParser, arguments: Sequence[str]) -> int:
    """Return the exit code of `command`. `parser` has its description, and no arguments yet."""
    if command == "data":
        from evenhand.cli.data import run_data_command

        return run_data_command(parser, arguments)
    if command == "report":
        return _run_report_command(parser, arguments)
    add_arguments(parser, _OPTIONS_CLASSES[command])
    keywords = convert_to_keywords(vars(parser.parse_intermixed_args(arguments)), _OPTIONS_CLASSES[command])
    keywords.setdefault("out", _get_default_directory(command, keywords))

    from evenhand.cli import output

    with show_progress(), count_tasks() as reused_fractions:
        result = getattr(evenhand, "evaluate" if command == "eval" else command)(**keywords)
    if command == "export":
        output.print_export_result(result)
    elif command == "fit":
        output.print_fit_result(result, reused_fractions.values())
        output.print_line(f"Measure it: {_format_eval_command(keywords)}")
    else:
        output.print_result(result, reused_fractions.values())
        return _THRESHOLD_VIOLATED if result.threshold_violations else 0
    return 0


def _run_report_command(parser: ArgumentParser, arguments: Sequence[str]) -> int:
    parser.add_argument("directories", nargs="+", type=Path, metavar="DIR", help="Run directories.")
    parser.add_argument(
        "--out",
        "-o",
        type=Path,
        metavar="FILE",
        help="HTML file to write. Default: report.html in the run directory, or comparison.html for several runs.",
    )
    namespace = parser.parse_intermixed_args(arguments)
    report_path = namespace.out or (Path("comparison.html") if len(namespace.directories) > 1 else None)

    from evenhand.cli.output import print_result

    with count_tasks() as reused_fractions:
        result = evenhand.report(*namespace.directories, out=report_path)
    print_result(result, reused_fractions.values(), report_path)
    return 0


def _get_default_directory(command: str, keywords: Mapping[str, object]) -> Path:
    if command == "study":
        subject = Path(str(keywords["name"])).stem
    elif command == "score":
        column = keywords.get("column", options.ScoreOptions.model_fields["column"].default)
        subject = Path(f"{Path(str(keywords['predictions'])).stem}-{column}").name
    else:
        subject = Path(str(keywords["model"])).name
    prefix = sanitize_file_name(str(keywords.get("method", command)))
    return Path("runs") / f"{prefix}-{sanitize_file_name(subject)}"


def _format_eval_command(fit_keywords: Mapping[str, object]) -> str:
    """Return the command that measures a fit with the same model and contrast."""
    names = [*ContrastOptions.model_fields, *LocalModelOptions.model_fields]
    flags = format_flags({name: fit_keywords[name] for name in names if name in fit_keywords})
    command = ["evenhand", "eval", fit_keywords["model"], "-b", "pronouns", "--with", fit_keywords["out"]]
    return f"{shlex.join(map(str, command))} {flags}".rstrip()
