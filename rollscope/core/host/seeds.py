"""Statistics over seeds: the interquartile mean (IQM) and its 95% interval."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

from rollscope.core.records import SUMMARY_RUN, Record

_RESAMPLES = 10_000


def summarize_groups(records: Sequence[Record]) -> Iterator[Record]:
    """Summarise each group of several seeds, from the records of one report."""
    groups: dict[str, list[Record]] = {}
    for record in records:
        groups.setdefault(record.group, []).append(record)
    return (summarize_seeds(seeds) for seeds in groups.values() if len(seeds) > 1)


def summarize_seeds(records: Sequence[Record]) -> Record:
    """Summarise each key for which every seed has a finite value. The others would flatter the group."""
    keys = [
        key
        for key in records[0].scalars
        if all(math.isfinite(record.scalars.get(key, math.nan)) for record in records)
    ]
    values = np.array([[record.scalars[key] for key in keys] for record in records])
    low, high = interval(values)
    scalars: dict[str, float] = {}
    for suffix, row in {"": interquartile_mean(values), "/ci_low": low, "/ci_high": high}.items():
        scalars.update(zip((key + suffix for key in keys), row.tolist(), strict=True))
    return Record(
        max(record.step for record in records),
        scalars,
        run=SUMMARY_RUN,
        num_runs=len(records),
        group=records[0].group,
        settings={key: value for key, value in records[0].settings.items() if key != "seed"},
    )


def interquartile_mean(values: np.ndarray, envs: Sequence[int] | None = None) -> np.ndarray:
    """Return the 25% trimmed mean along the first axis, as rliable does.

    Args:
        envs: For a vector of scores, the index of each one's env. Envs weigh the same, however many seeds
            each has.
    """
    values, strata = _sorted(values, envs)
    weights = _trimmed(np.ones(len(strata)), np.array(strata))
    kept, weights = values[weights > 0], weights[weights > 0]  # a trimmed infinity must not become NaN
    return np.clip(weights @ kept, kept[0], kept[-1])


def interval(values: np.ndarray, envs: Sequence[int] | None = None) -> np.ndarray:
    """Return the low and the high end of the IQM's 95% interval. Each env needs two finite values or more.

    It is Student's t interval around the IQM, with the standard error of a bootstrap that is stratified by
    env. The bootstrap's own percentiles never leave the range of the seeds, which is too narrow for few.
    """
    from scipy.special import stdtrit

    middle = interquartile_mean(values, envs)
    values, strata = _sorted(values, envs)
    scale = np.maximum(abs(values).max(axis=0), 1e-300)  # so that no square overflows
    deviations = values / scale - middle / scale
    variance = (deviations * (_covariance_of_weights(strata) @ deviations)).sum(axis=0)
    seeds = np.unique_counts(strata).counts.min()
    error = np.sqrt(np.maximum(variance, 0) * seeds / (seeds - 1))
    freedom = seeds - 1 if envs is None else max(seeds - 1, _degrees_of_freedom(deviations, strata))
    with np.errstate(over="ignore"):
        return middle + np.multiply.outer([-1, 1], stdtrit(freedom, 0.975) * error * scale)


def _degrees_of_freedom(values: np.ndarray, strata: tuple[int, ...]) -> float:
    """Apply Welch and Satterthwaite's rule to the scores as the IQM sees them: clipped to their quartiles."""
    clipped = np.clip(values, values[len(values) // 4], values[-1 - len(values) // 4])
    by_env = [clipped[np.equal(strata, stratum)] for stratum in set(strata)]
    variances = np.array([own.var(ddof=1) / len(own) for own in by_env])
    spread = (variances**2 / [len(own) - 1 for own in by_env]).sum()
    return variances.sum() ** 2 / spread if spread else 0


def _sorted(values: np.ndarray, envs: Sequence[int] | None) -> tuple[np.ndarray, tuple[int, ...]]:
    strata = [0] * len(values) if envs is None else np.take(envs, np.argsort(values)).tolist()
    return np.sort(values, axis=0), tuple(strata)


def _trimmed(counts: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """Return the IQM's weights on sorted values, of which each is drawn `counts` times."""
    shares = counts / np.bincount(strata)[strata] / len(np.unique(strata))
    cut = len(strata) // 4 / len(strata)
    weights = np.diff(np.clip(shares.cumsum(axis=-1), cut, 1 - cut), prepend=cut)
    return np.where(weights > 1e-12, weights / (1 - 2 * cut), 0)


@lru_cache(maxsize=64)
def _covariance_of_weights(strata: tuple[int, ...]) -> np.ndarray:
    """Resample the weights in place of the values, so that all keys and reports share one bootstrap."""
    rng, counts = np.random.default_rng(0), np.zeros((_RESAMPLES, len(strata)))
    for stratum in set(strata):
        own = np.equal(strata, stratum)
        counts[:, own] = rng.multinomial(own.sum(), np.full(own.sum(), 1 / own.sum()), _RESAMPLES)
    return np.cov(_trimmed(counts, np.array(strata)).T)
