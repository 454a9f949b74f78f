"""Per-episode totals of per-step values, carried across rollouts."""

from collections.abc import Sequence
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax

Reduction = Literal["sum", "mean", "max", "min", "last"]


class OpenEpisodes(struct.PyTreeNode):
    """The episode in progress in each env.

    Attributes:
        totals: `[series, env]`.
        counts: `[series, env]`: how many steps each total covers.
        length: `[env]`.
        finished: `[env, agent]`: the agents that are already done.
    """

    totals: jax.Array
    counts: jax.Array
    length: jax.Array
    finished: jax.Array

    @classmethod
    def start(cls, series: int, envs: int, agents: int) -> Self:
        counts, length = jnp.zeros((series, envs), jnp.int32), jnp.zeros(envs, jnp.int32)
        return cls(jnp.zeros((series, envs), float), counts, length, jnp.zeros((envs, agents), bool))


class Ends(struct.PyTreeNode):
    """Every step of a rollout, of which those in `ended` close an episode.

    Attributes:
        ended: `[time, env]`.
        length: `[time, env]`.
        totals: `[series, time, env]`.
    """

    ended: jax.Array
    length: jax.Array
    totals: jax.Array


def advance(
    episodes: OpenEpisodes,
    values: jax.Array,
    counted: jax.Array,
    reductions: Sequence[Reduction],
    done: jax.Array,
    valid: jax.Array,
    abandoned: jax.Array | None = None,
) -> tuple[OpenEpisodes, Ends]:
    """Run a rollout through the open episodes. An episode ends when none of its agents is left.

    Args:
        values: `[time, series, env]`.
        counted: `[time, series, env]`: where a value belongs to the episode.
        reductions: One for each series.
        done: `[time, env, agent]`.
        valid: `[time, env, agent]`. A step with no valid agent is not part of any episode.
        abandoned: `[time, env]`: where the open episode is dropped without ending.
    """
    kinds = np.array(reductions)[:, None]
    combiners: dict[str, Any] = {"max": jnp.maximum, "min": jnp.minimum, "last": lambda _, value: value}

    def step(open_: OpenEpisodes, inputs: tuple[Any, ...]) -> tuple[OpenEpisodes, Ends]:
        value, counted, done, valid, abandoned = inputs
        combined = open_.totals + value
        for kind in sorted(combiners.keys() & set(reductions)):
            combined = jnp.where(kinds == kind, combiners[kind](open_.totals, value), combined)
        totals = jnp.where(counted, jnp.where(open_.counts == 0, value, combined), open_.totals)
        counts = open_.counts + counted
        real = valid.any(axis=-1)
        length = open_.length + real
        finished = open_.finished | (done & valid)
        ended = (done & valid).any(axis=-1) & (finished | ~valid).all(axis=-1)
        over = ended
        if abandoned is not None:
            ended, over = ended & ~abandoned, ended | abandoned
        result = jnp.where(kinds == "mean", totals / jnp.maximum(counts, 1), totals)
        # `where`, not a product: a NaN total must not reach the next episode.
        carried = OpenEpisodes(
            totals=jnp.where(over, 0, totals),
            counts=jnp.where(over, 0, counts),
            length=jnp.where(over, 0, length),
            finished=finished & ~over[:, None],
        )
        return carried, Ends(ended, length, result)

    episodes, ends = lax.scan(step, episodes, (values, counted, done, valid, abandoned))
    return episodes, ends.replace(totals=ends.totals.swapaxes(0, 1))


class Recent(struct.PyTreeNode):
    """The latest episodes' values, `[series, size]`, of which the last `count` are real."""

    values: jax.Array
    count: jax.Array

    @classmethod
    def empty(cls, series: int, size: int) -> Self:
        return cls(jnp.zeros((series, size), float), jnp.int32(0))

    def add(self, values: jax.Array, mask: jax.Array) -> Self:
        """Append the columns of `[series, n]` values where `mask` is true."""
        size, new = self.values.shape[1], mask.sum(dtype=jnp.int32)
        slot = size - new + jnp.cumsum(mask, dtype=jnp.int32) - 1
        slot = jnp.where(mask & (slot >= 0), slot, size)
        kept = jnp.roll(self.values, -new, axis=1).at[:, slot].set(values, mode="drop")
        return self.replace(values=kept, count=jnp.minimum(self.count + new, size))
