"""Exact percentiles without a sort: each one's key is found bit by bit, from the top."""

import numbers
from collections.abc import Iterable, Sequence
from fractions import Fraction
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from rollscope.reducers.kernels import (
    NONFINITE,
    Keys,
    Kind,
    neutral,
    reduce_together,
    values_of,
    written_together,
)

_WORDS = 64
_MOST_TRANSPOSED = 2**22

BLOCK = 32 * _WORDS
"""A series of fewer values costs as much as one of this many."""


@cache
def percentile_name(percentile: float) -> str:
    return "p" + np.format_float_positional(percentile, precision=10, trim="-")


def checked_percentiles(percentiles: Iterable[float] | None) -> tuple[float, ...]:
    """Sort the distinct percentiles, and refuse what is none."""
    if isinstance(percentiles, str | numbers.Real):
        raise ValueError(f"Percentiles must be a sequence such as (5, 50, 95), not {percentiles!r}.")
    given = () if percentiles is None else tuple(percentiles)
    for percentile in given:
        if not isinstance(percentile, numbers.Real) or not 0 <= percentile <= 100:
            raise ValueError(f"A percentile must be a number from 0 to 100, not {percentile!r}.")
    return tuple(sorted({float(percentile) for percentile in given}))


def percentiles_of(stacks: Sequence[Keys], percentiles: tuple[float, ...]) -> Float[Array, "series level"]:
    """Select values as NumPy's linear method gives them. The stacks share one loop."""
    if len(percentiles) == 1:  # two are faster: a reduction with one operand goes through an array
        return percentiles_of(stacks, percentiles * 2)[:, :1]
    select = _by_counting if max(keys.shape[1] for keys in stacks) > _MOST_TRANSPOSED else _by_bit_planes
    counts = jnp.concatenate([_counted(keys) for keys in stacks])[:, None]
    whole, fraction = _position(counts, percentiles)
    # Ranks count from the top, since the keys that do not count lie at the bottom.
    below, above = map(values_of, select(stacks, jnp.maximum(counts - 1 - whole, 0)))
    return jnp.clip(below * (1 - fraction) + above * fraction, below, above)


def _counted(keys: Keys) -> jax.Array:
    flags = (keys > NONFINITE).astype(jnp.int32)
    return jnp.maximum(*reduce_together(["sum", "max"], [flags, flags]))  # two operands make it one kernel


def _position(count: jax.Array, percentiles: tuple[float, ...]) -> tuple[jax.Array, jax.Array]:
    """Split `(count - 1) * percentile / 100` into its whole and fractional part, with no rounding."""
    last = jnp.maximum(count - 1, 0)
    shares = [(Fraction(percentile) / 100).limit_denominator(10**6) for percentile in percentiles]
    top, bottom = np.array([share.as_integer_ratio() for share in shares], np.int32).T
    guess = (last * (top / bottom).astype(np.float32)).astype(jnp.int32)
    remainder = last * top - guess * bottom  # both products may wrap; their small difference is exact
    return guess + remainder // bottom, (remainder % bottom).astype(float) / bottom


def _by_bit_planes(stacks: Sequence[Keys], ranks: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Find the keys at `[series, targets]` ranks, and those one rank higher.

    A plane holds one bit of every key, 32 keys to a word. Each step reads one plane and counts the ones among
    the keys that still match, so all steps together read the data once, in vector code and with no branch.
    """
    width = 8 * stacks[0].dtype.itemsize
    padded = [jnp.pad(keys, [(0, 0), (0, -keys.shape[1] % (width * _WORDS))]) for keys in stacks]
    by_bit = [keys.reshape(len(keys), width, -1).swapaxes(0, 1).reshape(width, -1) for keys in padded]
    planes = _bits_transposed(written_together(by_bit, axis=1)).reshape(width, -1, _WORDS)
    counts = [keys.shape[1] // (width * _WORDS) for keys in padded for _ in range(len(keys))]
    owners = np.repeat(np.arange(len(counts)), counts)

    def narrow(step: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        found, ranks, matching = state
        plane = lax.dynamic_index_in_dim(planes, width - 1 - step, keepdims=False)
        in_block = _for_each("sum", [lax.population_count(each & plane) for each in matching])
        ones = jax.ops.segment_sum(in_block.astype(ranks.dtype), owners, len(counts), indices_are_sorted=True)
        is_set = ones > ranks
        flip = is_set.astype(found.dtype)[owners].T[..., None] - 1  # all ones where the bit is not set
        return 2 * found + is_set, jnp.where(is_set, ranks, ranks - ones), matching & (plane ^ flip)

    # zeros_like keeps the keys' varying axes, which a loop under shard_map insists on.
    everything = ~jnp.zeros_like(planes, shape=(ranks.shape[1], len(owners), _WORDS))
    start = (jnp.zeros_like(planes, shape=ranks.shape), ranks, everything)
    found, equal_above, _ = lax.fori_loop(0, width, narrow, start)
    top = neutral("min", found.dtype)
    greater = jnp.concatenate(
        [
            _for_each("min", [jnp.where(keys > key[:, None], keys, top) for key in own.T])
            for keys, own in zip(stacks, _split_like(found, stacks), strict=True)
        ]
    )
    return found, jnp.where((equal_above > 0) | (greater == top), found, greater)


def _bits_transposed(words: jax.Array) -> jax.Array:
    """Move bit `j` of `words[i]` to bit `i` of `words[j]`, by swapping ever smaller squares of bits.

    Each round pairs the two halves of the rows and interleaves them, so one kernel serves all rounds.
    """
    width = len(words)
    sides = [width >> level for level in range(1, width.bit_length())]
    low_halves = [sum(1 << bit for bit in range(width) if not bit & side) for side in sides]

    def swap(words: jax.Array, squares: jax.Array) -> tuple[jax.Array, None]:
        side, mask = squares
        shifts = side * np.array([[0], [1]], words.dtype)
        first, second = ((half >> shifts) & mask for half in words.reshape(2, width // 2, 1, -1))
        return (first | (second << side)).reshape(words.shape), None

    return lax.scan(swap, words, jnp.asarray(np.array([sides, low_halves], words.dtype).T), unroll=2)[0]


def _by_counting(stacks: Sequence[Keys], ranks: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Find the same keys with a whole pass for each bit, which is slower but copies nothing."""
    width = 8 * stacks[0].dtype.itemsize
    ranks = jnp.concatenate([ranks, jnp.maximum(ranks - 1, 0)], axis=1)

    def at_least(keys: jax.Array, limits: jax.Array) -> jax.Array:
        return _for_each("sum", [(keys >= limit[:, None]).astype(ranks.dtype) for limit in limits.T])

    def narrow(step: jax.Array, found: jax.Array) -> jax.Array:
        tried = found | (jnp.ones_like(found) << (width - 1 - step).astype(found.dtype))
        counts = jnp.concatenate(list(map(at_least, stacks, _split_like(tried, stacks))))
        return jnp.where(counts > ranks, tried, found)

    below, above = jnp.split(
        lax.fori_loop(0, width, narrow, jnp.zeros_like(stacks[0], shape=ranks.shape)), 2, 1
    )
    return below, above


def _split_like(rows: jax.Array, stacks: Sequence[Keys]) -> list[jax.Array]:
    return jnp.split(rows, np.cumsum([len(keys) for keys in stacks])[:-1])


def _for_each(kind: Kind, targets: Sequence[jax.Array]) -> jax.Array:
    """Reduce each target's `[row, n]` terms in one pass, and give `[row, target]`."""
    return jnp.stack(reduce_together([kind] * len(targets), targets), axis=1)
