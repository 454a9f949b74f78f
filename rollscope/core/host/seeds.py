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
        ordered = np.sort([by_key[key] for key in keys], axis=1)
        summary.scalars.update(zip(keys, ordered[:, _middle(size)].mean(axis=1).tolist(), strict=True))
        if size > 1:
            resampled = np.sort(np.einsum("ks,rs->kr", ordered, _resampling_weights(size)), axis=1)
            for name, index in (("ci_low", _RESAMPLES // 40), ("ci_high", -1 - _RESAMPLES // 40)):
                names = (f"{key}/{name}" for key in keys)
                summary.scalars.update(zip(names, resampled[:, index].tolist(), strict=True))
    return summary


def _middle(size: int) -> slice:
    return slice(size // 4, size - size // 4)


@cache
def _resampling_weights(size: int) -> np.ndarray:
    """Each resample's trimmed mean as weights on the sorted values, so that all keys share one product."""
    picks = np.sort(np.random.default_rng(0).integers(size, size=(_RESAMPLES, size)), axis=1)
    return (picks[:, _middle(size), None] == np.arange(size)).mean(axis=1)
