"""One seed's curves as the rules of findings read them, with its return measured against its own noise."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rollscope.core.host.scores import final_score
from rollscope.diagnosis.findings import keys
from rollscope.diagnosis.findings.group_keys import REWARD
from rollscope.diagnosis.findings.history import Curve, Seed
from rollscope.diagnosis.verdicts import CannotTell

LEAST_REPORTS = 8
FAIR_TRIAL_STEPS = 200_000
# A new policy is uniform over its actions, or a unit Gaussian in each dimension.
_NEW_ENTROPIES = np.concatenate([np.log(np.arange(2, 21)), np.arange(1, 33) * np.log(2 * np.pi * np.e) / 2])


class Conclusion(NamedTuple):
    """A rule's answer. Its message says what was seen, what that usually means, and what to try."""

    step: int
    message: str


class Trend:
    """The returns under `name`, which must have a value.

    Attributes:
        smooth: The mean of each `width` reports in a row.
        end: The final score, as results give it.
        noise: The standard deviation of one report's mean.
        spread: That of one episode's return.
    """

    def __init__(self, seed: Seed, name: str) -> None:
        self.name = name
        self.curve = seed.curve(f"{name}/mean")
        values = self.curve.values
        self.reports = len(values)
        self.width = min(max(self.reports // 10, 1), 5)
        self.smooth = np.convolve(values, np.full(self.width, 1 / self.width), "valid")
        self.start, self.end = float(self.smooth[0]), final_score(*self.curve, self.curve.steps[-1])
        self.noise = float(np.diff(values).std()) / math.sqrt(2) if self.reports > 1 else 0.0
        within, highs, lows = (seed.curve(f"{name}/{each}").values for each in ("std", "max", "min"))
        self.spread = math.hypot(self.noise, np.sqrt(np.mean(within**2)) if within.size else 0)
        self.extremes = (float(lows.min()), float(highs.max())) if lows.size and highs.size else None
        self._rounding = 1e-4 * float(abs(values).max())

    def is_clear(self, change: float, spreads: float = 1, errors: float = 5) -> bool:
        """Tell whether a change between smoothed values exceeds that many spreads and standard errors."""
        luck = errors * self.noise * math.sqrt(2 / self.width)
        return change > max(luck, spreads * self.spread, self._rounding)

    @property
    def gain(self) -> float:
        """The rise from the lowest early level, since the first episodes to end may be the lucky ones."""
        return self.end - float(self.smooth[: len(self.smooth) // 3 + 1].min())

    @property
    def creeps_up(self) -> bool:
        """Whether the last quarter is above the first, however slightly, by more than noise."""
        early, late = self.curve.part(0.05, 0.3), self.curve.part(0.75, 1)
        error = self.noise * math.sqrt(1 / len(early) + 1 / len(late))
        return late.mean() - early.mean() > max(2.5 * error, self._rounding)

    @property
    def is_constant(self) -> bool:
        return max(self.spread, np.ptp(self.curve.values)) <= self._rounding

    @property
    def headroom(self) -> float | None:
        """How far the best episode is above the usual one, for each unit that the worst is below it."""
        if self.extremes is None:
            return None
        (low, high), usual = self.extremes, float(self.curve.values.mean())
        return (high - usual) / max(usual - low, self._rounding, 1e-30)

    def step_of(self, index: int) -> int:
        """Give the step at the middle of a smoothed value."""
        return int(self.curve.steps[index + self.width // 2])


class RunCurves:
    """One seed's records, and the run's hyperparameters.

    Attributes:
        is_whole: Whether the records go back to the run's start.
        any_returns: Those of training, or else those of evaluation, or else the rewards of groups.
    """

    def __init__(self, seed: Seed, config: Mapping[str, object]) -> None:
        self.seed, self.config = seed, config
        steps = [row.step for row in seed.rows[:2]]
        self.is_whole = len(steps) < 2 or steps[0] <= 2 * (steps[1] - steps[0])
        self.evaluation = self._trend(keys.EVAL_RETURN)
        self.any_returns = self._trend(keys.RETURN) or self.evaluation or self._trend(REWARD)

    def curve(self, key: str, flag: str) -> Curve:
        """Give a curve that the rule needs, or else ask for the flag that logs it."""
        curve = self.seed.curve(key)
        if not curve.values.size:
            raise CannotTell(f"{key} ({flag})")
        return curve

    @property
    def returns(self) -> Trend:
        """The returns, if there are enough for a trend."""
        if self.any_returns is None:
            raise CannotTell(f"{keys.RETURN}/mean (EPISODES)")
        if self.any_returns.reports < LEAST_REPORTS:
            raise CannotTell(f"{LEAST_REPORTS} reports with finished episodes")
        return self.any_returns

    @property
    def all_returns(self) -> Trend:
        """The returns, if they go back to the start, since the later part of a good run is flat too."""
        returns = self.returns
        if not self.is_whole:
            raise CannotTell("the records from before the resume")
        return returns

    @cached_property
    def fall(self) -> int | None:
        """Where the smoothed return last fell through half of its gain, if it then stayed down."""
        returns = self.returns
        peak = float(returns.smooth.max())
        gain, late = peak - returns.start, returns.curve.part(0.85, 1)
        lost = peak - late.mean()
        # The peak is the luckiest of many values, so a partial fall must stand out further from the noise.
        has_fallen = lost >= 0.75 * gain or (lost > gain / 2 and returns.is_clear(lost, errors=7))
        if len(late) < 3 or not returns.is_clear(gain) or not has_fallen:
            return None
        index = int(np.flatnonzero(returns.smooth > peak - gain / 2)[-1]) + 1
        return index if index < len(returns.smooth) else None

    def gained_under(self, spreads: float) -> bool:
        """Tell whether the return rose by fewer spreads, though it was not at its best from the start."""
        returns = self.all_returns
        rose = returns.is_clear(returns.gain, spreads, errors=2)
        return not rose and self.fall is None and not self.looks_solved

    @property
    def is_flat(self) -> bool:
        return self.gained_under(0.5)

    @property
    def had_a_fair_trial(self) -> bool:
        return self.returns.curve.steps[-1] >= FAIR_TRIAL_STEPS

    @property
    def went_badly(self) -> bool:
        return self.fall is not None or (self.gained_under(1) and (self.had_a_fair_trial or self.has_fallen))

    @property
    def looks_solved(self) -> bool:
        """Whether episodes are alike, or fall short more than they excel, as they do near the best."""
        returns = self.returns
        if returns.is_constant:
            return not self.has_no_reward
        if self.has_fallen or (self.began_untrained and returns.end < 0):
            return False
        headroom = returns.headroom
        return returns.spread < 0.05 * abs(returns.end) or (headroom is not None and headroom < 0.7)

    @property
    def began_untrained(self) -> bool:
        entropies = self.seed.curve(keys.ENTROPY).values
        return bool(entropies.size and abs(_NEW_ENTROPIES - entropies[0]).min() < 0.02)

    @property
    def has_no_reward(self) -> bool:
        """Whether every episode got nothing, or only the cost of running into the time limit."""
        returns, truncated = self.returns, self.seed.curve(keys.TRUNCATED).values
        is_zero_sum = self.seed.curve(keys.PARTS_SPREAD).values.any()
        timed_out = returns.end < 0 and truncated.size > 0 and truncated.min() == 1
        return returns.is_constant and not is_zero_sum and bool(returns.end == 0 or timed_out)

    @property
    def has_fallen(self) -> bool:
        """Whether the return is below its start, unless the first episodes to end were just shorter."""
        returns, lengths = self.returns, self.seed.curve(keys.LENGTH)
        is_fair = lengths.values.size > 0 and lengths.values[0] >= 0.8 * lengths.part(0.9, 1).mean()
        return bool(is_fair) and returns.is_clear(returns.start - returns.end)

    def _trend(self, name: str) -> Trend | None:
        return Trend(self.seed, name) if self.seed.curve(f"{name}/mean").values.size else None
