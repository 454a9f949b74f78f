"""What the dataset commands share: printing, the progress bar and `--logdir`."""

import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import TypeVar

import rich.table
from pydantic import BaseModel, ValidationError
from rich import box
from rich.console import Console
from rich.text import Text

from rollscope.core.errors import InputError
from rollscope.core.host.delivery import Delivery
from rollscope.core.logger import Logger, RunInfo
from rollscope.core.progress import task_display
from rollscope.core.records import Table
from rollscope.core.wording import format_cell, printable
from rollscope.datasets.profile.schema import ProfileConfig
from rollscope.datasets.read.files import total_bytes
from rollscope.datasets.read.rows import BadLines

Model = TypeVar("Model", bound=BaseModel)

_REDRAW_SECONDS = 0.1


def settings(model: type[Model], **options: object) -> Model:
    """Build a model from options of the same names, with errors that name the option."""
    try:
        return model(**options)
    except ValidationError as error:
        problem = error.errors()[0]
        message = problem["msg"].removeprefix("Value error, ")
        if problem["loc"]:
            message = f"--{str(problem['loc'][0]).replace('_', '-')} {problem['input']!r}: {message}"
        raise InputError(f"{message}.") from None


def comma_separated(values: Iterable[str]) -> list[str]:
    return [item.strip() for value in values for item in value.split(",")]


def weights_in(values: Iterable[str] | None) -> dict[str, str] | None:
    """Read the pairs of `--reward-weights accuracy=1,format=0.1`."""
    pairs = [item.rpartition("=") for item in comma_separated(values or ())]
    if not all(name for name, _, _ in pairs):
        raise InputError("--reward-weights needs each component's name, as in accuracy=1,format=0.1.")
    return {name.strip(): weight for name, _, weight in pairs} or None


@contextmanager
def progress_bar(paths: Sequence[str]) -> Iterator[Callable[[int], None]]:
    """Yield a function that moves a bar by a number of bytes."""
    with task_display(counts_bytes=True, has_thread=False) as bar:
        task, drawn = bar.add_task("Reading", total=total_bytes(paths)), 0.0

        def advance(size: int) -> None:
            nonlocal drawn
            bar.advance(task, size)
            if time.monotonic() - drawn > _REDRAW_SECONDS:
                bar.refresh()
                drawn = time.monotonic()

        yield advance


def tell(message: str) -> None:
    """Say something beside the result, on standard error, so that standard output can be piped."""
    sys.stdout.flush()  # keeps the order when both go to one file
    print(message, file=sys.stderr)


def tell_problems(bad_lines: BadLines, notes: Iterable[str] = ()) -> None:
    for note in notes:
        tell(f"Note: {printable(note)}")
    if bad_lines.count:
        tell(bad_lines.describe())


def print_json(value: Mapping[str, object]) -> None:
    print(json.dumps(value, indent=2))


def print_table(table: Table) -> None:
    drawn = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for at, name in enumerate(table.columns):
        is_text = all(isinstance(row[at], str) for row in table.rows)
        drawn.add_column(Text(printable(name)), justify="left" if is_text else "right", overflow="fold")
    for row in table.rows:
        drawn.add_row(*(Text(format_cell(cell)) for cell in row))
    # A pipe has no width to fit, and folded cells would defeat grep.
    console = Console(width=None if sys.stdout.isatty() else 1000)
    with console.capture() as captured:
        console.print(drawn, *([Text(table.note)] if table.note else []))
    print("", *map(str.rstrip, captured.get().splitlines()), sep="\n")


def check_logdir(logdir: Path | None) -> None:
    """Fail before a long read, not after it."""
    if logdir is not None:
        from rollscope.loggers.files import local_path, make_writable

        make_writable(local_path(logdir))


@contextmanager
def delivery_to(logdir: Path | None, config: ProfileConfig) -> Iterator[Delivery]:
    """Carry a profile's records to the loggers of `logdir`, if there is one."""
    with ExitStack() as stack:
        loggers = stack.enter_context(loggers_for(logdir, "profile")) if logdir else []
        yield stack.enter_context(Delivery(loggers, RunInfo(config=config.model_dump(mode="json"))))


@contextmanager
def loggers_for(logdir: Path, name: str) -> Iterator[list[Logger]]:
    """Make the usual loggers for a folder. Where a run already is, start one called `name` beside it."""
    from rollscope.loggers import JsonlLogger, TensorBoardLogger, WandbLogger
    from rollscope.loggers.folder import how_to_open, loggers_in

    folder = logdir.expanduser().absolute()
    if (folder / "tensorboard").exists() or (folder / "metrics.jsonl").exists():
        name = next(
            candidate
            for candidate in (name if number == 1 else f"{name}-{number}" for number in count(1))
            if not (folder / "tensorboard" / candidate).exists()
            and not (folder / f"metrics-{candidate}.jsonl").exists()
        )
        yield [
            TensorBoardLogger(folder / "tensorboard" / name),
            JsonlLogger(folder / f"metrics-{name}.jsonl"),
            WandbLogger(project="rollscope", dir=folder, name=f"{folder.name}-{name}"),
        ]
        tell(f"Logged as the run '{name}', beside what {logdir} already holds.")
    else:
        yield loggers_in(logdir)
    tell(how_to_open(logdir))
