"""Estimate pass@k, pass^k, maj@k, and intervals for their means over tasks."""

from collections import Counter
from functools import lru_cache
from math import comb
from statistics import NormalDist

import numpy as np
from numpy.random import default_rng

from rollscope.datasets.formats.batch import Floats
from rollscope.datasets.profile.tally import Votes

CONFIDENCE = 0.95

_RESAMPLES = 2000
_MOST_DISTINCT_VALUES = 1000


@lru_cache(maxsize=2**14)
def pass_chances(scored: int, passes: int, k: int) -> tuple[float, float]:
    """Give the chances that any (pass@k) and all (pass^k) of k rollouts pass, or NaN if there are fewer."""
    if k > scored:
        return np.nan, np.nan
    draws = comb(scored, k)  # whole numbers, so nothing overflows or cancels
    return (draws - comb(scored - passes, k)) / draws, comb(passes, k) / draws


def pass_chances_by_task(scored: Floats, passes: Floats, k: int) -> tuple[Floats, Floats]:
    # A complex number is the pair (scored, passes) in a form that `unique` is quick with.
    pairs, which = np.unique(scored + 1j * passes, return_inverse=True)
    chances = np.array([pass_chances(int(pair.real), int(pair.imag), k) for pair in pairs]).reshape(-1, 2)
    return chances[which, 0], chances[which, 1]


def majority_chance(votes: Votes, scored: int, k: int) -> float:
    """Give maj@k, the chance that the commonest of k answers passes, with ties broken at random.

    A rollout without an answer is drawn like any other, and does not vote. It is NaN where undefined.
    """
    if k > scored or not votes:
        return np.nan
    counts = {answer: votes[answer, True] + votes[answer, False] for answer, _ in votes if answer != ""}
    chance = 0.0
    for answer, count in counts.items():
        if passed := votes[answer, True]:
            rivals = sorted(counts.values())
            rivals.remove(count)
            chance += passed / count * _chance_to_win(count, tuple(rivals), scored, k)
    return chance


@lru_cache(maxsize=2**14)
def _chance_to_win(count: int, rivals: tuple[int, ...], scored: int, k: int) -> float:
    chance, draws = 0.0, comb(scored, k)
    for own in range(1, min(count, k) + 1):
        # The ways to draw from the rivals that could reach `own` votes, by their votes and how many tie.
        dangerous, ways = [rival for rival in rivals if rival >= own], Counter({(own, 0): comb(count, own)})
        for rival in dangerous:
            before, ways = ways, Counter()
            for (drawn, ties), number in before.items():
                for more in range(min(own, k - drawn) + 1):
                    ways[drawn + more, ties + (more == own)] += number * comb(rival, more)
        harmless = scored - count - sum(dangerous)
        chance += sum(
            n * comb(harmless, k - drawn) / (draws * (ties + 1)) for (drawn, ties), n in ways.items()
        )
    return chance


def interval_of_mean(values: Floats) -> list[float] | None:
    """Give a seeded bootstrap interval for the mean of one value a task, or None under two tasks."""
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
