"""The protocol that every workflow with a run directory follows: validate, lock, compute, write, apply thresholds."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import JsonValue

from evenhand.benchmarks.selection import Selection
from evenhand.runs.manifest import Manifest, ModelRecord
from evenhand.runs.store import Run
from evenhand.workflows.gates import ExpectedTask, Gate, find_violations, list_expected_tasks, validate_gates
from evenhand.workflows.results import OutputPath, Result, open_output_directory


@dataclass
class RunContext:
    """One command's output directory and thresholds."""

    kind: str
    directory: Path
    seed: int
    writes_report: bool
    gates: list[Gate]
    _exit_stack: ExitStack
    _expected_tasks: list[ExpectedTask] = field(default_factory=list)

    def expect_tasks(self, tasks: Iterable[tuple[str, Selection]]) -> None:
        """Declare the condition names and selections to measure, and refuse a threshold that matches none of them."""
        self._expected_tasks = list_expected_tasks(tasks)
        validate_gates(self.gates, self._expected_tasks)

    def start_run(self, model: ModelRecord | None, settings: Mapping[str, JsonValue] | None = None) -> Run:
        """Lock the directory, and return the new or resumed run. Nothing is written before this call."""
        manifest = Manifest(kind=self.kind, model=model, seed=self.seed, settings=dict(settings or {}))
        return self._exit_stack.enter_context(Run.open_for_writing(self.directory, manifest))

    def finish_run[R: Result](self, result: R) -> R:
        """Write the tables and the report of `result`, and add its threshold violations."""
        if self.writes_report:
            result.write_files(self.directory)
        if self._expected_tasks:
            result.threshold_violations = find_violations(self.gates, self._expected_tasks, result.metrics)
        return result


@contextmanager
def open_run(kind: str, out: OutputPath, seed: int, fail_if: str | Sequence[str] = ()) -> Iterator[RunContext]:
    """Yield the context of one command. If `out` is None, it works in a temporary directory and writes no report."""
    gates = Gate.parse_all(fail_if)
    with open_output_directory(out) as directory, ExitStack() as exit_stack:
        yield RunContext(kind, directory, seed, out is not None, gates, exit_stack)
