"""One record that summarises a group's seeds: the interquartile mean, with a 95% bootstrap interval."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cache

import numpy as np

from rollscope.core.records import SUMMARY_RUN, Record

_RESAMPLES = 1000


def summarize_seeds(records: Sequence[Record]) -> Record:
    """Each key is summarised over the seeds that have a finite value for it."""
    by_key = defaultdict(list)
    for record in records:
        for key, value in record.scalars.items():
            if math.isfinite(value):
                by_key[key].append(value)
    by_size = defaultdict(list)
    for key, values in by_key.items():
        by_size[len(values)].append(key)

    summary = Record(
        max(record.step for record in records),
        run=SUMMARY_RUN,
        num_runs=len(records),
        group=records[0].group,
        settings={key: value for key, value in records[0].settings.items() if key != "seed"},
    )
    for size, keys in by_size.items():
        table = np.transpose([by_key[key] for key in keys])
        summary.scalars.update(zip(keys, interquartile_mean(table).tolist(), strict=True))
        if size > 1:
            for name, bounds in zip(
                ("ci_low", "ci_high"), bootstrap_interval(table, _RESAMPLES), strict=True
            ):
                summary.scalars.update(zip((f"{key}/{name}" for key in keys), bounds.tolist(), strict=True))
    return summary


def interquartile_mean(values: np.ndarray) -> np.ndarray:
    """The 25% trimmed mean along the first axis, as in rliable."""
    return np.sort(values, axis=0)[_middle(len(values))].mean(axis=0)


def bootstrap_interval(values: np.ndarray, resamples: int) -> np.ndarray:
    """The low and the high end of that mean's 95% percentile interval, for each column."""
    resampled = np.einsum("sk,rs->kr", np.sort(values, axis=0), _resampling_weights(len(values), resamples))
    return np.sort(resampled, axis=1)[:, [resamples // 40, -1 - resamples // 40]].T


def _middle(size: int) -> slice:
    return slice(size // 4, size - size // 4)


@cache
def _resampling_weights(size: int, resamples: int) -> np.ndarray:
    """Each resample's trimmed mean as weights on the sorted values, so that all keys share one product."""
    picks = np.sort(np.random.default_rng(0).integers(size, size=(resamples, size)), axis=1)
    kept, weights = picks[:, _middle(size)], np.zeros((resamples, size))
    np.add.at(weights, (np.arange(resamples)[:, None], kept), 1)
    return weights / kept.shape[1]
