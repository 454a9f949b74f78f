"""One seed's numbers, from whichever file they came."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import NamedTuple

import msgspec
import numpy as np

from rollscope.core.records import CheckState, StageState

NO_RECORD = "{} holds no whole record: the run ended before its first report."


class Curve(NamedTuple):
    """Values at rising steps."""

    steps: np.ndarray
    values: np.ndarray

    def where(self, is_kept: np.ndarray) -> "Curve":
        return Curve(self.steps[is_kept], self.values[is_kept])


class States(msgspec.Struct):
    """How the checks and the stages stood in one report."""

    step: int
    checks: list[CheckState]
    stages: list[StageState]


@dataclass
class Run:
    """One seed of one setting.

    Attributes:
        source: The name of its folder or file.
        id: The identity that its copies and continuations share.
        settings: Its hyperparameters, with dots between the names of nested ones.
        curves: The curve of each key. Values that were logged as NaN are kept.
        clock: Each step at which any key was logged, with the seconds since the first. They are NaN if the
            file has no times.
        group: Its group among the runs that trained side by side.
        member: Its seed among them, or its place if they name none.
        library: The other library that wrote it. It is empty for rollscope.
        resume_step: The step at which its file begins, if that is in the middle of the run.
        total_steps: The step at which it was meant to end.
        alarms: The step and the message of each alarm's first firing.
        states: Of the checks and the stages, where they were read from event files.
    """

    source: str
    id: str
    settings: dict[str, object]
    curves: dict[str, Curve]
    clock: Curve
    group: str = ""
    member: int | None = None
    library: str = ""
    resume_step: int | None = None
    total_steps: float | None = None
    alarms: dict[str, tuple[int, str]] = field(default_factory=dict)
    states: list[States] = field(default_factory=list)

    def __post_init__(self) -> None:
        first_seed = self.settings.get("seed") if "seeds" in self.settings and not self.group else None
        if self.member is not None and type(first_seed) is int:
            self.member += first_seed  # the trainer counts its seeds from `seed`

    @property
    def name(self) -> str:
        member = "" if self.member is None else f"seed_{self.member}"
        return "/".join(filter(None, (self.source, self.group, member)))

    @property
    def last_step(self) -> int:
        return int(self.clock.steps[-1])


def joined(pieces: Sequence[Curve]) -> Curve:
    """Put pieces of a curve in order. Where two have a value at one step, the later stands."""
    if len(pieces) == 1 and (np.diff(pieces[0].steps) > 0).all():
        return pieces[0]
    steps, values = (np.concatenate(parts)[::-1] for parts in zip(*pieces, strict=True))
    steps, places = np.unique(steps, return_index=True)
    return Curve(steps, values[places])


def seconds_of_training(times: np.ndarray, sessions: np.ndarray) -> np.ndarray:
    """Count the seconds since the first report, without the pause before each start of the program.

    Args:
        times: When each report was written. If that is not known, it is NaN, and so is the result.
        sessions: A number for each report that rises at each start.
    """
    gaps = np.diff(times, prepend=times[0]).clip(0)
    return (gaps * (np.diff(sessions, prepend=0) == 0)).cumsum()


def is_wanted(key: str, wanted: Sequence[str] | None) -> bool:
    return wanted is None or any(key == pattern or fnmatchcase(key, pattern) for pattern in wanted)
