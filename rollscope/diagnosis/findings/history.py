"""What is kept of a run's records for its diagnosis. Its size does not grow with the run."""

import math
from typing import NamedTuple

import msgspec
import numpy as np

from rollscope.core.records import SUMMARY_RUN, CheckState, Record, StageState, seed_of
from rollscope.core.settings import plain
from rollscope.diagnosis.findings import group_keys
from rollscope.diagnosis.findings.keys import RETURN, watched

_OPENING_ROWS = 16  # never merged, since a long run may do all its learning in them
_MOST_ROWS = _OPENING_ROWS + 128
_MOST_ALARMS = 64


class Row(msgspec.Struct):
    """Successive reports up to `step`, with each key's mean or extreme and its count."""

    step: int
    reports: int = 1
    values: dict[str, tuple[float, int]] = {}

    def add(self, key: str, value: float, count: int = 1) -> None:
        kept, before = self.values.get(key, (value, 0))
        if key.endswith(("/min", "/max")):
            kept = min(kept, value) if key.endswith("/min") else max(kept, value)
        else:
            kept += (value - kept) * count / (before + count)
        self.values[key] = kept, before + count

    def absorb(self, later: "Row") -> "Row":
        self.step, self.reports = later.step, self.reports + later.reports
        for key, (value, count) in later.values.items():
            self.add(key, value, count)
        return self


class Curve(NamedTuple):
    steps: np.ndarray
    values: np.ndarray

    def between(self, first: float = -np.inf, last: float = np.inf) -> np.ndarray:
        return self.values[(first <= self.steps) & (self.steps <= last)]

    def part(self, first: float, last: float) -> np.ndarray:
        """Take the values between two shares of the curve's steps. There is at least one."""
        start, end = np.searchsorted(self.steps, np.interp([first, last], [0, 1], self.steps[[0, -1]]))
        return self.values[start : end + 1]


class Fired(msgspec.Struct):
    """The first time that an alarm fired."""

    step: int
    message: str


class Seed(msgspec.Struct):
    """One seed's curves, alarms, checks and stages. When the rows run out, neighbours merge.

    Attributes:
        returns: How many reports had a return. `broken_returns` counts those in which it was not finite.
    """

    rows: list[Row] = []
    reports_a_row: int = 1
    alarms: dict[str, Fired] = {}
    checks: dict[str, CheckState] = {}
    stages: dict[str, StageState] = {}
    returns: int = 0
    broken_returns: int = 0
    examples: dict[str, str] = {}

    def add(self, record: Record) -> None:
        for alarm in record.alarms:
            if len(self.alarms) < _MOST_ALARMS:
                self.alarms.setdefault(alarm.name, Fired(record.step, alarm.message))
        # A verdict outlasts a later lack of evidence, as after a resume.
        for check in record.checks:
            if check.status != "undecided" or check.alarm not in self.checks:
                self.checks[check.alarm] = check
        for stage in record.stages:
            if stage.status != "not judged" or stage.stage not in self.stages:
                self.stages[stage.stage] = stage
        mean, broken = record.scalars.get(f"{RETURN}/mean"), record.scalars.get(f"{RETURN}/nonfinite")
        if mean is not None or broken:
            self.returns += 1
            self.broken_returns += mean is None or not math.isfinite(mean)
        self.examples |= group_keys.examples_in(record)
        if values := watched(record.scalars) | group_keys.watched(record.scalars):
            row = self._row_for(record.step)
            for key, value in values.items():
                row.add(key, value)

    def curve(self, key: str) -> Curve:
        rows = [row for row in self.rows if key in row.values]
        return Curve(np.array([row.step for row in rows]), np.array([row.values[key][0] for row in rows]))

    def _row_for(self, step: int) -> Row:
        rows = self.rows
        if rows and step <= rows[-1].step:  # such as the evaluation that follows a report
            return rows[-1]
        if len(rows) == _MOST_ROWS and rows[-1].reports >= self.reports_a_row:
            later = rows[_OPENING_ROWS:]
            rows[_OPENING_ROWS:] = map(Row.absorb, later[::2], later[1::2])
            self.reports_a_row *= 2
        if len(rows) > _OPENING_ROWS and rows[-1].reports < self.reports_a_row:
            return rows[-1].absorb(Row(step))
        rows.append(Row(step))
        return rows[-1]


class History(msgspec.Struct):
    """A group's seeds, the steps of its first and last records, and the settings that are its own."""

    seeds: dict[int, Seed] = {}
    first_step: int = 0
    last_step: int = 0
    settings: dict[str, object] = {}

    def add(self, record: Record) -> None:
        if not self.seeds:
            self.first_step, self.settings = record.step, plain(record.settings)
        self.last_step = max(self.last_step, record.step)
        self.seeds.setdefault(seed_of(record) or 0, Seed()).add(record)


class Histories(msgspec.Struct):
    """Each group's history. Outside a sweep there is one group, with no name."""

    groups: dict[str, History] = {}

    def add(self, record: Record) -> None:
        if record.run != SUMMARY_RUN:
            self.groups.setdefault(record.group, History()).add(record)

    @property
    def last_step(self) -> int:
        return max((history.last_step for history in self.groups.values()), default=0)
