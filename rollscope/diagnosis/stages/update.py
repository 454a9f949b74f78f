"""One agent's part of a sample, in the form in which the stages read it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from rollscope.diagnosis.sample import Arrays, Sample
from rollscope.diagnosis.stages.fits import SINGLE_PRECISION
from rollscope.diagnosis.verdicts import CannotTell

_BY_STEP = ("reward", "log_prob", "value", "value_target", "advantage")


class Rows(NamedTuple):
    """The valid rows that were kept of one minibatch.

    Attributes:
        step: Which gradient step of the update it is, from 0.
        numbers: That step's losses, settings and means.
    """

    step: int
    arrays: Arrays
    numbers: Mapping[str, float]


@dataclass(frozen=True, eq=False)
class Update:
    """What one agent did in one update.

    Attributes:
        agent: Its name, if there are several. The minibatches may then hold the rows of the others too.
        rollout: It has all three flags, as booleans, and zeros where a step is not valid.
        earlier: The same agent in the sample before.
    """

    sample: Sample
    agent: str
    rollout: Arrays
    minibatches: list[Rows]
    steps: Arrays
    config: Mapping[str, object]
    earlier: Self | None

    @classmethod
    def of(cls, samples: Sequence[Sample], agent: str, config: Mapping[str, object]) -> Self:
        """Pick an agent's arrays from the last sample, along with those that belong to no single agent."""
        *before, sample = samples
        steps, stacked = _own(sample.steps, agent), _own(sample.minibatches, agent)
        minibatches = []
        for slot, step in enumerate(sample.kept_steps):
            numbers = {name: float(each[slot]) for name, each in stacked.items() if each.ndim == 1}
            arrays = {field: each[slot] for field, each in stacked.items() if each.ndim == 2}
            valid = arrays.pop("valid") > 0 if "valid" in arrays else slice(None)
            arrays = {field: rows[valid] for field, rows in arrays.items()}
            if arrays and all(rows.size > 1 for rows in arrays.values()):
                minibatches.append(Rows(step, arrays, numbers))
        if "count" in steps:
            steps = {name: each[steps["count"] > 0] for name, each in steps.items()}
        earlier = cls.of(before, agent, config) if before else None
        return cls(sample, agent, _masked(_own(sample.rollout, agent)), minibatches, steps, config, earlier)

    @property
    def index(self) -> int:
        return self.sample.update

    @property
    def previous(self) -> Self | None:
        """The update just before this one, if that was sampled too."""
        return self.earlier if self.earlier and self.earlier.index + 1 == self.index else None

    @property
    def first(self) -> Arrays:
        """The rows of the first gradient step, at which the network is still the one that acted."""
        return self.minibatches[0].arrays if self.minibatches and self.minibatches[0].step == 0 else {}

    @property
    def entropies(self) -> np.ndarray:
        """The mean entropy at each gradient step, or nothing if the loop gives none."""
        return self.steps.get("mean_entropy", self.steps.get("entropy", np.zeros(0)))

    @property
    def may_be_ppo(self) -> bool:
        """Whether to ask for PPO's signals. A loop that shows its actions and none of those is not asked."""
        has_signals = not self.rollout.keys().isdisjoint(("log_prob", "value", "advantage"))
        return has_signals or "mean_log_ratio" in self.steps or "action" not in self.rollout

    @cached_property
    def is_finite(self) -> bool:
        """Whether all that counts is finite. Observations may hold infinite masks."""
        by_step = (self.rollout[field] for field in _BY_STEP if field in self.rollout)
        by_row = (each for rows in self.minibatches for each in rows.arrays.values())
        return all(np.isfinite(array).all() for array in (*by_step, *by_row, *self.steps.values()))

    @cached_property
    def ended(self) -> np.ndarray:
        return self.rollout["terminated"] | self.rollout["truncated"]

    @cached_property
    def going(self) -> np.ndarray:
        return self.rollout["valid"] & ~self.ended

    def require(self, *signals: str, to: str = "") -> None:
        """Give up on a check if a signal, such as `Rollout.value`, is missing or of no usable shape."""
        rows = self.minibatches[0].arrays if self.minibatches else {}
        given = {f"Rollout.{field}" for field in self.rollout} | {f"Minibatch.{field}" for field in rows}
        if missing := " and ".join(signal for signal in signals if signal not in given):
            raise CannotTell(f"to {to}, pass {missing}" if to else f"pass {missing}")

    def place(self, time: int, env: int) -> str:
        return f"env {self.rollout['env'][env]:.0f} at step {self.rollout['time'][time]:.0f} of the rollout"

    def moment(self, name: str) -> float:
        """Give a mean or the count over the whole rollout, or NaN if the loop lacks that field."""
        return float(self.rollout.get(name, np.nan))

    def variance(self, name: str) -> float:
        return self.moment(f"mean_{name}²") - self.moment(f"mean_{name}") ** 2

    def looked_up(self, rows: Arrays, field: str) -> np.ndarray:
        """Find a field of the rollout for a minibatch's rows, with NaN for rows that were not kept.

        A value target is as good as a row's name, since few are equal.
        """
        targets, places = self._distinct_targets
        wanted = rows.get("value_target")
        if wanted is None or field not in self.rollout or not targets.size:
            return np.full(len(next(iter(rows.values()), ())), np.nan)
        found = np.searchsorted(targets, wanted).clip(max=len(targets) - 1)
        return np.where(targets[found] == wanted, self.rollout[field].ravel()[places[found]], np.nan)

    @cached_property
    def _distinct_targets(self) -> tuple[np.ndarray, np.ndarray]:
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
    terminated, truncated = (valid & (rollout.get(flag, 0) > 0) for flag in ("terminated", "truncated"))
    zeroed = {key: np.where(valid, rollout[key], 0) for key in _BY_STEP if key in rollout}
    return {
        **rollout,
        **zeroed,
        "valid": valid,
        "terminated": terminated,
        "truncated": truncated & ~terminated,
    }
