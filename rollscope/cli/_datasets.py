"""Give the dataset commands their settings, a progress bar, `--logdir` and `--follow`."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from rollscope.cli._arguments import RolloutOptions
from rollscope.cli._printing import tell
from rollscope.core.errors import InputError
from rollscope.core.host.delivery import Delivery
from rollscope.core.host.interrupts import Interrupts
from rollscope.core.logger import Logger, RunInfo
from rollscope.core.progress import task_display
from rollscope.core.records import Record
from rollscope.core.wording import format_cell, printable
from rollscope.datasets import ProfileConfig, RewardProfile
from rollscope.datasets.live.follow import Follower
from rollscope.datasets.profile.rewards import send_curves
from rollscope.datasets.read.files import total_bytes

Model = TypeVar("Model", bound=BaseModel)

_REDRAW_SECONDS, _POLL_SECONDS = 0.1, 0.5
_SHOWN_AT_EACH_STEP = ("rollouts", "reward/mean", "pass@1", "no_signal_rate", "cut_off_rate")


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


def config_of(
    options: RolloutOptions | None, k: Iterable[str] | None = None, **others: object
) -> ProfileConfig:
    options = options or RolloutOptions()
    pairs = [item.rpartition("=") for item in comma_separated(options.reward_weights)]
    if not all(name for name, _, _ in pairs):
        raise InputError("--reward-weights needs each component's name, as in accuracy=1,format=0.1.")
    weights = {name.strip(): weight for name, _, weight in pairs} or None
    return settings(
        ProfileConfig, **vars(options) | {"reward_weights": weights}, k=comma_separated(k), **others
    )


def comma_separated(values: Iterable[str] | None) -> list[str]:
    return [item.strip() for value in values or () for item in value.split(",")]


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


def check_logdir(logdir: Path | None) -> None:
    """Fail before a long read, not after it."""
    if logdir is not None:
        from rollscope.loggers.files import local_path, make_writable

        make_writable(local_path(logdir))


@contextmanager
def delivery_to(logdir: Path | None, name: str, config: Mapping[str, object]) -> Iterator[Delivery]:
    """Carry records to the loggers of `logdir`, if there is one."""
    from rollscope.loggers.folder import how_to_open

    with Delivery(_loggers_for(logdir, name) if logdir else [], RunInfo(config=config)) as delivery:
        yield delivery
    if logdir:
        tell(how_to_open(logdir))


def _loggers_for(logdir: Path, name: str) -> list[Logger]:
    """Make the usual loggers for a folder. Where a run already is, start one called `name` beside it."""
    from rollscope.loggers import JsonlLogger, TensorBoardLogger, WandbLogger
    from rollscope.loggers.folder import loggers_in

    folder = logdir.expanduser().absolute()
    if not ((folder / "tensorboard").exists() or (folder / "metrics.jsonl").exists()):
        return loggers_in(logdir)
    for number in count(1):
        run = name if number == 1 else f"{name}-{number}"
        events, jsonl = folder / "tensorboard" / run, folder / f"metrics-{run}.jsonl"
        if not (events.exists() or jsonl.exists()):
            break
    tell(f"Logging as the run '{run}', beside what {logdir} already holds.")
    wandb = WandbLogger(project="rollscope", dir=folder, name=f"{folder.name}-{run}")
    return [TensorBoardLogger(events), JsonlLogger(jsonl), wandb]


def follow(
    paths: Sequence[str], tasks: str | None, config: ProfileConfig, logdir: Path | None, transcripts: int
) -> RewardProfile:
    """Print and log each step as it ends, until Ctrl-C. Return the profile of all that was read."""
    follower, latest = Follower(paths, tasks, config), -1
    with (
        delivery_to(logdir, "profile", config.model_dump(mode="json")) as delivery,
        Interrupts() as interrupts,
    ):
        tell(f"Following {', '.join(paths)} (Ctrl-C stops)")
        while True:
            is_last = bool(interrupts.received)
            for latest, report in follower.poll(is_last=is_last):
                delivery.send(record := Record(latest).add(report))
                figures = {name: record.scalars.get(f"profile/{name}") for name in _SHOWN_AT_EACH_STEP}
                shown = (
                    f"{name} {format_cell(value)}" for name, value in figures.items() if value is not None
                )
                tell(f"step {latest}: {', '.join(shown)}")
            if is_last:
                break
            for remark in follower.remarks():
                tell(f"Note: {printable(remark)}")
            time.sleep(_POLL_SECONDS)
        profile = follower.profile()
        if logdir:
            send_curves(profile, delivery, after=latest, transcripts=transcripts)
    return profile
