"""Fits the recursion of GAE to a rollout.

With a prime for the next step, A + V = c·r + γ·V′ + γλ·A′ within an episode. Where an episode terminates,
the last two terms are dropped. The fit gives γ, λ and the rewards' scale c.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from rollscope.diagnosis.stages.fits import Fit, fit, precision
from rollscope.diagnosis.stages.update import Update, shifted

LEAST_STEPS = 30
_REWARD_LIMITS = (0.5, 1, 2, 5, 10, 100)
_SECOND_PASS = 2e-3
"""The relative error of next values that a loop computes again, with a GPU's rounding."""


@dataclass(frozen=True)
class Recursion:
    """The terms of the recursion at each `[time, env]`, and the steps at which it should hold.

    Attributes:
        changes: What was done to the rollout's rewards, in words.
    """

    advantage: np.ndarray
    value: np.ndarray
    reward: np.ndarray
    next_value: np.ndarray
    next_advantage: np.ndarray
    steps: np.ndarray
    changes: str = ""

    @classmethod
    def within_episodes(cls, update: Update, advantage: np.ndarray) -> Self:
        """Take the steps that are not next to an end, so that a misplaced mask cannot spoil the fit."""
        going, value, reward = update.going, update.rollout["value"], update.rollout["reward"]
        inside = going & shifted(going, 1) & shifted(going, -1)
        return cls(advantage, value, reward, shifted(value, 1), shifted(advantage, 1), inside)

    def also(self, steps: np.ndarray, value: np.ndarray | float, advantage: np.ndarray | float = 0) -> Self:
        """Add steps that go on from this next value and next advantage."""
        return replace(
            self,
            next_value=np.where(steps, value, self.next_value),
            next_advantage=np.where(steps, advantage, self.next_advantage),
            steps=self.steps | (steps & np.isfinite(self.reward)),
        )

    @cached_property
    def fit(self) -> Fit:
        """The weights c, γ and γλ. Where the data leave γ open, it comes out near 1."""
        target = self.advantage + self.value - self.next_value
        columns = (self.reward, self.next_value, self.next_advantage)
        found = fit(target[self.steps], *(column[self.steps] for column in columns))
        return found._replace(weights=found.weights + np.array([0, 1, 0]))

    @cached_property
    def size(self) -> float:
        return float((abs(self.value) + abs(self.advantage)).max())

    @cached_property
    def rounding(self) -> float:
        return 2 * precision(self.value, self.advantage) * self.size

    @property
    def tolerance(self) -> float:
        return self.rounding + _SECOND_PASS * self.size

    @property
    def holds(self) -> bool:
        return bool(self.steps.sum() >= LEAST_STEPS) and self.fit.error <= self.tolerance

    @property
    def margins(self) -> np.ndarray:
        """How far each weight may be off. What the fit leaves over may be no noise, but a bias."""
        return self.fit.sensitivities * (3 * np.linalg.norm(self.fit.residual) + self.rounding)

    @property
    def is_in_range(self) -> bool:
        """Whether γ and λ may lie between 0 and 1, and the rewards' scale may be positive."""
        (scale, gamma, decay), margins = self.fit.weights, self.margins + 0.002
        is_discounted = -margins[2] <= decay <= min(gamma + margins[1], 1) + margins[2]
        return bool(scale >= -margins[0] and gamma <= 1 + margins[1] and is_discounted)

    @property
    def value_changes(self) -> np.ndarray:
        return abs(self.next_value - self.value)[self.steps]

    @cached_property
    def bootstraps(self) -> np.ndarray:
        """What each step would have bootstrapped from, if it is the last of its scan."""
        scale, gamma, _ = self.fit.weights
        return (self.advantage + self.value - scale * self.reward) / gamma

    @cached_property
    def bootstraps_nearby(self) -> np.ndarray:
        """Whether that is as near to the step's own value as a next value could be."""
        reach = 2 * np.quantile(self.value_changes, 0.99) + self.tolerance
        return abs(self.bootstraps - self.value) <= reach + self.margins[0] * abs(self.reward)

    def beats(self, *others: Self) -> bool:
        """Tell whether this fits exactly, and the others clearly do not."""
        return self.holds and all(20 * (self.fit.error + self.rounding) < each.fit.error for each in others)

    def with_usual_rewards(self) -> Self:
        """Find the usual change of the rewards under which the recursion fits best."""
        best, is_exact = self, self.holds and self.fit.error <= 4 * self.rounding
        for words, reward in () if is_exact else self._changed_rewards():
            changed = replace(self, reward=reward, steps=self.steps & np.isfinite(reward), changes=words)
            if changed.holds and 3 * changed.fit.error < best.fit.error:
                best = changed
        return best

    def _changed_rewards(self) -> Iterator[tuple[str, np.ndarray]]:
        for limit in _REWARD_LIMITS:
            if limit < abs(self.reward).max():
                yield f"rewards clipped to ±{limit}", self.reward.clip(-limit, limit)
        yield "the rewards' signs", np.sign(self.reward)
        if self.steps.sum() >= 3 * self.steps.any(axis=1).sum():
            yield "rewards with a running scale", self.reward * self._scales_by_time()

    def _scales_by_time(self) -> np.ndarray:
        """Fit the rewards' scale at each time, which all envs share. It is NaN where nothing shows it."""
        reward = np.where(self.steps, self.reward, 0)

        def scales(array: np.ndarray) -> np.ndarray:
            return (array * reward).sum(axis=1, keepdims=True) / np.square(reward).sum(axis=1, keepdims=True)

        terms = (self.advantage + self.value - self.next_value, self.next_value, self.next_advantage)
        rests = ((term - np.nan_to_num(scales(term)) * reward)[self.steps] for term in terms)
        shortfall, decay = fit(*rests).weights
        return abs(scales(terms[0] - shortfall * terms[1] - decay * terms[2]))
