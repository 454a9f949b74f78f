"""Mergeable statistics for many groups at once, so that no reward has to be kept."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from rollscope.core.records import HISTOGRAM_BINS, Histogram
from rollscope.datasets.formats.batch import UNMARKED, Extra, TaskId
from rollscope.datasets.profile.verdicts import VERDICTS, Rules, judge, passes, same
from rollscope.diagnosis.findings.group_keys import ACCURACY
from rollscope.reducers.histograms import bin_indices

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
Votes = Counter[tuple[TaskId, bool]]
"""How many scored rollouts gave each answer, and whether it passed."""

MOST_COMPONENTS = 64

_SUMS = (
    "rollouts", "scored", "graded", "signal", "passes", "total", "cut_off", "with_cut_off", "unmarked",
    "input_tokens", "with_input_tokens", "output_tokens", "with_output_tokens",
    "passed_tokens", "with_passed_tokens", "failed_tokens", "with_failed_tokens",
    "squared_tokens", "tokens_times_reward",
)  # fmt: skip
_EMPTY = dict.fromkeys((*_SUMS, "spread"), 0.0) | {"min": np.inf, "max": -np.inf, "longest": -np.inf}
_COMPONENT, _VOTES = "component/", "votes"
_NO_VOTES: Votes = Counter()
_MOST_DISTINCT_REWARDS = 2**14


class Tally:
    """One array for each statistic, with one entry for each group.

    `spread` is the centred second moment, and `with_<name>` counts the rollouts that have `<name>`.
    `graded` counts the scored rollouts, and those whose advantages tell only if their group has `signal`.
    Reward components and votes get their columns when they are first met.
    """

    def __init__(self, size: int = 0, columns: dict[str, NDArray[Any]] | None = None) -> None:
        self._columns = columns or {name: _blank(name, size) for name in _EMPTY}

    def __len__(self) -> int:
        return len(self["rollouts"])

    def __getitem__(self, name: str) -> Floats:
        return self._columns[name]

    @classmethod
    def of_rollouts(cls, values: Floats, pass_threshold: float, extras: Sequence[Extra | None] = ()) -> Self:
        """Make a group of each row of a batch's values."""
        reward, read, written, cut_off = values.T
        scored, passed = ~np.isnan(reward), passes(reward, pass_threshold)
        signal = np.array([extra and extra.has_signal for extra in extras] or np.nan, float)
        graded = scored | ~np.isnan(signal)
        columns = {
            "rollouts": np.ones(len(values)),
            "scored": scored,
            "graded": graded,
            "signal": graded & (signal == 1),
            "passes": passed,
            "total": np.where(scored, reward, 0),
            "unmarked": cut_off == UNMARKED,
            "spread": np.zeros(len(values)),
            "min": np.fmin(reward, np.inf),
            "max": np.fmax(reward, -np.inf),
            "longest": np.fmax(written, -np.inf),
        }
        measures = {
            "cut_off": (cut_off, cut_off >= 0),
            "input_tokens": (read, read >= 0),
            "output_tokens": (written, written >= 0),
            "passed_tokens": (written, (written >= 0) & passed),
            "failed_tokens": (written, (written >= 0) & scored & ~passed),
        }
        is_paired = (written >= 0) & scored
        columns["squared_tokens"] = np.where(is_paired, written**2, 0)
        columns["tokens_times_reward"] = np.where(is_paired, written * reward, 0)
        parts = [(extra and extra.components) or {} for extra in extras]
        for name in list(dict.fromkeys(name for part in parts for name in part))[: MOST_COMPONENTS + 1]:
            scores = np.array([part.get(name, np.nan) for part in parts])
            measures[_COMPONENT + name] = scores, graded & ~np.isnan(scores)
        for name, (measure, known) in measures.items():
            columns |= {name: np.where(known, measure, 0), f"with_{name}": known}
        tally = cls(columns={name: np.asarray(column, np.float64) for name, column in columns.items()})
        if voters := [
            (at, e.answer) for at, e in enumerate(extras) if e and e.answer is not None and scored[at]
        ]:
            votes = tally._columns[_VOTES] = _blank(_VOTES, len(values))
            for at, answer in voters:
                votes[at] = _one_vote(answer, bool(passed[at]))
        return tally

    @property
    def components(self) -> list[str]:
        """List their names. One more than `MOST_COMPONENTS` means that some were left out."""
        return [name.removeprefix(_COMPONENT) for name in self._columns if name.startswith(_COMPONENT)]

    @property
    def votes(self) -> Sequence[Votes]:
        """List each group's votes, or nothing unless some rollout says what its answer was."""
        return self._columns.get(_VOTES, ())  # type: ignore[return-value]

    @property
    def has_answers(self) -> bool:
        """Say whether any rollout has one. If not, the field is probably wrong, and maj@k would mislead."""
        return any(answer != "" for votes in self.votes for answer, _ in votes)

    def component(self, name: str) -> Floats:
        """Give each group's mean, or NaN."""
        return self.ratio(_COMPONENT + name, f"with_{_COMPONENT}{name}")

    def verdicts(self, rules: Rules) -> Indices:
        """Give each group's verdict, as an index into `VERDICTS`."""
        by_rewards = judge(self["scored"], self["min"], self["max"], rules.threshold, rules.min_rollouts)
        by_advantages = np.where(self["signal"] > 0, VERDICTS.index("mixed"), VERDICTS.index("constant"))
        return np.where(self["graded"] - self["scored"] >= rules.min_rollouts, by_advantages, by_rewards)

    def lacks_signal(self) -> NDArray[np.bool_]:
        return (self["signal"] == 0) & ((self["scored"] == 0) | same(self["min"], self["max"]))

    def absorb(self, groups: Indices, other: "Tally") -> None:
        """Merge `other`'s i-th entry into group `groups[i]`, growing as needed."""
        if len(groups) and (missing := groups.max() + 1 - len(self)) > 0:
            more = max(missing, len(self) // 2)
            for name, column in self._columns.items():
                self._columns[name] = np.concatenate([column, _blank(name, more)])
        known = self.components
        for name in [name for name in other.components if name not in known][
            : MOST_COMPONENTS + 1 - len(known)
        ]:
            for column_name in (_COMPONENT + name, f"with_{_COMPONENT}{name}"):
                self._columns[column_name] = np.zeros(len(self))
        if len(other.votes) and _VOTES not in self._columns:
            self._columns[_VOTES] = _blank(_VOTES, len(self))
        count_before, mean_before = self["scored"][groups], self._mean_or_zero(groups)
        for name in self._columns.keys() & other._columns.keys() - {"spread", "min", "max", "longest"}:
            np.add.at(self[name], groups, other[name])
        np.minimum.at(self["min"], groups, other["min"])
        np.maximum.at(self["max"], groups, other["max"])
        np.maximum.at(self["longest"], groups, other["longest"])
        mean = self._mean_or_zero(groups)
        # Chan's update. `+=` applies once to a group that is named many times, and `add.at` every time.
        self["spread"][groups] += count_before * (mean_before - mean) ** 2
        shift = other._mean_or_zero(slice(None)) - mean
        np.add.at(self["spread"], groups, other["spread"] + other["scored"] * shift**2)

    def entry(self, group: int) -> dict[str, Any]:
        return {name: column.item(group) for name, column in self._columns.items()}

    def take(self, groups: Indices | slice) -> "Tally":
        return Tally(columns={name: column[groups] for name, column in self._columns.items()})

    def merged(self, groups: Indices, size: int) -> "Tally":
        """Make a tally of `size` groups, in which this one's i-th entry is part of `groups[i]`."""
        merged = Tally(size)
        merged.absorb(groups, self)
        return merged

    def ratio(self, part: str, whole: str) -> Floats:
        """Divide, with NaN where `whole` is 0."""
        return np.divide(self[part], self[whole], out=np.full(len(self), np.nan), where=self[whole] > 0)

    def mean(self) -> Floats:
        # Rounding must not move the mean of equal rewards away from them.
        return np.clip(self.ratio("total", "scored"), self["min"], self["max"])

    def std(self) -> Floats:
        return np.where(self["min"] == self["max"], 0.0, np.sqrt(self.ratio("spread", "scored")))

    def _mean_or_zero(self, groups: Indices | slice) -> Floats:
        return self["total"][groups] / np.maximum(self["scored"][groups], 1)


@lru_cache(maxsize=2**10)
def _one_vote(answer: TaskId, passed: bool) -> Votes:
    return Counter({(answer, passed): 1})


def _blank(name: str, size: int) -> NDArray[Any]:
    column = np.empty(size, object if name == _VOTES else np.float64)
    column.fill(_NO_VOTES if name == _VOTES else _EMPTY.get(name, 0.0))
    return column


def _belies_a_pass(reward: float, extra: Extra | None) -> bool:
    """Say whether a reward of 1 may be earned without a right answer, as by the format alone."""
    if extra is None or extra.is_sum:
        return extra is not None
    parts = (extra.components or {}) if reward == 1 else {}
    return any(score == 0 and ACCURACY.fullmatch(name) for name, score in parts.items())


class RewardCounts:
    """How often each reward occurs. When there are very many, they are rounded to a fine grid."""

    def __init__(self) -> None:
        self._failures = {0.0, -1.0}  # the one reward other than 1, of those that it may still be
        self._counts: Counter[float] = Counter()
        self._grid = 0.0
        self._low, self._high = math.inf, -math.inf

    @property
    def is_pass_or_fail(self) -> bool:
        """Say whether a reward of 1 plainly passes: the only other is 0 or -1, and no part says otherwise."""
        return bool(self._failures)

    def add(self, rewards: Floats, extras: Sequence[Extra | None] = ()) -> None:
        values, counts = np.unique(rewards[~np.isnan(rewards)], return_counts=True)
        self._failures = {low for low in self._failures if (same(values, low) | same(values, 1)).all()}
        if self._failures and any(map(_belies_a_pass, rewards.tolist(), extras)):
            self._failures = set()
        if not len(values):
            return
        self._low, self._high = min(self._low, float(values[0])), max(self._high, float(values[-1]))
        self._count(values, counts)
        if len(self._counts) > _MOST_DISTINCT_REWARDS:
            self._grid = 2.0 ** math.ceil(math.log2(2 * (self._high - self._low) / _MOST_DISTINCT_REWARDS))
            fine, self._counts = self._counts, Counter()
            self._count(np.array(list(fine)), np.array(list(fine.values())))

    def histogram(self) -> Histogram | None:
        if not self._counts:
            return None
        bins = bin_indices(np.array(list(self._counts)), self._low, self._high)
        counts = np.bincount(bins, list(self._counts.values()), HISTOGRAM_BINS)
        return Histogram.between(self._low, self._high, counts.astype(int).tolist())

    def _count(self, values: Floats, counts: Indices) -> None:
        if self._grid:
            values = (np.floor(values / self._grid) + 0.5) * self._grid
        for value, count in zip(values.tolist(), counts.tolist(), strict=True):
            self._counts[value] += count
