"""From the trees that callbacks measure to a few stacks of keys.

Arrays of one size are reduced as one, so the program grows with the number of distinct sizes rather than with
the number of logged keys.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import jax
import jax.numpy as jnp

from rollscope.reducers.kernels import LARGE, keys_of, written_together
from rollscope.reducers.stats import Pooled, Rows, Series, Stats
from rollscope.reducers.tree import Mask, as_array, is_random_key, join, mask_for, named_leaves

T = TypeVar("T")

_SHORT, _MOST_KEPT = 4096, 2**22


@dataclass(frozen=True, eq=False)
class Columns:
    """One observation of some series.

    Attributes:
        parts: `[series, n]` values, or keys once they are stacked. Only pooled arrays come in several.
        shape: Of one series' values, to which `mask` must fit.
    """

    series: tuple[Series, ...]
    parts: Sequence[jax.Array]
    shape: tuple[int, ...]
    mask: Mask = None

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(part.shape[1] for part in self.parts)


def columns_of(
    stats: Stats, like: Series, keeps: Callable[[str], bool] = lambda _: True
) -> Iterator[Columns]:
    """Yield each leaf that gives a key, as a series that is named under `like` and has its options."""
    if isinstance(stats, Rows):
        series = tuple(replace(like, name=join(like.name, name), only=stats.only) for name in stats.names)
        yield Columns(series, [stats.values], stats.values.shape[1:], stats.mask)
        return
    leaves = {like.name: stats.values} if isinstance(stats, Pooled) else named_leaves(stats.values, like.name)
    for name, leaf in leaves.items():
        is_flag = isinstance(leaf, bool) or getattr(leaf, "dtype", None) == jnp.bool_
        if only := stats.only or ("mean" if is_flag else None):
            wanted = replace(like, name=name, only=only, percentiles=(), histogram=False)
        else:
            wanted = replace(like, name=name, fields=stats.fields)
        if is_random_key(leaf) or not (one := wanted.filtered(keeps)) or (is_flag and not keeps(name)):
            continue
        if isinstance(stats, Pooled):
            yield from _pooled(one, jax.tree.leaves(leaf))
        elif (values := as_array(name, leaf)).size:
            yield Columns(
                (_sized(one, values.size),), [values.astype(float).reshape(1, -1)], values.shape, stats.mask
            )


def _pooled(series: Series, arrays: Sequence[jax.Array]) -> Iterator[Columns]:
    flat = [array.astype(float).ravel() for array in arrays if array.size]
    parts = [values for values in flat if values.size > LARGE]
    if small := [values for values in flat if values.size <= LARGE]:
        parts.append(jnp.concatenate(small))
    if parts:
        yield Columns((_sized(series, sum(map(len, parts))),), [part[None] for part in parts], ())


def _sized(series: Series, size: int) -> Series:
    """Reduce a huge array at once, since keeping it for the report would cost as much, and memory too."""
    return replace(series, latest=False) if size > _MOST_KEPT else series


def as_keys(columns: Iterable[Columns]) -> list[Columns]:
    """Turn values into keys. Those of one shape and mask are stacked first, to share a kernel."""

    def kind(each: Columns) -> Hashable:
        return each.shape, each.sizes, id(each.mask), each.series[0].sampled, each.series[0].latest

    stacks = []
    for alike in grouped(columns, kind):
        stack, mask = joined(alike, jnp.concatenate), None
        if stack.mask is not None:
            owners = alike if len(named_leaves(stack.mask)) > 1 else alike[:1]  # a mask may go by agent
            mask = jnp.stack([mask_for(one.series[0].name, one.shape, one.mask).ravel() for one in owners])
        parts = jax.lax.stop_gradient(stack.parts)
        if max(stack.sizes) > _SHORT:  # fused with a change of shape, they would not be read in vector code
            parts = jax.lax.optimization_barrier(parts)
        stacks.append(replace(stack, parts=[keys_of(part, mask) for part in parts]))
    return stacks


def joined(
    alike: Sequence[Columns], by: Callable[[Sequence[jax.Array], int], jax.Array] = written_together
) -> Columns:
    parts = [by(parts, 0) for parts in zip(*(each.parts for each in alike), strict=True)]
    return replace(alike[0], series=tuple(one for each in alike for one in each.series), parts=parts)


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())
