"""The final score, by which the console, the trackers and `rollscope plot` all judge a run.

A seed's score is the mean under its curve over the last tenth of its steps. A setting's score is the IQM of
its seeds' scores, in which a seed that diverged counts as the worst.
"""

import bisect
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from rollscope.core.host.seeds import interquartile_mean, interval
from rollscope.core.logger import Outcome
from rollscope.core.records import SUMMARY_RUN, Record, seed_of

RETURN = "episode/return/mean"
SCORED_SHARE = 0.1
DIVERGED = -math.inf
"""The score of a seed that diverged."""


def first_scored(last_step: float) -> float:
    """Return the step at which the scored part of a run begins."""
    return last_step - last_step * SCORED_SHARE


def final_score(steps: ArrayLike, values: ArrayLike, last_step: float) -> float:
    """Return the mean under a curve over the tenth of the steps before `last_step`.

    It does not depend on how often the run reported. The curve's last value holds until the run ends.
    """
    steps, values = np.asarray(steps, float), np.asarray(values, float)
    start = min(max(first_scored(last_step), steps[0]), last_step)
    grid = np.unique([start, *steps[(start < steps) & (steps < last_step)], last_step])
    heights = np.interp(grid, steps, values / 4)  # a quarter, so that no sum or slope overflows
    mean = np.trapezoid(heights, (grid - start) / (last_step - start)) if len(grid) > 1 else heights[0]
    return 4 * float(np.clip(mean, heights.min(), heights.max()))


def estimate(
    scores: Sequence[float], envs: Sequence[int] | None = None
) -> tuple[float, tuple[float, float] | None]:
    """Return the IQM of scores of which higher is better, and its interval if each env has two seeds."""
    values = np.array(scores, float)
    score = float(interquartile_mean(values, envs))
    seeds = len(values) if envs is None else np.unique_counts(envs).counts.min()
    if score == DIVERGED or seeds < 2:
        return score, None
    # Diverged seeds that the IQM trims away leave it no lower bound: other seeds might not be so lucky.
    low, high = interval(np.maximum(values, values[values > DIVERGED].min()), envs).tolist()
    return score, (DIVERGED if DIVERGED in values else low, high)


def merit(scores: Sequence[float], envs: Sequence[int] | None = None) -> tuple[float, ...]:
    """Order settings by their IQM, and equal ones by how few seeds diverged and how the others did."""
    if not scores:
        return ()
    values = np.array(scores, float)
    finite = values[values > DIVERGED]
    return float(interquartile_mean(values, envs)), len(finite) / len(values), (finite / len(values)).sum()


@dataclass
class Tail:
    """Keeps as much of the end of one seed's curve as its final score needs."""

    steps: list[int] = field(default_factory=list)
    values: list[float] = field(default_factory=list)
    diverged_at: int | None = None

    def add(self, step: int, value: float) -> None:
        if not math.isfinite(value):
            self.diverged_at = step if self.diverged_at is None else self.diverged_at
            return
        place = bisect.bisect_left(self.steps, step)
        self.steps[place:], self.values[place:], self.diverged_at = [step], [value], None
        needless = max(bisect.bisect_right(self.steps, first_scored(step)) - 1, 0)
        del self.steps[:needless], self.values[:needless]

    def score(self, last_step: int) -> float:
        """Return the final score, once a value has been added."""
        return final_score(self.steps, self.values, last_step) if self.diverged_at is None else DIVERGED


class Scoreboard:
    """Follows the returns of runs while they train, to give their outcomes.

    Args:
        resume_step: The step at which the records begin.

    Attributes:
        headlines: The headlines of each group's diagnosis.
    """

    def __init__(self, resume_step: int | None = None) -> None:
        self.headlines: dict[str, Sequence[str]] = {}
        self._last_step = 0
        self._is_resumed = bool(resume_step)
        self._tails: dict[str, dict[int | None, Tail]] = defaultdict(lambda: defaultdict(Tail))
        self._envs: dict[str, str] = {}

    def add(self, record: Record) -> None:
        self._last_step = max(self._last_step, record.step)
        # Where episodes ended but none had a finite reward, the return is NaN.
        value = record.scalars.get(RETURN, math.nan if record.scalars.get("episode/faulty") else None)
        if record.run != SUMMARY_RUN and (record.num_runs > 1 or value is not None):
            self._envs.setdefault(record.group, str(record.settings.get("env", "")))
            tail = self._tails[record.group][seed_of(record)]
            if value is not None:
                tail.add(record.step, value)

    def outcomes(self) -> list[Outcome]:
        """Return the groups env by env, best first. There are none without a return or a diagnosis."""
        tails = (tail for group in self._tails.values() for tail in group.values())
        if not (self.headlines or any(tail.steps or tail.diverged_at is not None for tail in tails)):
            return []
        groups = sorted({**self._tails, **self.headlines}, key=lambda g: merit(self._scores(g)), reverse=True)
        return sorted(map(self._outcome, groups), key=lambda outcome: outcome.env)

    def _scores(self, group: str) -> list[float]:
        """Return the score of every seed, or of none. Some of the seeds would flatter the group."""
        tails = self._tails[group].values()
        return [tail.score(self._last_step) for tail in tails] if all(map(self._has_score, tails)) else []

    def _has_score(self, tail: Tail) -> bool:
        if tail.diverged_at is not None:
            return True
        return bool(tail.steps) and (not self._is_resumed or tail.steps[0] <= first_scored(self._last_step))

    def _outcome(self, group: str) -> Outcome:
        tails, scores = self._tails[group], self._scores(group)
        score, interval = estimate(scores) if scores else (None, None)
        return Outcome(
            group,
            self._envs.get(group, ""),
            self._last_step,
            len(tails) or 1,
            score,
            interval,
            {seed: tail.diverged_at for seed, tail in tails.items() if tail.diverged_at is not None},
            self.headlines.get(group, ()),
        )


def score_text(score: float, digits: int = 4) -> str:
    """Write a score with so many significant digits."""
    if not 1e-4 <= abs(score) < 1e12:
        return f"{score + 0.0:.{digits}g}"
    return f"{score:,.{max(digits - 1 - math.floor(math.log10(abs(score))), 0)}f}"


def outcome_text(outcome: Outcome) -> str:
    """Write the score with its interval, and name the seeds that diverged."""
    text = "none" if outcome.score is None else score_text(outcome.score)
    if outcome.interval:
        text += f" [{', '.join(map(score_text, outcome.interval))}]"
    for seed, step in outcome.diverged_at.items():
        text += f"; {'it' if seed is None else f'seed {seed}'} diverged at step {step:,}"
    return text
