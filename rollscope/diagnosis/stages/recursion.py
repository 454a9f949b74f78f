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
    """The terms of the recursion at each `[time, env]`, and the steps at which it should hold."""

    advantage: np.ndarray
    value: np.ndarray
    reward: np.ndarray
    next_value: np.ndarray
    next_advantage: np.ndarray
    steps: np.ndarray

    @classmethod
    def within_episodes(cls, update: Update, advantage: np.ndarray) -> Self:
        """Take the steps that are not next to an end, so that a misplaced mask cannot spoil the fit."""
        going, value = update.going, update.rollout["value"]
        inside = going & shifted(going, 1) & shifted(going, -1)
        return cls(
            advantage, value, update.rollout["reward"], shifted(value, 1), shifted(advantage, 1), inside
        )

    def also(
        self, steps: np.ndarray, next_value: np.ndarray | float, next_advantage: np.ndarray | float
    ) -> Self:
        """Add steps that go on from these terms."""
        return replace(
            self,
            next_value=np.where(steps, next_value, self.next_value),
            next_advantage=np.where(steps, next_advantage, self.next_advantage),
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
        return self.fit.error <= self.tolerance

    @property
    def doubts(self) -> np.ndarray:
        """How far each weight may be off. What the fit leaves over may be no noise, but a bias."""
        return self.fit.doubts * (3 * np.linalg.norm(self.fit.residual) + self.rounding)

    def beats(self, other: Self) -> bool:
        """Tell whether this fits exactly, and the other clearly does not."""
        return self.holds and 20 * (self.fit.error + self.rounding) < other.fit.error


def with_usual_rewards(plain: Recursion) -> tuple[str, Recursion]:
    """Find the usual change of the rewards under which the recursion fits best."""
    best = "", plain
    for words, reward in () if plain.fit.error <= 4 * plain.rounding else _changed_rewards(plain):
        changed = replace(plain, reward=reward, steps=plain.steps & np.isfinite(reward))
        if changed.steps.sum() >= LEAST_STEPS and changed.holds and 3 * changed.fit.error < best[1].fit.error:
            best = words, changed
    return best


def _changed_rewards(plain: Recursion) -> Iterator[tuple[str, np.ndarray]]:
    reward = plain.reward
    for limit in _REWARD_LIMITS:
        if limit < abs(reward).max():
            yield f"rewards clipped to ±{limit}", reward.clip(-limit, limit)
    yield "the rewards' signs", np.sign(reward)
    if plain.steps.sum() >= 3 * plain.steps.any(axis=1).sum():
        yield "rewards with a running scale", reward * _scales_by_time(plain)


def _scales_by_time(plain: Recursion) -> np.ndarray:
    """Fit a scale of the rewards for each time, which all envs share. It is NaN where nothing shows it."""
    reward = np.where(plain.steps, plain.reward, 0)

    def scales(array: np.ndarray) -> np.ndarray:
        return (array * reward).sum(axis=1, keepdims=True) / np.square(reward).sum(axis=1, keepdims=True)

    terms = (plain.advantage + plain.value - plain.next_value, plain.next_value, plain.next_advantage)
    rests = ((term - np.nan_to_num(scales(term)) * reward)[plain.steps] for term in terms)
    shortfall, decay = fit(*rests).weights
    return abs(scales(terms[0] - shortfall * terms[1] - decay * terms[2]))
