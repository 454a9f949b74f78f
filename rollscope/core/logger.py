"""The interface between a run and a destination."""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from rollscope.core.errors import InputError
from rollscope.core.masking import masked
from rollscope.core.records import Record
from rollscope.core.settings import unpacked

Ending = Literal["finished", "alarm", "interrupted", "failed"]


@dataclass(frozen=True)
class RunInfo:
    """What a logger knows before the first record.

    Attributes:
        config: Hyperparameters, as plain JSON values, with `***` for each secret.
        total_steps: Where the run will end, if known.
        id: The run's identity in the trackers. A resumed run has the same one.
        resume_step: Set when the run continues: what was written after this step is void.
    """

    config: Mapping[str, Any] = field(default_factory=dict)
    total_steps: int | None = None
    id: str = field(default_factory=lambda: secrets.token_hex(4))
    resume_step: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(config := unpacked(self.config), Mapping):
            raise InputError(f"`config` must be a dict or a config object, not {type(config).__name__}.")
        object.__setattr__(self, "config", masked(config))


@dataclass(frozen=True)
class Outcome:
    """How one setting ended.

    Attributes:
        group: The setting's name in a sweep.
        env: Set in a sweep that has `env` among its settings.
        step: The run's last step.
        seeds: How many seeds it has.
        score: The final score: the IQM over seeds of the mean return in the last tenth of the steps. It is
            -inf if too many seeds diverged, and None if a seed has no return for those steps.
        interval: The score's 95% interval, which takes two seeds.
        diverged_at: By seed, the step at which the return stopped being finite. A lone run's seed is None.
        headlines: The diagnosis in a few short lines: whether it learns, and what was found.
    """

    group: str
    env: str
    step: int
    seeds: int
    score: float | None = None
    interval: tuple[float, float] | None = None
    diverged_at: Mapping[int | None, int] = field(default_factory=dict)
    headlines: Sequence[str] = ()


class Logger:
    """A destination for records. Only `write` must be defined.

    `start` runs in the caller's thread and raises for bad settings. The other methods run in one worker
    thread for each logger, where blocking or raising harms neither training nor the other loggers.
    """

    prints_alarms = False
    """Whether alarms reach the terminal through this logger, so that they need no second showing."""

    patience = 10.0
    """The seconds for which a run may wait for this logger before its oldest records are dropped."""

    lost = 0
    """For a logger that gathers records: how many of them it has had to give up since `start`."""

    def start(self, info: RunInfo) -> None:
        """Check the settings and get ready. After `close`, it may be called again to resume."""

    def write(self, record: Record) -> None:
        """Take one record."""
        raise NotImplementedError

    def write_diagnosis(self, text: str, step: int, group: str) -> None:
        """Take the summary of a run that has `Level.HEALTH`: after the last record, once for each group."""

    def write_outcomes(self, outcomes: Sequence[Outcome]) -> None:
        """Take the outcome of each setting after the last record. They come env by env, best first."""

    def write_ending(self, ending: Ending) -> None:
        """Learn how the run ended, just before `close`. `"alarm"` says that one stopped it."""

    def flush(self) -> None:
        """Make what was written readable by others."""

    def close(self) -> None:
        """Flush and let go of everything. A second call does nothing."""


def checked_loggers(loggers: Logger | Iterable[Logger]) -> list[Logger]:
    """Turn one logger or several into a list, and refuse anything else."""
    listed = list(loggers) if isinstance(loggers, Iterable) and not isinstance(loggers, str) else [loggers]
    for index, logger in enumerate(listed):
        if not isinstance(logger, Logger):
            raise InputError(
                f"{logger!r} is not a logger. Pass a list of instances of rollscope.loggers.Logger."
            )
        if any(logger is earlier for earlier in listed[:index]):
            raise InputError(f"The same {type(logger).__name__} is listed twice. List it once.")
    return listed
