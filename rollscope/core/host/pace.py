"""When a report is due. This module does not import JAX, since the loggers' delivery uses it."""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import Literal

from rollscope.core.errors import warn_user
from rollscope.core.records import Record

Interval = int | Literal["auto"]
"""Updates for each report."""

_SHARE_OF_TIME = 0.01  # half of a budget of 2%, since measuring at every update takes time too
ADVISED_ROWS, ADVISED_VALUES = 1_000, 100_000  # by wandb, for one run in a minute
_ROWS_A_MINUTE, _VALUES_A_MINUTE = ADVISED_ROWS / 2, ADVISED_VALUES / 2  # half is left for `_POINTS`
_POINTS, _VALUES_OF_POINTS = 50, 40_000
_POINTS_OF_A_COMPILED_LOOP = 100


def interval_for(updates: int) -> int:
    """Choose the interval for `"auto"` where the host has no say while the loop runs."""
    return max(math.ceil(updates / _POINTS_OF_A_COMPILED_LOOP), 1)


def warn_of_fixed_interval(every: int, remedy: str = "") -> None:
    message = f'report_every="auto" cannot adapt inside a compiled loop, so it is {every:,} here. {remedy}'
    warn_user(message.strip())


class Durations:
    """How long something that is repeated takes, unmoved by a slow first time such as opening a tracker."""

    def __init__(self) -> None:
        self._latest: tuple[float, ...] = (0.0,)

    def add(self, seconds: float) -> None:
        self._latest = (*self._latest[-8:], seconds)

    @property
    def typical(self) -> float:
        return statistics.median_low(self._latest)


class Pace:
    """Counts updates, and says after which ones to report.

    Under `"auto"`, it leaves as much time after a report as that report's cost and size call for. So that a
    short run still gets a curve, it never leaves more than a fiftieth of the run. Where the run's length is
    unknown, the gap grows with the updates so far instead.

    Args:
        seconds: The clock of training, which stands still while JAX compiles.
    """

    def __init__(
        self, every: Interval, total_steps: int | None, step: int, seconds: Callable[[], float]
    ) -> None:
        self._every, self._total_steps, self._seconds = every, total_steps, seconds
        self._costs = Durations()
        self.updates = 0
        self._reported_update, self._reported_step = 0, step
        self._next_update, self._next_second = 0, 0.0

    @property
    def adapts(self) -> bool:
        return self._every == "auto"

    def due(self) -> bool:
        """Call it once after each update."""
        self.updates += 1
        if self._every != "auto":
            return self.updates % self._every == 0
        return self.updates >= self._next_update or self._seconds() >= self._next_second

    def start_at(self, updates: int) -> None:
        self.updates = self._reported_update = updates

    def note(self, records: Sequence[Record], seconds: float) -> None:
        """Take in a report: the records of its runs, and the time that they took."""
        updates, steps = self.updates - self._reported_update, records[-1].step - self._reported_step
        if not updates:
            return
        self._costs.add(seconds)
        values = max(max(sum(map(len, record.entries())) for record in records), 1)
        values *= 3 if records[-1].num_runs > 1 else 1  # a summary has two bounds beside each value
        wait = max(self._costs.typical / _SHARE_OF_TIME, 60 / _ROWS_A_MINUTE, 60 * values / _VALUES_A_MINUTE)
        points = min(_POINTS, _VALUES_OF_POINTS / values)
        if self._total_steps and steps > 0:
            gap = self._total_steps / steps * updates / points
        else:
            gap = self.updates / min(points / 5, _VALUES_OF_POINTS / values / 10)
        self._reported_update, self._reported_step = self.updates, records[-1].step
        self._next_update, self._next_second = self.updates + round(gap), self._seconds() + wait
