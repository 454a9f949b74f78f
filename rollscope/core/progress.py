"""Show how far a command's long task has come."""

from rich import progress
from rich.console import Console


def task_display(*, counts_bytes: bool = False, has_thread: bool = True) -> progress.Progress:
    """Make a display of bars on standard error. It is gone when it ends, and disabled without a terminal.

    Args:
        has_thread: Whether it redraws itself. A program that will fork calls `refresh` instead.
    """
    console = Console(stderr=True)
    return progress.Progress(
        progress.BarColumn(20),
        progress.TaskProgressColumn(),
        progress.DownloadColumn() if counts_bytes else progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.description}", markup=False),
        console=console,
        auto_refresh=has_thread,
        transient=True,
        disable=not console.is_terminal,
    )
