"""The `evenhand` command. A command's options and libraries are imported only when it is chosen."""

import argparse
import atexit
import gc
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import evenhand
from evenhand.errors import EvenhandError, InputError

_FAILURE, _INVALID_INPUT, _INTERRUPTED = 1, 2, 130
_COMMAND_SUMMARIES = {
    "audit": "Measure a bias, find its neurons, repair the model and verify the repair. Start here.",
    "eval": "Measure bias on benchmarks, with and without mitigations.",
    "locate": "Find the neurons behind a bias with Integrated Gradients, and check them by ablation.",
    "fit": "Fit a mitigation to a model, and save it in a directory.",
    "export": "Write a mitigation as a transformers checkpoint or a LoRA adapter.",
    "score": "Compute BBQ metrics for predictions that were made elsewhere.",
    "study": "Run a grid of models, benchmarks and conditions, or reproduce a paper.",
    "report": "Rebuild tables and reports from saved records, or compare runs. No model is loaded.",
    "data": "List or download the public data sets.",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message.rstrip('.')}. See {self.prog} --help.")


def run() -> None:
    """Run the command as a process of its own."""
    exit_code = 0

    @atexit.register  # It is registered first, so it runs last.
    def skip_teardown() -> None:
        """After an error or Ctrl-C, exit without the seconds that unloading torch takes."""
        if exit_code:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(exit_code)

    # Importing torch and reading data make millions of long-lived objects, which the default collector rescans.
    gc.set_threshold(200_000)
    try:
        main()
    except SystemExit as exit_request:
        exit_code = int(exit_request.code or 0)
        raise


def main() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A terminal that lacks a character must not lose the results.
    try:
        sys.exit(_dispatch_command(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    except EvenhandError as error:
        _exit_with_error(str(error), _INVALID_INPUT if isinstance(error, InputError) else _FAILURE)
    except RuntimeError as error:
        if type(error).__name__ != "OutOfMemoryError":  # By name, since torch is imported only where it is needed.
            raise
        _exit_with_error("the device is out of memory. Try --dtype bfloat16, or more GPUs with --device auto.")
    except OSError as error:
        _exit_with_error(f"{error}. Finished work is saved. Fix the cause, and repeat the command to resume.")


def _dispatch_command(arguments: Sequence[str]) -> int:
    """Run the command that `arguments` name, and return its exit code."""
    parser = _Parser("evenhand", description=str(evenhand.__doc__).partition("\n")[0], allow_abbrev=False)
    parser.suggest_on_error = True
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    subparsers = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND")
    for name, summary in _COMMAND_SUMMARIES.items():
        subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    namespace = parser.parse_args(arguments[:1])
    if namespace.version:
        print(f"evenhand {evenhand.__version__}")
        return 0
    if namespace.command is None:
        parser.print_help()
        return _INVALID_INPUT

    from evenhand.cli.commands import run_command

    return run_command(namespace.command, subparsers.choices[namespace.command], arguments[1:])


def _exit_with_error(message: str, exit_code: int = _FAILURE) -> NoReturn:
    from evenhand.cli.flags import replace_keywords_with_flags
    from evenhand.cli.output import print_line

    print_line(f"Error: {replace_keywords_with_flags(message)}", stderr=True)
    sys.exit(exit_code)
