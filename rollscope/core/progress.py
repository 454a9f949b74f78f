"""Show how far a command's long task has come."""

from rich.console import Console
from rich.progress import (
    BarColumn,
    DownloadColumn,
    MofNCompleteColumn,
    Progress,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)


def task_display(*, counts_bytes: bool = False, has_thread: bool = True) -> Progress:
    """Make a display of bars on standard error. It is gone when it ends, and disabled without a terminal.

    Args:
        has_thread: Whether it redraws itself. A program that will fork calls `refresh` instead.
    """
    console = Console(stderr=True)
    return Progress(
        BarColumn(20),
        TaskProgressColumn(),
        DownloadColumn() if counts_bytes else MofNCompleteColumn(),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.description}", markup=False),
        console=console,
        auto_refresh=has_thread,
        transient=True,
        disable=not console.is_terminal,
    )
