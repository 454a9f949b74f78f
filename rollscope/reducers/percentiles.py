"""Exact percentiles without a sort: radix selection on the float's bit pattern."""

import numbers
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from rollscope.reducers.sample import Sample

_WIDE_DIGITS_FROM = 400_000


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


def percentiles_of(samples: Sequence[Sample], percentiles: tuple[float, ...]) -> list[jax.Array]:
    """`[series, percentiles]` for each sample, as NumPy's linear method gives them.

    Samples are taken together because most of the program, and so of its compile time, can be shared.
    """
    results: dict[int, jax.Array] = {}
    for digit_bits in (8, 16):
        chosen = {index: sample for index, sample in enumerate(samples) if _digit_bits(sample) == digit_bits}
        if chosen:
            values = _interpolate(list(chosen.values()), percentiles)
            results.update(zip(chosen, _by_sample(values, chosen.values()), strict=True))
    return [results[index] for index in range(len(samples))]


def _digit_bits(sample: Sample) -> int:
    return 16 if sample.chunk >= _WIDE_DIGITS_FROM else 8


def _by_sample(rows: jax.Array, samples: Iterable[Sample]) -> list[jax.Array]:
    return jnp.split(rows, np.cumsum([len(sample.values) for sample in samples])[:-1])


def _interpolate(samples: list[Sample], percentiles: tuple[float, ...]) -> jax.Array:
    def neighbours(count: jax.Array) -> jax.Array:
        rank, _ = _position(count, percentiles)
        return jnp.concatenate([rank, jnp.minimum(rank + 1, count - 1)], axis=1)

    values, count = _select(samples, neighbours, targets=2 * len(percentiles))
    below, above = jnp.split(values, 2, axis=1)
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
    samples: list[Sample], ranks_for: Callable[[jax.Array], jax.Array], targets: int
) -> tuple[jax.Array, jax.Array]:
    """The values at `[series, targets]` ranks, which depend on each series' count; and those counts.

    To use another kernel on some back end, do it here.
    Each target's bits are found a digit at a time, by counting the next digit of the values that match
    so far. A value matches at most one distinct prefix, so one pass over the data serves all targets.
    """
    dtype, digit_bits = samples[0].values.dtype, _digit_bits(samples[0])
    width, radix = 8 * dtype.itemsize, 1 << digit_bits
    unsigned = jnp.dtype(f"uint{width}")

    def bin_of(values: jax.Array, prefixes: jax.Array, shift: jax.Array) -> jax.Array:
        known = _ordered_bits(values, unsigned) >> shift
        digit = (known & (radix - 1)).astype(jnp.int32)
        bins = jnp.full_like(digit, -1)
        for target in reversed(range(targets)):
            bins = jnp.where(known >> digit_bits == prefixes[:, target, None], target * radix + digit, bins)
        return bins

    def narrow(index: jax.Array, found: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        prefixes, ranks, count = found
        shift = (width - digit_bits * (index + 1)).astype(unsigned)
        tallies = [
            sample.tally(partial(bin_of, prefixes=own, shift=shift), targets * radix)
            for sample, own in zip(samples, _by_sample(prefixes, samples), strict=True)
        ]
        counts = jnp.concatenate(tallies).reshape(-1, targets, radix)
        # In the first pass every value matches the empty prefix, which counts them for free.
        count = jnp.where(index == 0, counts[:, :1].sum(axis=-1, dtype=jnp.int32), count)
        ranks = jnp.where(index == 0, ranks_for(count), ranks)
        first_with_prefix = jnp.argmax(prefixes[:, :, None] == prefixes[:, None, :], axis=-1)
        digit, ranks = _locate(jnp.take_along_axis(counts, first_with_prefix[..., None], axis=1), ranks)
        return prefixes << digit_bits | digit.astype(unsigned), ranks, count

    firsts = jnp.concatenate([sample.values[:, :1] for sample in samples])
    zeros = jnp.zeros_like(firsts, jnp.int32, shape=(len(firsts), targets))
    bits, _, count = lax.fori_loop(
        0, width // digit_bits, narrow, (zeros.astype(unsigned), zeros, zeros[:, :1])
    )
    sign = jnp.asarray(1 << (width - 1), unsigned)
    return lax.bitcast_convert_type(jnp.where(bits >= sign, bits ^ sign, ~bits), dtype), count


def _ordered_bits(values: jax.Array, unsigned: np.dtype) -> jax.Array:
    """Integers that sort as the floats do."""
    bits = lax.bitcast_convert_type(values, unsigned)
    sign = jnp.asarray(1 << (8 * unsigned.itemsize - 1), unsigned)
    return jnp.where(bits >= sign, ~bits, bits | sign)


def _locate(counts: jax.Array, ranks: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The bin that holds each rank, and the rank within it. Two short searches beat one long cumsum."""
    side = int(counts.shape[-1] ** 0.5)
    blocks = counts.reshape(*ranks.shape, side, side)

    def search(counts: jax.Array, ranks: jax.Array) -> tuple[jax.Array, jax.Array]:
        passed = jnp.cumsum(counts, axis=-1) <= ranks[..., None]
        index = jnp.minimum(passed.sum(axis=-1, dtype=jnp.int32), side - 1)
        return index, ranks - jnp.where(passed, counts, 0).sum(axis=-1, dtype=jnp.int32)

    block, ranks = search(blocks.sum(axis=-1, dtype=jnp.int32), ranks)
    index, ranks = search(jnp.take_along_axis(blocks, block[..., None, None], axis=2)[:, :, 0], ranks)
    return block * side + index, ranks
