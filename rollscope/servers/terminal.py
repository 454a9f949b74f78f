"""Print names and logs as plain text: neither rich's markup nor escape codes in them take effect."""

import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from rollscope.core.progress import task_display
from rollscope.core.wording import printable

_errors = Console(stderr=True)

_COLOUR = re.compile(r"\x1b\[[\d;]*m")


def say(message: str) -> None:
    with suppress(OSError):  # a terminal that has hung up must not get in the way of a clean stop
        _errors.print(_plain(message), soft_wrap=True)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(*(Column(header, overflow="fold") for header in headers), box=None, pad_edge=False)
    encoding = Console().encoding
    for row in rows:
        table.add_row(
            *(_plain(str(cell).encode(encoding, "backslashreplace").decode(encoding)) for cell in row)
        )
    # Scripts read a piped table, so there no cell is folded.
    Console(width=None if Console().is_terminal else 10_000).print(table)


@contextmanager
def progress_bar(total: int, description: str, completed: int = 0) -> Iterator[Callable[[int, str], None]]:
    """Yield `show(completed, description)`. Away from a terminal it prints a line every ten seconds."""
    progress = task_display()
    bar = progress.add_task(_plain(description).plain, total=total, completed=completed)
    next_line = 0.0

    def show(completed: int, description: str) -> None:
        nonlocal next_line
        progress.update(bar, completed=completed, description=_plain(description).plain)
        if progress.disable and time.monotonic() > next_line:
            say(f"{description} ({completed:,}/{total:,})")
            next_line = time.monotonic() + 10

    with progress:
        yield show


def _plain(text: str) -> Text:
    return Text("\n".join(map(printable, _COLOUR.sub("", text).expandtabs().split("\n"))))
