"""pass@k, pass^k, and intervals for their means over tasks."""

from functools import lru_cache
from math import comb
from statistics import NormalDist

import numpy as np
from numpy.random import default_rng

from rollscope.datasets.tally import Floats

CONFIDENCE = 0.95

_RESAMPLES = 2000
_MOST_DISTINCT_VALUES = 1000


@lru_cache(maxsize=2**14)
def pass_chances(scored: int, passes: int, k: int) -> tuple[float, float]:
    """The chances that any (pass@k), and that all (pass^k), of k rollouts pass. NaN when k is too large."""
    if k > scored:
        return np.nan, np.nan
    draws = comb(scored, k)  # whole numbers, so nothing overflows or cancels
    return (draws - comb(scored - passes, k)) / draws, comb(passes, k) / draws


def pass_chances_by_task(scored: Floats, passes: Floats, k: int) -> tuple[Floats, Floats]:
    """`pass_chances` of the tasks that have at least k scored rollouts."""
    # A complex number is the pair (scored, passes) in a form that `unique` is quick with.
    pairs, which = np.unique((scored + 1j * passes)[scored >= k], return_inverse=True)
    chances = np.array([pass_chances(int(pair.real), int(pair.imag), k) for pair in pairs]).reshape(-1, 2)
    return chances[which, 0], chances[which, 1]


def interval_of_mean(values: Floats) -> list[float] | None:
    """A seeded bootstrap interval for the mean of one value a task, or None under two tasks."""
    if len(values) < 2:
        return None
    tail = (1 - CONFIDENCE) / 2
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) > _MOST_DISTINCT_VALUES:  # with this many tasks the bootstrap has reached its limit
        mean = NormalDist(float(values.mean()), float(values.std() / np.sqrt(len(values))) or 1e-300)
        return [mean.inv_cdf(tail), mean.inv_cdf(1 - tail)]
    # Drawing how often each distinct value recurs is resampling tasks, at a cost that ignores their number.
    draws = default_rng(0).multinomial(len(values), counts / len(values), _RESAMPLES)
    means = np.sort((draws * distinct).sum(axis=1) / len(values))
    outside = round(tail * _RESAMPLES)
    return [float(means[outside]), float(means[-1 - outside])]
