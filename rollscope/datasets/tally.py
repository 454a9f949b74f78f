"""Mergeable statistics for many groups at once, so that no reward has to be kept."""

import math
from collections import Counter
from typing import Self

import numpy as np
from numpy.typing import NDArray

from rollscope.core.records import HISTOGRAM_BINS, Histogram
from rollscope.reducers.histograms import bin_indices

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]

_SUMS = (
    "rollouts", "scored", "passes", "cut_off", "total",
    "input_tokens", "with_input_tokens", "output_tokens", "with_output_tokens",
)  # fmt: skip
_EMPTY = dict.fromkeys((*_SUMS, "spread"), 0.0) | {"min": np.inf, "max": -np.inf, "longest": -np.inf}
_MOST_DISTINCT_REWARDS = 2**14


class Tally:
    """One array for each statistic, with one entry for each group. `spread` is the centred second moment."""

    def __init__(self, size: int = 0) -> None:
        self._columns: dict[str, Floats] = {name: np.full(size, empty) for name, empty in _EMPTY.items()}

    def __len__(self) -> int:
        return len(self["rollouts"])

    def __getitem__(self, name: str) -> Floats:
        return self._columns[name]

    @classmethod
    def of_rollouts(cls, values: Floats, pass_threshold: float) -> Self:
        """A group for each row of a batch's values."""
        reward, read, written, cut_off = values.T
        scored = ~np.isnan(reward)
        columns = {
            "rollouts": np.ones(len(values)),
            "scored": scored,
            "passes": reward >= pass_threshold,
            "cut_off": cut_off,
            "total": np.where(scored, reward, 0),
            "input_tokens": np.fmax(read, 0),
            "with_input_tokens": read >= 0,
            "output_tokens": np.fmax(written, 0),
            "with_output_tokens": written >= 0,
            "spread": np.zeros(len(values)),
            "min": np.fmin(reward, np.inf),
            "max": np.fmax(reward, -np.inf),
            "longest": np.fmax(written, -np.inf),
        }
        tally = cls()
        tally._columns = {name: np.asarray(column, np.float64) for name, column in columns.items()}
        return tally

    def absorb(self, groups: Indices, other: "Tally") -> None:
        """Merge `other`'s i-th entry into group `groups[i]`, growing as needed."""
        if len(groups) and (missing := groups.max() + 1 - len(self)) > 0:
            extra = Tally(max(missing, len(self) // 2))
            self._columns = {name: np.concatenate([self[name], extra[name]]) for name in _EMPTY}
        count_before, mean_before = self["scored"][groups], self._mean_or_zero(groups)
        for name in _SUMS:
            np.add.at(self[name], groups, other[name])
        np.minimum.at(self["min"], groups, other["min"])
        np.maximum.at(self["max"], groups, other["max"])
        np.maximum.at(self["longest"], groups, other["longest"])
        mean = self._mean_or_zero(groups)
        # Chan's update. `+=` applies once to a group that is named many times, and `add.at` every time.
        self["spread"][groups] += count_before * (mean_before - mean) ** 2
        shift = other._mean_or_zero(slice(None)) - mean
        np.add.at(self["spread"], groups, other["spread"] + other["scored"] * shift**2)

    def entry(self, group: int) -> dict[str, float]:
        return {name: column.item(group) for name, column in self._columns.items()}

    def take(self, groups: Indices | slice) -> "Tally":
        taken = Tally()
        taken._columns = {name: column[groups] for name, column in self._columns.items()}
        return taken

    def merged(self, groups: Indices, size: int) -> "Tally":
        """A tally of `size` groups, in which this one's i-th entry is part of `groups[i]`."""
        merged = Tally(size)
        merged.absorb(groups, self)
        return merged

    def ratio(self, part: str, whole: str) -> Floats:
        """NaN where `whole` is 0."""
        return np.divide(self[part], self[whole], out=np.full(len(self), np.nan), where=self[whole] > 0)

    def mean(self) -> Floats:
        # Rounding must not move the mean of equal rewards away from them.
        return np.clip(self.ratio("total", "scored"), self["min"], self["max"])

    def std(self) -> Floats:
        return np.where(self["min"] == self["max"], 0.0, np.sqrt(self.ratio("spread", "scored")))

    def _mean_or_zero(self, groups: Indices | slice) -> Floats:
        return self["total"][groups] / np.maximum(self["scored"][groups], 1)


class RewardCounts:
    """How often each reward occurs. When there are very many, they are rounded to a fine grid."""

    def __init__(self) -> None:
        self.only_zeros_and_ones = True
        self._counts: Counter[float] = Counter()
        self._grid = 0.0
        self._low, self._high = math.inf, -math.inf

    def add(self, rewards: Floats) -> None:
        values, counts = np.unique(rewards[~np.isnan(rewards)], return_counts=True)
        if not len(values):
            return
        self.only_zeros_and_ones &= bool(((values == 0) | (values == 1)).all())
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
