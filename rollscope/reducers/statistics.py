"""The statistics of all measured arrays, as one reducer."""

from collections.abc import Callable, Iterable
from functools import reduce
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from rollscope.reducers.columns import Columns, as_keys, grouped, joined
from rollscope.reducers.histograms import BINS, bin_indices
from rollscope.reducers.kernels import NONFINITE, values_of
from rollscope.reducers.moments import Moments, moments_of
from rollscope.reducers.percentiles import percentiles_of
from rollscope.reducers.reducer import Reducer
from rollscope.reducers.sample import Sample
from rollscope.reducers.stats import Series, Summary

Group = tuple[Series, ...]


class Statistics(Reducer):
    """Moments of every series, and the values of those that give percentiles or a histogram.

    Attributes:
        moments: `Moments.as_table`, with a column for each series.
        groups: The series of each of the `samples`.
    """

    series: Group = struct.field(pytree_node=False)
    groups: tuple[Group, ...] = struct.field(pytree_node=False)
    moments: jax.Array
    samples: tuple[Sample, ...]

    @classmethod
    def of(cls, columns: Iterable[Columns]) -> Self:
        stacks = as_keys(columns)
        by_size = list(map(joined, grouped(stacks, lambda stack: stack.sizes)))

        def store_of(stack: Columns) -> tuple[object, ...]:
            """A sparse mask must not share a sample with a dense one, which would crowd its values out."""
            return stack.series[0].place, stack.sizes, stack.sizes == (1,) or id(stack.mask)

        stores = list(map(joined, grouped((stack for stack in stacks if stack.series[0].sampled), store_of)))
        return cls(
            series=tuple(one for stack in by_size for one in stack.series),
            groups=tuple(store.series for store in stores),
            moments=moments_of([stack.parts for stack in by_size]).as_table(),
            samples=tuple(Sample.of(store.parts, store.mask is not None) for store in stores),
        )

    def emptied(self, room: Callable[[Series, int], int]) -> Self:
        """With at least `room(series, size of a batch)` in each sample."""
        pairs = zip(self.groups, self.samples, strict=True)
        samples = tuple(sample.emptied(room(group[0], sample.batch)) for group, sample in pairs)
        return self.replace(moments=jnp.zeros_like(self.moments), samples=samples)

    def merge(self, later: Self) -> Self:
        """`later` may have only some of the series."""
        column = {one: index for index, one in enumerate(self.series)}
        if unknown := [one.name for one in later.series if one not in column]:
            raise ValueError(f"{', '.join(unknown)}: not among the examples that were given to `init`.")
        moments = _spread(later.moments, np.array([column[one] for one in later.series]), len(column))
        samples = tuple(
            sample.merge(new) if (new := later._sample_of(group)) else sample
            for group, sample in zip(self.groups, self.samples, strict=True)
        )
        return self.replace(moments=_merged(self.moments, moments), samples=samples)

    def _sample_of(self, group: Group) -> Sample | None:
        samples = dict(zip(self.groups, self.samples, strict=True))
        if group in samples:
            return samples[group]
        rows = {
            one: sample.keys[own.index(one)] for own, sample in samples.items() for one in {*own} & {*group}
        }
        if not rows:
            return None
        longest = max(rows.values(), key=len)
        padded = [
            jnp.zeros_like(longest).at[: len(row)].set(row)
            for row in (rows.get(one, longest[:0]) for one in group)
        ]
        return Sample.of([jnp.stack(padded)], masked=True)

    def finish(self) -> "Digest":
        stacks = {group: sample.keys for group, sample in zip(self.groups, self.samples, strict=True)}
        ranked = {
            group: keys for group, keys in stacks.items() if any(one.inner_percentiles for one in group)
        }
        binned = {group: keys for group, keys in stacks.items() if any(one.histogram for one in group)}
        levels = tuple(
            sorted({level for group in ranked for one in group for level in one.inner_percentiles})
        )
        moments, histograms = Moments.from_table(self.moments), []
        for group, keys in binned.items():
            rows = np.array([self.series.index(one) for one in group])
            histograms.append(_bin_counts(keys, moments.min[rows, None], moments.max[rows, None]))
        return Digest(
            series=self.series,
            ranked=sum(ranked, ()),
            binned=sum(binned, ()),
            levels=levels,
            moments=self.moments,
            percentiles=percentiles_of(list(ranked.values()), levels) if ranked else None,
            histograms=jnp.concatenate(histograms) if binned else None,
        )


class Digest(Reducer):
    """What the host gets of `Statistics`. Its size depends on the keys alone, never on envs or steps.

    Attributes:
        percentiles: `[ranked, levels]`.
        histograms: `[binned, BINS]`.
    """

    series: Group = struct.field(pytree_node=False)
    ranked: Group = struct.field(pytree_node=False)
    binned: Group = struct.field(pytree_node=False)
    levels: tuple[float, ...] = struct.field(pytree_node=False)
    moments: jax.Array
    percentiles: jax.Array | None
    histograms: jax.Array | None

    def result(self) -> list[Summary]:
        moments = Moments.from_table(self.moments)
        floats = (values.tolist() for values in (moments.mean, moments.std, moments.min, moments.max))
        summaries = list(map(Summary, self.series, moments.count.exact(), moments.nonfinite.exact(), *floats))
        inner = dict(
            zip(self.ranked, () if self.percentiles is None else self.percentiles.tolist(), strict=True)
        )
        counts = dict(zip(self.binned, () if self.histograms is None else self.histograms, strict=True))
        for summary in summaries:
            series, found = summary.series, {0.0: summary.min, 100.0: summary.max}
            if series.inner_percentiles:
                found.update(zip(self.levels, inner[series], strict=True))
            summary.percentiles = {level: found[level] for level in series.percentiles}
            if series.histogram and summary.count:
                summary.bin_counts = _scaled(np.asarray(counts[series]), summary.count)
        return summaries


def _spread(table: jax.Array, columns: np.ndarray, size: int) -> jax.Array:
    """A wider table, which has these columns and is empty elsewhere. Each run of neighbours moves as one."""
    starts = np.flatnonzero(np.diff(columns, prepend=-2) != 1)
    runs = zip(jnp.split(table, starts[1:], axis=1), columns[starts].tolist(), strict=True)
    return reduce(
        jnp.bitwise_or, [jnp.pad(run, [(0, 0), (at, size - at - run.shape[1])]) for run, at in runs]
    )


@jax.jit
def _merged(ours: jax.Array, theirs: jax.Array) -> jax.Array:
    return Moments.from_table(ours).merge(Moments.from_table(theirs)).as_table()


def _bin_counts(keys: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
    slots = bin_indices(values_of(keys), low, high) + BINS * np.arange(len(keys), dtype=np.int32)[:, None]
    counts = jnp.zeros_like(keys, jnp.int32, shape=len(keys) * BINS)
    slots = jnp.where(keys > NONFINITE, slots, counts.size).ravel()
    return counts.at[slots].add(1, mode="drop", wrap_negative_indices=False).reshape(-1, BINS)


def _scaled(counts: np.ndarray, total: int) -> list[int]:
    """A sample's bin counts, as an estimate of those of all `total` values."""
    sampled = int(counts.sum())
    if sampled in (0, total):
        return counts.tolist()
    return np.diff(np.rint(np.cumsum(counts) * (total / sampled)), prepend=0).astype(np.int64).tolist()
