"""The statistics of all measured arrays, as one reducer."""

from collections.abc import Iterable
from functools import reduce
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int

from rollscope.reducers.columns import Columns, as_keys, grouped, joined
from rollscope.reducers.histograms import BINS, bin_indices
from rollscope.reducers.kernels import NONFINITE, values_of
from rollscope.reducers.moments import Moments, moments_of
from rollscope.reducers.percentiles import percentiles_of
from rollscope.reducers.reducer import Capacity, Reducer
from rollscope.reducers.stats import Series, Summary
from rollscope.reducers.stores import MOST_VALUES, Latest, Store

Group = tuple[Series, ...]


class Statistics(Reducer):
    """Moments of every series, and the values of those that give percentiles or a histogram.

    A series that shows only its latest observation keeps just the values, and gets its moments in `finish`.

    Attributes:
        merged: The series that cover every observation.
        moments: `Moments.as_table`, with a column for each of those.
        groups: The series of each of the `stores`.
    """

    merged: Group = struct.field(pytree_node=False)
    groups: tuple[Group, ...] = struct.field(pytree_node=False)
    moments: jax.Array | None
    stores: tuple[Store, ...]

    @classmethod
    def of(cls, columns: Iterable[Columns]) -> Self:
        stacks = as_keys(columns)
        exact = [stack for stack in stacks if not stack.series[0].latest]
        by_size = list(map(joined, grouped(exact, lambda stack: stack.sizes)))

        def store_of(stack: Columns) -> tuple[object, ...]:
            """Choose a store.

            A sparse mask must not share one with a dense mask, which would crowd it out.
            """
            first = stack.series[0]
            return (
                first.place,
                first.latest,
                stack.sizes,
                first.latest or stack.sizes == (1,) or id(stack.mask),
            )

        kept = [stack for stack in stacks if stack.series[0].sampled or stack.series[0].latest]
        stored = list(map(joined, grouped(kept, store_of)))
        return cls(
            merged=tuple(one for stack in by_size for one in stack.series),
            groups=tuple(stack.series for stack in stored),
            moments=moments_of([stack.parts for stack in by_size]).as_table() if by_size else None,
            stores=tuple(
                (Latest if stack.series[0].latest else Store).of(stack.parts, stack.mask is not None)
                for stack in stored
            ),
        )

    @property
    def series(self) -> Group:
        return self.merged + tuple(one for group in self.groups for one in group if one.latest)

    def emptied(self, capacity: Capacity) -> Self:
        def capacity_for(series: Series, size: int) -> int:
            """Size a store. A minibatch's arrays get the largest, since their number is unknown."""
            is_once = series.place in ("rollout", "activations", "gradients", "params")
            return capacity.values if is_once or size == 1 else max(capacity.values, MOST_VALUES)

        pairs = zip(self.groups, self.stores, strict=True)
        stores = tuple(store.with_capacity(capacity_for(group[0], store.batch)) for group, store in pairs)
        return self.replace(moments=jax.tree.map(jnp.zeros_like, self.moments), stores=stores)

    def merge(self, later: Self) -> Self:
        """Absorb statistics that may have only some of the series."""
        if unknown := sorted(one.name for one in {*later.series} - {*self.series}):
            raise ValueError(f"{', '.join(unknown)}: not among the examples that were given to `init`.")
        moments, column = self.moments, {one: index for index, one in enumerate(self.merged)}
        if later.moments is not None:
            columns = np.array([column[one] for one in later.merged])
            moments = _merged(moments, _spread(later.moments, columns, len(column)))
        stores = tuple(
            store.merge(new) if (new := later._store_of(group)) else store
            for group, store in zip(self.groups, self.stores, strict=True)
        )
        return self.replace(moments=moments, stores=stores)

    def _store_of(self, group: Group) -> Store | None:
        stores = dict(zip(self.groups, self.stores, strict=True))
        if group in stores:
            return stores[group]
        rows = {one: store.keys[own.index(one)] for own, store in stores.items() for one in {*own} & {*group}}
        if not rows:
            return None
        longest = max(rows.values(), key=len)
        padded = [
            jnp.zeros_like(longest).at[: len(row)].set(row)
            for row in (rows.get(one, longest[:0]) for one in group)
        ]
        return Store.of([jnp.stack(padded)], masked=True)

    def finish(self) -> "Digest":
        stacks = {group: store.keys for group, store in zip(self.groups, self.stores, strict=True)}
        tables = [] if self.moments is None else [self.moments]
        if latest := [[keys] for group, keys in stacks.items() if group[0].latest]:
            tables.append(moments_of(latest).as_table())
        table = jnp.concatenate(tables, axis=1)
        ranked = {
            group: keys for group, keys in stacks.items() if any(one.inner_percentiles for one in group)
        }
        binned = {group: keys for group, keys in stacks.items() if any(one.histogram for one in group)}
        levels = tuple(
            sorted({level for group in ranked for one in group for level in one.inner_percentiles})
        )
        moments, histograms = Moments.from_table(table), []
        for group, keys in binned.items():
            rows = np.array([self.series.index(one) for one in group])
            histograms.append(_bin_counts(keys, moments.min[rows, None], moments.max[rows, None]))
        return Digest(
            series=self.series,
            ranked=sum(ranked, ()),
            binned=sum(binned, ()),
            levels=levels,
            moments=table,
            percentiles=percentiles_of(list(ranked.values()), levels) if ranked else None,
            histograms=jnp.concatenate(histograms) if binned else None,
        )


class Digest(Reducer):
    """What the host gets of `Statistics`. Its size depends on the keys alone, never on envs or steps."""

    series: Group = struct.field(pytree_node=False)
    ranked: Group = struct.field(pytree_node=False)
    binned: Group = struct.field(pytree_node=False)
    levels: tuple[float, ...] = struct.field(pytree_node=False)
    moments: jax.Array
    percentiles: Float[Array, "ranked level"] | None
    histograms: Int[Array, "binned bin"] | None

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
    """Place a table's columns in a wider one that is empty elsewhere. Neighbours move as one."""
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
    """Scale a sample's bin counts to an estimate of those of all `total` values."""
    sampled = int(counts.sum())
    if sampled in (0, total):
        return counts.tolist()
    return np.diff(np.rint(np.cumsum(counts) * (total / sampled)), prepend=0).astype(np.int64).tolist()
