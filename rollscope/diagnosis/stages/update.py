"""One agent's part of a sample, in the form in which the stages read it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from rollscope.diagnosis.sample import Arrays, Sample
from rollscope.diagnosis.stages.fits import SINGLE_PRECISION

_FLAGS = ("valid", "terminated", "truncated")
_BY_STEP = ("reward", "log_prob", "value", "value_target", "advantage")


@dataclass(frozen=True)
class Rows:
    """The valid rows that were kept of one minibatch.

    Attributes:
        step: Which gradient step of the update it is, from 0.
        numbers: That step's losses, settings and means. They are missing for a very late step.
    """

    step: int
    arrays: Arrays
    numbers: Mapping[str, float]


@dataclass(frozen=True)
class Update:
    """What one agent did in one update.

    Attributes:
        rollout: It has all three flags, as booleans, and zeros where a step is not valid.
        is_pooled: Whether the minibatches may hold the rows of other agents too.
        earlier: The same agent in the sample before.
    """

    sample: Sample
    rollout: Arrays
    minibatches: list[Rows]
    steps: Arrays
    is_pooled: bool
    config: Mapping[str, object]
    earlier: Self | None

    @classmethod
    def of(cls, sample: Sample, agent: str, config: Mapping[str, object], earlier: Self | None) -> Self:
        """Pick an agent's arrays. With no name, pick those that belong to no single agent."""
        steps, stacked = _own(sample.steps, agent), _own(sample.minibatches, agent)
        minibatches = []
        for slot, step in enumerate(sample.kept_steps if stacked else ()):
            valid = stacked["valid"][slot] > 0 if "valid" in stacked else slice(None)
            arrays = {field: rows[slot][valid] for field, rows in stacked.items() if field != "valid"}
            numbers = {name: float(each[step]) for name, each in steps.items() if step < len(each)}
            if all(rows.size > 1 for rows in arrays.values()):
                minibatches.append(Rows(step, arrays, numbers))
        if "count" in steps:
            steps = {name: each[steps["count"] > 0] for name, each in steps.items()}
        return cls(
            sample, _masked(_own(sample.rollout, agent)), minibatches, steps, bool(agent), config, earlier
        )

    @property
    def index(self) -> int:
        return self.sample.update

    @property
    def first(self) -> Arrays:
        """The rows of the first gradient step, at which the network is still the one that acted."""
        return self.minibatches[0].arrays if self.minibatches and self.minibatches[0].step == 0 else {}

    @cached_property
    def is_finite(self) -> bool:
        """Whether all that counts is finite. Observations may hold infinite masks."""
        arrays = [self.rollout[field] for field in _BY_STEP if field in self.rollout]
        arrays += [
            *self.steps.values(),
            *(each for rows in self.minibatches for each in rows.arrays.values()),
        ]
        return all(np.isfinite(array).all() for array in arrays)

    @cached_property
    def ended(self) -> np.ndarray:
        return self.rollout["terminated"] | self.rollout["truncated"]

    @cached_property
    def going(self) -> np.ndarray:
        return self.rollout["valid"] & ~self.ended

    def lacks(self, *signals: str) -> str:
        """Name those of the signals, such as `Rollout.value`, that are missing or of no usable shape."""
        rows = self.minibatches[0].arrays if self.minibatches else {}
        given = {f"Rollout.{field}" for field in self.rollout} | {f"Minibatch.{field}" for field in rows}
        return " and ".join(signal for signal in signals if signal not in given)

    def place(self, time: int, env: int) -> str:
        return f"env {self.rollout['env'][env]:.0f} at step {self.rollout['time'][time]:.0f} of the rollout"

    def looked_up(self, rows: Arrays, field: str) -> np.ndarray:
        """Find a field of the rollout for a minibatch's rows, with NaN for rows that were not kept.

        A value target is as good as a row's name, since few are equal.
        """
        targets, places = self.distinct_targets
        wanted = rows.get("value_target")
        if wanted is None or field not in self.rollout or not targets.size:
            return np.full(len(next(iter(rows.values()), ())), np.nan)
        found = np.searchsorted(targets, wanted).clip(max=len(targets) - 1)
        return np.where(targets[found] == wanted, self.rollout[field].ravel()[places[found]], np.nan)

    @cached_property
    def distinct_targets(self) -> tuple[np.ndarray, np.ndarray]:
        """The sorted value targets and their flat places, or none if many are equal up to rounding."""
        if "value_target" not in self.rollout:
            return np.zeros(0), np.zeros(0, int)
        targets, places = self.rollout["value_target"].ravel(), np.flatnonzero(self.rollout["valid"])
        places = places[np.argsort(targets[places])]
        is_apart = np.diff(targets[places]) > 4 * SINGLE_PRECISION * abs(targets[places][1:])
        distinct = places[np.append(True, is_apart) & np.append(is_apart, True)] if places.size else places
        distinct = distinct if distinct.size > 0.8 * places.size else distinct[:0]
        return targets[distinct], distinct


def agents_of(sample: Sample) -> list[str]:
    names = (key.partition("@")[2] for key in (*sample.rollout, *sample.steps))
    return list(dict.fromkeys(filter(None, names))) or [""]


def shifted(array: np.ndarray, by: int, axis: int = 0) -> np.ndarray:
    """Take what lies that many steps later, with zeros past the edge."""
    moved = np.roll(array, -by, axis)
    np.moveaxis(moved, axis, 0)[slice(-by, None) if by > 0 else slice(-by)] = 0
    return moved


def _own(arrays: Arrays, agent: str) -> Arrays:
    keys = (key.partition("@") for key in arrays)
    return {field: arrays[field + at + owner] for field, at, owner in keys if owner in ("", agent)}


def _masked(rollout: Arrays) -> Arrays:
    if "reward" not in rollout:
        return {}
    valid = rollout.get("valid", np.ones(rollout["reward"].shape)) > 0
    terminated, truncated = (valid & (rollout.get(flag, 0) > 0) for flag in _FLAGS[1:])
    flags = dict(zip(_FLAGS, (valid, terminated, truncated & ~terminated), strict=True))
    return {**rollout, **flags} | {
        key: np.where(valid, rollout[key], 0) for key in _BY_STEP if key in rollout
    }
