"""The order in which an epoch visits the samples."""

from functools import partial

import jax
import jax.numpy as jnp

_ROUNDS, _MIN_SIDE = 3, 4


def shuffles(key: jax.Array, count: int, height: int, width: int) -> jax.Array:
    """Draw `count` random permutations of the `height * width` cells of a grid.

    `jax.random.permutation` sorts, which on a CPU is a third of a small update. Here each round rotates
    every column and then every row by its own random amount: a Feistel network, and so a bijection.
    """
    if min(height, width) < _MIN_SIDE:  # too few rotations to mix well
        return jax.vmap(lambda key: jax.random.permutation(key, height * width))(jax.random.split(key, count))
    turns = (jax.random.bits(key, (_ROUNDS, count, height + width), jnp.uint32) >> 2).astype(jnp.int32)
    row, column = jnp.divmod(jnp.tile(jnp.arange(height * width), (count, 1)), width)
    pick = partial(jnp.take_along_axis, axis=1, mode="promise_in_bounds")
    for turn in turns:
        row = (row + pick(turn[:, height:], column)) % height
        column = (column + pick(turn[:, :height], row)) % width
    return row * width + column
