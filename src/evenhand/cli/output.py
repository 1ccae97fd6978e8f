"""Results in the terminal. Everything is printed as `Text`, so that nothing in it is parsed as markup."""

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from evenhand.cli.flags import replace_keywords_with_flags
from evenhand.utils.progress import escape_control_characters

if TYPE_CHECKING:
    from evenhand.mitigations.weight_edits import WeightEdit
    from evenhand.reports.document import ReportTable, TableCell
    from evenhand.workflows.export import ExportResult
    from evenhand.workflows.results import Result

_STATUS_STYLES = {"improved": "green", "worsened": "red", "": ""}


def print_line(line: str, style: str = "", stderr: bool = False) -> None:
    Console(stderr=stderr).print(Text(escape_control_characters(line), style), soft_wrap=True)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(*(Column(header, overflow="fold") for header in headers), box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*map(Text, row))
    Console().print(table)


def print_result(result: Result, reused_fractions: Collection[float], report_path: Path | None = None) -> None:
    console = Console()
    print_line(result.document.title, "bold")
    bullets = Table.grid(Column(), Column(overflow="fold"), padding=(0, 1))
    for finding in result.findings:
        bullets.add_row("•", Text(escape_control_characters(replace_keywords_with_flags(finding))))
    console.print(bullets)
    for table in result.document.summary:
        console.print()
        print_line(table.caption, "bold")
        console.print(_build_rich_table(table))
    console.print()
    if reused_fractions:
        _print_reuse(reused_fractions)
    if report_path := report_path or (result.output_directory and result.output_directory / "report.html"):
        print_line(f"Report: {report_path}")
    if result.next_step:
        print_line(result.next_step)
    for violation in result.threshold_violations:
        print_line(f"Threshold crossed. {violation}", "red", stderr=True)


def print_fit_result(edit: WeightEdit, reused_fractions: Collection[float]) -> None:
    diagnostics = edit.metadata["found"]
    assert isinstance(diagnostics, dict)
    figures = [
        f"{name.replace('_', ' ')} {value:,.6g}"
        for name, value in diagnostics.items()
        if isinstance(value, int | float)
    ]
    heading = ": ".join(filter(None, [f"Fitted {edit.metadata['method']}", ", ".join(figures)]))
    print_line(f"{heading}. {diagnostics.get('summary', '')}".strip())
    _print_reuse(reused_fractions)


def print_export_result(result: ExportResult) -> None:
    print_line(
        f"Wrote {result.output_directory}. "
        f"Its logits are within {result.logit_gap:.1e} of those of the model with the mitigation applied."
    )
    for note in result.notes:
        print_line(f"Warning: {note}")
    if result.serve_command:
        print_line(f"Serve it with vLLM: {result.serve_command}")


def _print_reuse(reused_fractions: Collection[float]) -> None:
    reused_count = sum(fraction == 1 for fraction in reused_fractions)
    resumed_count = sum(0 < fraction < 1 for fraction in reused_fractions)
    plural, resumed = "s" * (len(reused_fractions) != 1), f", and resumed {resumed_count:,}" * bool(resumed_count)
    print_line(f"Reused {reused_count:,} of {len(reused_fractions):,} task{plural} from earlier commands{resumed}.")


def _build_rich_table(table: ReportTable) -> Table:
    """Put each interval beside its value if the terminal is wide enough, and otherwise below it."""
    widths = [max(len(cell.text) + len(cell.note) + 6 for cell in column) for column in zip(*table.rows, strict=True)]
    separator = " " if sum(widths) <= Console().width else "\n"
    columns = [
        Column(
            Text(escape_control_characters(header)),
            justify="left" if cell.sort_key is None else "right",
            overflow="fold",
        )
        for header, cell in zip(table.headers, table.rows[0], strict=True)
    ]
    rich_table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    for row in table.rows:
        rich_table.add_row(*(_format_cell(cell, separator) for cell in row))
    return rich_table


def _format_cell(cell: TableCell, separator: str) -> Text:
    note = f"{separator}({escape_control_characters(cell.note)})" if cell.note else ""
    return Text.assemble((escape_control_characters(cell.text), _STATUS_STYLES[cell.status]), (note, "dim"))
