"""Per-episode totals of per-step values, carried across rollouts."""

from collections.abc import Sequence
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax

Reduction = Literal["sum", "mean", "max", "min", "last"]
_COMBINERS: dict[str, Any] = {"max": jnp.maximum, "min": jnp.minimum, "last": lambda _, value: value}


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
        totals, counts = jnp.zeros((series, envs), float), jnp.zeros((series, envs), float)
        return cls(totals, counts, jnp.zeros(envs, float), jnp.zeros((envs, agents), bool))

    def of_unknown_start(self) -> Self:
        """Episodes that were joined midway. They end as faulty, rather than with a return that is too low."""
        return self.replace(totals=self.totals + jnp.nan, counts=self.counts + 1)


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
    dropped = jnp.zeros(done.shape[:2], bool) if abandoned is None else abandoned
    finished, ended = _ends(episodes.finished, done & valid, valid, dropped)

    # Totals, counts and the length advance as rows of one array: on a CPU a step costs by the kernel.
    series = len(reductions)
    kinds = np.array([*reductions, *["sum"] * (series + 1)])[:, None]
    firsts = np.select([kinds == "max", kinds == "min"], [-np.inf, np.inf], 0).astype(values.dtype)
    present = jnp.concatenate([counted, counted, valid.any(axis=-1)[:, None]], axis=1)
    steps = jnp.concatenate([values, jnp.ones_like(present[:, series:], values.dtype)], axis=1)

    def step(rows: jax.Array, inputs: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        value, present, over = inputs
        combined = rows + value
        for kind in sorted(_COMBINERS.keys() & set(reductions)):
            combined = jnp.where(kinds == kind, _COMBINERS[kind](rows, value), combined)
        rows = jnp.where(present, combined, rows)
        return jnp.where(over, firsts, rows), rows  # `where`, so that a NaN cannot reach the next episode

    totals = jnp.where(episodes.counts > 0, episodes.totals, firsts[:series])
    rows = jnp.concatenate([totals, episodes.counts, episodes.length[None]])
    rows, history = lax.scan(step, rows, (steps, present, ended | dropped))
    totals, counts, length = jnp.split(history.swapaxes(0, 1), [series, 2 * series])
    own = kinds[:series, None]
    totals = jnp.where((counts > 0) | (own == "sum"), totals / jnp.where(own == "mean", counts, 1), jnp.nan)
    carried = OpenEpisodes(rows[:series], rows[series:-1], rows[-1], finished)
    return carried, Ends(ended & ~dropped, length[0], totals)


def _ends(
    finished: jax.Array, done: jax.Array, valid: jax.Array, dropped: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The agents that are done when the rollout ends, and where the last agent of an episode finishes."""
    if done.shape[-1] == 1:
        return finished, done[..., 0]

    def step(finished: jax.Array, inputs: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        done, valid, dropped = inputs
        ended = done.any(axis=-1) & (finished | done | ~valid).all(axis=-1)
        return (finished | done) & ~(ended | dropped)[:, None], ended

    return lax.scan(step, finished, (done, valid, dropped))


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
