"""Many arrays reduced together, between one report and the next.

Arrays of one size are stacked and reduced as one, so the program grows with the number of distinct sizes
rather than with the number of keys.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from rollscope.reducers.histograms import histograms_of
from rollscope.reducers.moments import Moments
from rollscope.reducers.percentiles import percentiles_of
from rollscope.reducers.sample import Sample
from rollscope.reducers.stats import Series, Stats, Summary
from rollscope.reducers.tree import mask_for, named_arrays

Group = tuple[Series, ...]
"""Series of one size, with the sampled ones first."""


@dataclass(frozen=True, eq=False)
class Column:
    """One observation of one series, flattened. Columns with equal `kind` are stacked."""

    values: jax.Array
    mask: jax.Array | None
    kind: Hashable


def columns_of(
    stats: Stats, owner: str, prefix: str, percentiles: tuple[float, ...], histogram: bool
) -> dict[Series, Column]:
    columns = {}
    for name, values in named_arrays(stats.values, prefix).items():
        if only := stats.only or ("mean" if values.dtype == bool else None):
            series = Series(owner, name, only=only)
        else:
            series = Series(owner, name, stats.fields, None, percentiles, histogram)
        if values.size:
            mask = None if stats.mask is None else mask_for(name, values, stats.mask).ravel()
            # A sparse mask must not share a sample with a dense one, which would crowd its values out.
            kind = (values.size, id(stats.mask) if values.size > 1 else None)
            columns[series] = Column(jax.lax.stop_gradient(values).astype(float).ravel(), mask, kind)
    return columns


def grouped(columns: Mapping[Series, Column]) -> tuple[Group, ...]:
    groups = defaultdict(list)
    for series, column in columns.items():
        groups[column.kind].append(series)
    return tuple(tuple(sorted(group, key=lambda series: not series.sampled)) for group in groups.values())


def stacked(group: Group, columns: Mapping[Series, Column]) -> tuple[jax.Array, jax.Array | None]:
    """`[series, n]` values and their mask. A series that was not observed is masked out."""
    sizes = {series.name: columns[series].values.size for series in group if series in columns}
    size = max(sizes.values(), default=1)
    if len(set(sizes.values())) > 1:
        raise ValueError(f"These had one size at `init`, and now differ: {sizes}.")
    absent = Column(jnp.zeros(size, float), jnp.zeros(size, bool), None)
    present = [columns.get(series, absent) for series in group]
    rows = jnp.stack([column.values for column in present])
    if all(column.mask is None for column in present):
        return rows, None
    return rows, jnp.stack([jnp.ones(size, bool) if col.mask is None else col.mask for col in present])


def _sampled(group: Group) -> int:
    return sum(series.sampled for series in group)


class Window(struct.PyTreeNode):
    """The running statistics of every series that is observed at one place."""

    groups: tuple[Group, ...] = struct.field(pytree_node=False)
    moments: Moments
    samples: tuple[Sample | None, ...]

    @classmethod
    def empty(cls, columns: Mapping[Series, Column]) -> Self:
        groups = grouped(columns)
        moments = jax.tree.map(jnp.zeros_like, Moments.of(jnp.zeros((len(columns), 1))))
        samples = []
        for group in groups:
            first, kept = columns[group[0]], _sampled(group)
            samples.append(Sample.empty(kept, first.values.size, first.mask is not None) if kept else None)
        return cls(groups, moments, tuple(samples))

    def add(self, columns: Mapping[Series, Column]) -> Self:
        known = {series for group in self.groups for series in group}
        if unknown := [series.name for series in columns if series not in known]:
            raise ValueError(f"{', '.join(unknown)}: not among the examples that were given to `init`.")
        stacks = [stacked(group, columns) for group in self.groups]
        samples = []
        for sample, (rows, mask) in zip(self.samples, stacks, strict=True):
            if sample is not None:
                kept = len(sample.keys)
                sample = sample.add(rows[:kept], None if mask is None else mask[:kept])
            samples.append(sample)
        return self.replace(moments=self.moments.merge(Moments.of_many(stacks)), samples=tuple(samples))

    def emptied(self) -> Self:
        samples = tuple(sample and sample.emptied() for sample in self.samples)
        return self.replace(moments=jax.tree.map(jnp.zeros_like, self.moments), samples=samples)


class Digest(struct.PyTreeNode):
    """What is sent of some windows. Its size depends on the keys alone, never on envs or steps.

    `moments` has a row for each series, `percentiles` and `histograms` one for each sampled series.
    """

    series: tuple[Series, ...] = struct.field(pytree_node=False)
    levels: tuple[float, ...] = struct.field(pytree_node=False)
    moments: Moments
    percentiles: jax.Array | None
    histograms: jax.Array | None

    @classmethod
    def of(cls, windows: Sequence[Window], bins: int) -> Self:
        groups = [group for window in windows for group in window.groups]
        series = tuple(one for group in groups for one in group)
        moments = jax.tree.map(lambda *parts: jnp.concatenate(parts), *(each.moments for each in windows))
        samples = [sample for window in windows for sample in window.samples if sample]
        levels = tuple(sorted({level for one in series for level in one.inner_percentiles}))
        percentiles = percentiles_of(samples, levels) if levels else None
        histograms = None
        if any(one.histogram for one in series):
            starts = np.cumsum([0, *map(len, groups)])
            spans = [slice(at, at + _sampled(group)) for at, group in zip(starts, groups, strict=False)]
            histograms = jnp.concatenate(
                [
                    histograms_of(sample, moments.min[span], moments.max[span], bins)
                    for sample, span in zip(
                        samples, (span for span in spans if span.stop > span.start), strict=True
                    )
                ]
            )
        return cls(series, levels, moments, percentiles, histograms)

    def summaries(self) -> list[Summary]:
        """On the host."""
        moments = self.moments
        floats = (values.tolist() for values in (moments.mean, moments.std, moments.min, moments.max))
        summaries = list(map(Summary, self.series, moments.count.exact(), moments.nonfinite.exact(), *floats))
        row = 0
        for summary in summaries:
            series, found = summary.series, {0.0: summary.min, 100.0: summary.max}
            if series.inner_percentiles and self.percentiles is not None:
                found.update(zip(self.levels, self.percentiles[row].tolist(), strict=True))
            summary.percentiles = {level: found[level] for level in series.percentiles}
            if series.histogram and summary.count and self.histograms is not None:
                summary.bin_counts = _scaled(self.histograms[row], summary.count)
            row += series.sampled
        return summaries


def _scaled(counts: Any, total: int) -> list[int]:
    """A sample's bin counts, as an estimate of those of all `total` values."""
    sampled = int(counts.sum())
    if sampled in (0, total):
        return counts.tolist()
    return np.diff(np.rint(np.cumsum(counts) * (total / sampled)), prepend=0).astype(np.int64).tolist()
