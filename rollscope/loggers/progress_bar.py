"""Progress bars on the terminal. Two live displays would garble each other, so all bars share one."""

import sys
import threading
from collections.abc import Iterable
from typing import ClassVar, Self

from rich import progress
from rich.console import Console, RenderableType
from rich.text import Text


class _Display(progress.Progress):
    def __init__(self, console: Console) -> None:
        super().__init__(
            progress.TextColumn("step {task.completed:,}"),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeElapsedColumn(),
            progress.TimeRemainingColumn(),
            console=console,
            auto_refresh=False,  # a refresh thread would take the GIL from training ten times a second
            transient=True,
            redirect_stdout=sys.stdout is not None and sys.stdout.isatty(),
        )

    def get_renderables(self) -> Iterable[RenderableType]:
        for task in self.tasks:
            yield self.make_tasks_table([task])
            yield Text(task.description)


class ProgressBar:
    """One run's bar, with a line of values under it."""

    _lock = threading.Lock()
    _shared: ClassVar[_Display | None] = None

    def __init__(self, console: Console, step: int, total_steps: int | None) -> None:
        with self._lock:
            self._display = ProgressBar._shared = ProgressBar._shared or _Display(console)
            self._task = self._display.add_task("", total=total_steps, completed=step)
            self._display.start()

    @classmethod
    def on_terminal(cls, step: int, total_steps: int | None) -> Self | None:
        """Make a bar, or give None where the output cannot be redrawn."""
        console = Console(stderr=True)
        can_redraw = console.is_interactive and not console.is_jupyter
        return cls(console, step, total_steps) if can_redraw else None

    def update(self, step: int, values: str) -> None:
        self._display.update(self._task, completed=step, description=values, refresh=True)

    def print_above(self, line: str) -> None:
        self._display.console.print(Text(line, style="bold yellow"))

    def close(self) -> None:
        """Leave the bar's last state on the screen."""
        with self._lock:
            display = self._display
            task = next(task for task in display.tasks if task.id == self._task)
            display.remove_task(self._task)
            display.refresh()
            if not display.tasks:
                ProgressBar._shared = None
                display.stop()
            display.console.print(display.make_tasks_table([task]), Text(task.description))
