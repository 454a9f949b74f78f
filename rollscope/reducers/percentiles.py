"""Exact percentiles without a sort: bisection on the float's bit pattern."""

import numbers
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from rollscope.reducers.kernels import COMBINERS, Kind, neutral, reduce_together, values_of
from rollscope.reducers.sample import Sample


@cache
def percentile_name(percentile: float) -> str:
    return "p" + np.format_float_positional(percentile, precision=10, trim="-")


def checked_percentiles(percentiles: Iterable[float] | None) -> tuple[float, ...]:
    """Sorted and distinct, or a ValueError."""
    if isinstance(percentiles, str | numbers.Real):
        raise ValueError(f"Percentiles must be a sequence such as (5, 50, 95), not {percentiles!r}.")
    given = () if percentiles is None else tuple(percentiles)
    for percentile in given:
        if not isinstance(percentile, numbers.Real) or not 0 <= percentile <= 100:
            raise ValueError(f"A percentile must be a number from 0 to 100, not {percentile!r}.")
    return tuple(sorted({float(percentile) for percentile in given}))


def percentiles_of(samples: Sequence[Sample], percentiles: tuple[float, ...]) -> jax.Array:
    """`[series, percentiles]` for the series of all samples, as NumPy's linear method gives them.

    Samples are taken together because they share the loop, and so much of its compile time.
    """
    if len(percentiles) == 1:  # two are faster: a reduction with one operand goes through an array
        return percentiles_of(samples, percentiles * 2)[:, :1]
    below, above, count = _select(samples, lambda count: _position(count, percentiles)[0], len(percentiles))
    _, fraction = _position(count, percentiles)
    return jnp.clip(below * (1 - fraction) + above * fraction, below, above)


def _position(count: jax.Array, percentiles: tuple[float, ...]) -> tuple[jax.Array, jax.Array]:
    """The whole and fractional part of `(count - 1) * percentile / 100`, where float32 would round."""
    last = jnp.maximum(count - 1, 0)
    shares = [(Fraction(percentile) / 100).limit_denominator(10**6) for percentile in percentiles]
    top, bottom = np.array([share.as_integer_ratio() for share in shares], np.int32).T
    guess = (last * (top / bottom).astype(np.float32)).astype(jnp.int32)
    remainder = last * top - guess * bottom  # both products may wrap; their small difference is exact
    return guess + remainder // bottom, (remainder % bottom).astype(float) / bottom


def _select(
    samples: Sequence[Sample], ranks_for: Callable[[jax.Array], jax.Array], targets: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The values at `[series, targets]` ranks, those at the next ranks, and each series' count.

    To use another kernel on some back end, do it here.
    A key is found bit by bit, by counting the keys up to a limit. That is one pass for each bit, but unlike a
    sort or a histogram it is all vector code, and one pass serves every target.
    """
    absent = samples[0].absent
    width = 8 * absent.itemsize

    def narrow(index: jax.Array, found: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        keys, reached, ranks, count = found
        counting = index == 0  # the first pass counts the values, on which the ranks depend
        half = jnp.ones_like(keys) << (width - index).astype(keys.dtype)
        limits = jnp.where(counting, absent - 1, keys + half - 1)
        tally = _reduced(samples, "sum", lambda keys, limit: (keys <= limit).astype(keys.dtype), limits)
        count = jnp.where(counting, tally, count)
        ranks = jnp.where(counting, ranks_for(tally.astype(jnp.int32)), ranks)
        enough = counting | (tally > ranks)
        return jnp.where(enough, keys, keys + half), jnp.where(enough, tally, reached), ranks, count

    # zeros_like keeps the keys' varying axes, which a loop under shard_map insists on.
    zeros = jnp.concatenate([jnp.zeros_like(one.keys, shape=(len(one.keys), targets)) for one in samples])
    keys, reached, ranks, count = lax.fori_loop(0, width + 1, narrow, (zeros + ~absent, zeros, zeros, zeros))
    greater = _reduced(samples, "min", lambda keys, limit: jnp.where(keys > limit, keys, absent), keys)
    following = jnp.where((reached > ranks + 1) | (reached == count), keys, greater)
    return values_of(keys), values_of(following), count.astype(jnp.int32)


def _reduced(
    samples: Sequence[Sample],
    kind: Kind,
    term: Callable[[jax.Array, jax.Array], jax.Array],
    limits: jax.Array,
) -> jax.Array:
    """`term(keys, limit)` reduced over each series' keys, for each of the `[series, targets]` limits."""

    def of_sample(sample: Sample, limits: jax.Array) -> jax.Array:
        def absorb(so_far: jax.Array, keys: jax.Array) -> jax.Array:
            terms = [term(keys, limit[:, None]) for limit in limits.T]
            return COMBINERS[kind](so_far, jnp.stack(reduce_together([kind] * len(terms), terms), axis=1))

        return sample.fold(absorb, jnp.full_like(limits, neutral(kind, limits.dtype)))

    starts = np.cumsum([len(sample.keys) for sample in samples])[:-1]
    return jnp.concatenate(list(map(of_sample, samples, jnp.split(limits, starts))))
