"""Print names and logs as plain text: neither rich's markup nor escape codes in them take effect."""

import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from rollscope.core.progress import task_display
from rollscope.core.wording import aligned, printable

_COLOUR = re.compile(r"\x1b\[[\d;]*m")


def say(message: str) -> None:
    with suppress(OSError):  # a terminal that has hung up must not get in the way of a clean stop
        print(_plain(message), file=sys.stderr, flush=True)


def print_table(heading: Sequence[str], *rows: Sequence[object]) -> None:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    print(aligned([heading, *cells], left=range(len(heading))), flush=True)


@contextmanager
def progress_bar(total: int, description: str, completed: int = 0) -> Iterator[Callable[[int, str], None]]:
    """Yield `show(completed, description)`. Away from a terminal it prints a line every ten seconds."""
    next_line = 0.0

    def show(completed: int, description: str) -> None:
        nonlocal next_line
        progress.update(bar, completed=completed, description=_plain(description))
        if progress.disable and time.monotonic() > next_line:
            say(f"{description} ({completed:,}/{total:,})")
            next_line = time.monotonic() + 10

    with task_display() as progress:
        bar = progress.add_task(description, total=total, completed=completed)
        yield show


def _plain(text: str) -> str:
    return "\n".join(map(printable, _COLOUR.sub("", text).expandtabs().split("\n")))
