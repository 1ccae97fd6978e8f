"""The values that workflows return: metrics, records, findings and a report. They need no model, and they pickle."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import pandas as pd

from evenhand.benchmarks.base import BenchmarkInfo
from evenhand.datasets.tables import format_csv
from evenhand.reports.document import Document
from evenhand.runs.store import validate_output_directory
from evenhand.utils import progress
from evenhand.utils.files import write_file

if TYPE_CHECKING:
    from evenhand.mitigations.neuron_scaling import NeuronScaling
    from evenhand.mitigations.weight_edits import WeightEdit

type OutputPath = str | Path | None


@dataclass(repr=False, eq=False, kw_only=True)
class Result:
    """The result of `evaluate`, `score`, `study` or `report`. A notebook displays its findings and summary tables.

    Attributes:
        metrics: The rows of metrics.csv: one for each model, condition, benchmark, category and metric.
        records: The model's raw output for each item, by benchmark name.
        benchmarks: The title and the metric definitions of each benchmark, by name.
        tables: Further tables by name, each saved as NAME.csv.
        files: Further text files, by their path relative to the output directory.
        notes: Sentences on the run's data and on what was excluded or skipped. They are among the findings.
        output_directory: The directory that has the report, or None if none was written.
        threshold_violations: One message for each violation of a `fail_if` threshold.
        next_step: A suggested command. It may contain local paths, so the report does not show it.
        build_document: The function that builds `document` on first use.
    """

    metrics: pd.DataFrame
    records: dict[str, pd.DataFrame] = field(default_factory=dict)
    benchmarks: dict[str, BenchmarkInfo] = field(default_factory=dict)
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    output_directory: Path | None = None
    threshold_violations: list[str] = field(default_factory=list)
    next_step: str = ""
    build_document: Callable[[], Document]

    @cached_property
    def document(self) -> Document:
        """The report's text, tables and figures."""
        return self.build_document()

    @property
    def findings(self) -> list[str]:
        """The sentences at the top of the report."""
        return list(self.document.findings)

    def save_report(self, path: str | Path) -> None:
        """Write the report to `path`, as one HTML file that opens offline."""
        write_file(Path(path), self.document.render_html())

    def write_files(self, directory: str | Path) -> None:
        """Write metrics.csv, `tables`, `files`, figures/ and report.html, and set `output_directory`."""
        directory = Path(directory)
        with progress.track_stage("Writing the report"):
            for name, table in {"metrics": self.metrics, **self.tables}.items():
                write_file(directory / f"{name}.csv", format_csv(table))
            for relative_path, text in self.files.items():
                write_file(directory / relative_path, text)
            for figure in self.document.figures:
                write_file(directory / "figures" / f"{figure.name}.svg", str(figure.svg))
                write_file(directory / "figures" / f"{figure.name}.png", figure.render_png())
            self.save_report(directory / "report.html")
        self.output_directory = directory

    def __repr__(self) -> str:
        lines = [self.document.title, *(f"- {finding}" for finding in self.findings)]
        return "\n".join(map(progress.escape_control_characters, lines))

    def _repr_html_(self) -> str:
        return self.document.render_html("notebook.html")


@dataclass(repr=False, eq=False, kw_only=True)
class LocateResult(Result):
    """The result of `locate`. As a condition, it stands for its `ablation`.

    Attributes:
        model_name: The model in which the neurons were located.
        weight_hash: The hash of that model's weights.
        layer_width: The number of FFN neurons in a layer.
    """

    model_name: str
    weight_hash: str
    layer_width: int

    @property
    def neurons(self) -> pd.DataFrame:
        """The rows of neurons.csv: each group's selected neurons, in descending order of strength."""
        return self.tables["neurons"]

    @property
    def ablation(self) -> NeuronScaling:
        """The mitigation that sets the activation of every selected neuron to zero."""
        from evenhand.mitigations.neuron_scaling import NeuronScaling
        from evenhand.mitigations.weight_edits import BaseModelReference

        label = self.output_directory.resolve().name if self.output_directory else "ablation"
        return NeuronScaling.build_ablation(label, BaseModelReference(self.model_name, self.weight_hash), self.neurons)


@dataclass(repr=False, eq=False, kw_only=True)
class AuditResult(Result):
    """The result of `audit`.

    Attributes:
        repair: The fitted `rescale` edit. It is None if no edit met the budget, or if the result is from `report`.
    """

    repair: WeightEdit | None = None


@contextmanager
def open_output_directory(out: OutputPath, *marker_file_names: str) -> Iterator[Path]:
    """Yield `out`, which must be new, empty or contain a marker file. If it is None, yield a temporary directory."""
    if out is None:
        with TemporaryDirectory(prefix="evenhand-") as temporary_directory:
            yield Path(temporary_directory)
    else:
        validate_output_directory(Path(out), *marker_file_names)
        yield Path(out)
