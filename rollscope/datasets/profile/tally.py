"""Keep mergeable statistics for many groups at once, so that no reward has to be kept."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import compress
from typing import Self

import numpy as np

from rollscope.core.records import HISTOGRAM_BINS, Histogram
from rollscope.datasets.config import ASSUMED_THRESHOLD, Rules
from rollscope.datasets.formats.batch import UNMARKED, Batch, Flags, Floats, Indices, component_columns
from rollscope.datasets.profile.verdicts import VERDICTS, judge, passes, same
from rollscope.diagnosis.findings.group_keys import ACCURACY
from rollscope.reducers.histograms import bin_indices

Votes = Counter[tuple[str, bool]]
"""How many scored rollouts gave each answer, and whether it passed."""

_COMPONENT, _VOTES = "component/", "votes"
_MERGE = {"min": np.minimum, "max": np.maximum, "longest": np.maximum}  # all others add up
_BLANK = {"min": np.inf, "max": -np.inf, "longest": -np.inf, _VOTES: Votes()}
_MOST_DISTINCT_REWARDS = 2**14


class Tally:
    """Holds one array for each statistic, with one entry for each group.

    `spread` is the centred second moment, and `with_<name>` counts the rollouts that have `<name>`.
    `graded` counts the scored rollouts, and those whose advantages tell only if their group has `signal`.
    Reward components and votes get their columns when they are first met.
    """

    def __init__(self, columns: dict[str, np.ndarray]) -> None:
        self._columns = columns

    def __len__(self) -> int:
        return len(self["rollouts"])

    def __getitem__(self, name: str) -> Floats:
        return self._columns[name]

    @classmethod
    def of(cls, batch: Batch, pass_threshold: float | None, known_components: Iterable[str] = ()) -> Self:
        """Make a group of each rollout."""
        names = "reward", "input_tokens", "output_tokens", "cut_off", "signal"
        reward, read, written, cut_off, signal = (batch.numbers[name].copy() for name in names)
        passed = passes(reward, ASSUMED_THRESHOLD if pass_threshold is None else pass_threshold)
        scored, has_length = ~np.isnan(reward), written >= 0
        graded = scored | ~np.isnan(signal)
        columns = {
            "rollouts": np.ones(len(reward)),
            "scored": scored,
            "graded": graded,
            "signal": signal == 1,
            "passes": passed,
            "unmarked": cut_off == UNMARKED,
            "total": np.where(scored, reward, 0),
            "spread": np.zeros(len(reward)),
            "min": np.fmin(reward, np.inf),
            "max": np.fmax(reward, -np.inf),
            "longest": np.fmax(written, -np.inf),
            "squared_tokens": np.where(has_length & scored, written**2, 0),
            "tokens_times_reward": np.where(has_length & scored, written * reward, 0),
        }
        measures = {
            "cut_off": (cut_off, cut_off >= 0),
            "input_tokens": (read, read >= 0),
            "output_tokens": (written, has_length),
            "output_tokens_passed": (written, has_length & passed),
            "output_tokens_failed": (written, has_length & scored & ~passed),
        }
        for name, scores in component_columns(batch.components, known_components).items():
            measures[_COMPONENT + name] = scores, graded & ~np.isnan(scores)
        for name, (measure, known) in measures.items():
            columns |= {name: np.where(known, measure, 0), f"with_{name}": known}
        columns = {name: np.asarray(column, np.float64) for name, column in columns.items()}
        if voters := [at for at, answer in enumerate(batch.answers) if answer is not None and scored[at]]:
            columns[_VOTES] = _blank(_VOTES, len(reward))
            columns[_VOTES][voters] = [_one_vote(str(batch.answers[at]), passed.item(at)) for at in voters]
        return cls(columns)

    @property
    def components(self) -> list[str]:
        """List their names. One more than `MOST_COMPONENTS` means that some were left out."""
        return [name.removeprefix(_COMPONENT) for name in self._columns if name.startswith(_COMPONENT)]

    @property
    def votes(self) -> Sequence[Votes]:
        """List each group's votes, or none if no rollout has an answer, which suggests a wrong field."""
        votes = list(self._columns.get(_VOTES, ()))
        return votes if any(answer != "" for own in votes for answer, _ in own) else []

    def absorb(self, groups: Indices, other: "Tally") -> None:
        """Merge `other`'s i-th entry into group `groups[i]`, growing as needed."""
        if (missing := groups.max(initial=-1) + 1 - len(self)) > 0:
            more = max(missing, len(self) // 2)
            for name, column in self._columns.items():
                self._columns[name] = np.concatenate([column, _blank(name, more)])
        count_before, mean_before = self["scored"][groups], self._mean_or_zero(groups)
        for name, column in other._columns.items():
            if name not in self._columns:
                self._columns[name] = _blank(name, len(self))
            if name != "spread":
                _MERGE.get(name, np.add).at(self[name], groups, column)
        mean = self._mean_or_zero(groups)
        # Chan's update. `+=` applies once to a group that is named many times, and `add.at` every time.
        self["spread"][groups] += count_before * (mean_before - mean) ** 2
        shift = other._mean_or_zero(slice(None)) - mean
        np.add.at(self["spread"], groups, other["spread"] + other["scored"] * shift**2)

    def take(self, groups: Indices | slice) -> "Tally":
        return Tally({name: column[groups] for name, column in self._columns.items()})

    def merged(self, groups: Indices, size: int) -> "Tally":
        """Make a tally of `size` groups, in which this one's i-th entry is part of `groups[i]`."""
        merged = Tally({name: _blank(name, size) for name in self._columns})
        merged.absorb(groups, self)
        return merged

    def average(self, measure: str) -> Floats:
        """Give each group's mean of a measure, such as `input_tokens` or `component/<name>`, or else NaN."""
        return ratio(self[measure], self[f"with_{measure}"])

    def pass_rate(self) -> Floats:
        return ratio(self["passes"], self["scored"])

    def mean(self) -> Floats:
        # Rounding must not move the mean of equal rewards away from them.
        return np.clip(ratio(self["total"], self["scored"]), self["min"], self["max"])

    def std(self) -> Floats:
        return np.where(self["min"] == self["max"], 0.0, np.sqrt(ratio(self["spread"], self["scored"])))

    def with_ending(self) -> Floats:
        """Count the rollouts that say whether they were cut off. No mark is a no, if others have one."""
        return self["with_cut_off"] + self["unmarked"] * self["with_cut_off"].any()

    def verdicts(self, rules: Rules) -> Indices:
        """Give each group's verdict, as an index into `VERDICTS`."""
        by_rewards = judge(self["scored"], self["min"], self["max"], rules.threshold, rules.min_rollouts)
        by_advantages = np.where(self["signal"] > 0, VERDICTS.index("mixed"), VERDICTS.index("constant"))
        return np.where(self["graded"] - self["scored"] >= rules.min_rollouts, by_advantages, by_rewards)

    def lacks_signal(self) -> Flags:
        return (self["signal"] == 0) & ((self["scored"] == 0) | same(self["min"], self["max"]))

    def _mean_or_zero(self, groups: Indices | slice) -> Floats:
        return self["total"][groups] / np.maximum(self["scored"][groups], 1)


def ratio(part: Floats, whole: Floats) -> Floats:
    """Divide, with NaN where `whole` is 0."""
    return np.divide(part, whole, out=np.full(np.shape(part), np.nan), where=whole > 0)


@lru_cache(maxsize=2**10)
def _one_vote(answer: str, passed: bool) -> Votes:
    return Counter({(answer, passed): 1})


def _blank(name: str, size: int) -> np.ndarray:
    return np.full(size, _BLANK.get(name, 0.0))


class RewardCounts:
    """Counts how often each reward occurs. When there are very many, they are rounded to a fine grid."""

    def __init__(self) -> None:
        self._failures = {0.0, -1.0}  # the one reward other than 1, of those that it may still be
        self._values, self._counts = np.zeros(0), np.zeros(0)
        self._low, self._high = math.inf, -math.inf

    @property
    def is_pass_or_fail(self) -> bool:
        """Say whether a reward of 1 plainly passes: the only other is 0 or -1, and no part says otherwise."""
        return bool(self._failures)

    def add(self, batch: Batch) -> None:
        rewards = batch.numbers["reward"]
        values, counts = np.unique(rewards[~np.isnan(rewards)], return_counts=True)
        self._failures = {low for low in self._failures if (same(values, low) | same(values, 1)).all()}
        if self._failures and _may_pass_wrongly(batch):
            self._failures = set()
        self._low, self._high = float(values.min(initial=self._low)), float(values.max(initial=self._high))
        self._count(np.append(self._values, values), np.append(self._counts, counts))
        if len(self._values) > _MOST_DISTINCT_REWARDS:
            grid = 2.0 ** math.ceil(math.log2(2 * (self._high - self._low) / _MOST_DISTINCT_REWARDS))
            self._count((np.floor(self._values / grid) + 0.5) * grid, self._counts)

    def histogram(self) -> Histogram | None:
        if not len(self._values):
            return None
        counts = np.bincount(bin_indices(self._values, self._low, self._high), self._counts, HISTOGRAM_BINS)
        return Histogram.between(self._low, self._high, counts.astype(int).tolist())

    def _count(self, values: Floats, counts: Floats) -> None:
        self._values, which = np.unique(values, return_inverse=True)
        self._counts = np.bincount(which, counts).astype(float)


def _may_pass_wrongly(batch: Batch) -> bool:
    """Say whether a reward of 1 may be earned without a right answer, as by the format alone."""
    of_ones = filter(None, compress(batch.components, (batch.numbers["reward"] == 1).tolist()))
    zeros = {name for scores in of_ones for name, score in scores.items() if score == 0}
    return bool(batch.numbers["is_sum"].any()) or any(map(ACCURACY.fullmatch, zeros))
