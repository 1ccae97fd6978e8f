"""Progress bars and interim findings. Nothing is printed outside a `show_progress` block."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID


@dataclass
class _ProgressBar:
    display: Progress
    task_id: TaskID
    shard_size: float = 0.0  # The units of work in the current shard.


_DISPLAY: ContextVar[Progress | None] = ContextVar("display", default=None)
_CURRENT_BAR: ContextVar[_ProgressBar | None] = ContextVar("current_bar", default=None)
_REUSED_FRACTIONS: ContextVar[dict[object, float]] = ContextVar("reused_fractions")


@contextmanager
def show_progress() -> Iterator[None]:
    """Show progress bars, in a terminal or a notebook, for the calls made in this block."""
    from rich import progress as rich
    from rich.console import Console

    console = Console(stderr=True)
    display = rich.Progress(
        rich.TextColumn("{task.description}", markup=False),
        rich.BarColumn(),
        rich.TaskProgressColumn(),
        rich.TimeRemainingColumn(elapsed_when_finished=True),
        console=console,
        speed_estimate_period=120,
        redirect_stdout=False,
        transient=True,
        disable=not console.is_interactive and not console.is_jupyter,
    )
    with display, _DISPLAY.set(display):
        yield


def log_finding(message: str) -> None:
    """Print `message` above the progress bars."""
    if (display := _DISPLAY.get()) is not None:
        display.console.print(escape_control_characters(message), markup=False, highlight=False, emoji=False)


@contextmanager
def count_tasks() -> Iterator[dict[object, float]]:
    """Yield a dict that receives, for each task run in this block, the fraction of it that was reused from disk."""
    fractions: dict[object, float] = {}
    with _REUSED_FRACTIONS.set(fractions):
        yield fractions


def record_task(task_id: object, reused_fraction: float) -> None:
    """Add a task to the dict of `count_tasks`. Later calls with the same `task_id` are ignored."""
    _REUSED_FRACTIONS.get({}).setdefault(task_id, reused_fraction)


def escape_control_characters(text: str) -> str:
    """Replace non-printable characters by escape sequences, so that a terminal does not interpret them."""
    return "".join(
        character if character.isprintable() or character == "\u3000" else repr(character)[1:-1] for character in text
    )


@contextmanager
def track_stage(description: str, total: float | None = None) -> Iterator[None]:
    """Show one progress bar, for `total` units of work, until the block exits."""
    bar = None
    if (display := _DISPLAY.get()) is not None:
        bar = _ProgressBar(display, display.add_task(escape_control_characters(description), total=total))
    try:
        with _CURRENT_BAR.set(bar):
            yield
    finally:
        if bar:
            bar.display.remove_task(bar.task_id)


def advance_stage(amount: float = 1) -> None:
    if bar := _CURRENT_BAR.get():
        bar.display.advance(bar.task_id, amount)


@contextmanager
def track_shard(size: float) -> Iterator[None]:
    """Advance the stage by `size` units in total. The block may report parts of that with `advance_shard`."""
    bar = _CURRENT_BAR.get()
    if bar is None:
        yield
        return
    completed = next(task.completed for task in bar.display.tasks if task.id == bar.task_id)
    bar.shard_size = size
    yield
    bar.shard_size = 0
    bar.display.update(bar.task_id, completed=completed + size)


def advance_shard(fraction: float) -> None:
    """Advance the stage by `fraction` of the current shard."""
    if bar := _CURRENT_BAR.get():
        advance_stage(fraction * bar.shard_size)
