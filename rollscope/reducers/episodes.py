"""Per-episode totals of per-step values, carried across rollouts."""

from collections.abc import Callable
from functools import partial
from typing import Literal, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float

T = TypeVar("T")
Pair = tuple[jax.Array, jax.Array]

Reduction = Literal["sum", "mean", "max", "min", "last"]
_COMBINERS: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
    "max": jnp.maximum,
    "min": jnp.minimum,
    "last": lambda _, value: value,
}


class OpenEpisodes(struct.PyTreeNode):
    """The episode in progress in each env.

    Attributes:
        sums: Each total so far, and how many steps it covers.
        errors: What rounding has added to `sums`, which the next step takes out again (Kahan's summation).
        finished: The agents that are already done.
    """

    sums: Float[Array, "2 series env"]
    errors: Float[Array, "2 series env"]
    finished: Bool[Array, "env agent"]

    @classmethod
    def start(cls, series: int, envs: int, agents: int) -> Self:
        sums, errors = (jnp.zeros((2, series, envs), float) for _ in range(2))
        return cls(sums, errors, jnp.zeros((envs, agents), bool))

    def of_unknown_start(self) -> Self:
        """Mark episodes that were joined midway, so that they end as faulty and not with a low return."""
        return self.replace(sums=self.sums + jnp.array([jnp.nan, 1])[:, None, None])

    def only(self, series: np.ndarray) -> Self:
        return self.replace(sums=self.sums[:, series], errors=self.errors[:, series])

    def continued_by(self, part: Self, series: np.ndarray) -> Self:
        """Take over the series with which `part` has gone on. The others have missed steps."""
        sums, errors = self.of_unknown_start().sums.at[:, series], self.errors.at[:, series]
        return part.replace(sums=sums.set(part.sums), errors=errors.set(part.errors))


def with_open_episodes(tree: T, change: Callable[[OpenEpisodes], OpenEpisodes]) -> T:
    def is_open(node: object) -> bool:
        return isinstance(node, OpenEpisodes)

    return jax.tree.map(lambda node: change(node) if is_open(node) else node, tree, is_leaf=is_open)


@partial(jax.jit, static_argnames="reductions")
def advance(
    episodes: OpenEpisodes,
    values: Float[Array, "series time env"],
    counted: Bool[Array, "series time env"],
    reductions: tuple[Reduction, ...],
    done: Bool[Array, "time env agent"],
    valid: Bool[Array, "time env agent"],
    abandoned: Bool[Array, "time env"],
) -> tuple[OpenEpisodes, Bool[Array, "time env"], Float[Array, "series time env"]]:
    """Run a rollout through the open episodes, and give those that stay open, the ends, and their totals.

    An episode ends when none of its agents is left. An abandoned one is dropped without ending.
    """
    finished, ended = _ends(episodes.finished, done & valid, valid, abandoned)
    kinds = np.array(reductions)[:, None]

    # Totals and counts are arrays of their own, and the loop is not unrolled, so that it stays vector code.
    def step(state: tuple[Pair, Pair], inputs: tuple[jax.Array, ...]) -> tuple[tuple[Pair, Pair], Pair]:
        (earlier, count), (value, counted, over) = state, inputs
        total, error = _added(earlier, value, counted)
        for kind in sorted(_COMBINERS.keys() & set(reductions)):
            combined = jnp.where(count[0] > 0, _COMBINERS[kind](earlier[0], value), value)
            total = jnp.where((kinds == kind) & counted, combined, total)
            error = jnp.where(kinds == kind, 0, error)
        state = (total, error), _added(count, 1, counted)
        # `where`, so that a NaN cannot reach the next episode.
        return jax.tree.map(lambda array: jnp.where(over, 0, array), state), (total, state[1][0])

    start = (episodes.sums[0], episodes.errors[0]), (episodes.sums[1], episodes.errors[1])
    steps: tuple[jax.Array, ...] = (values.swapaxes(0, 1), counted.swapaxes(0, 1), ended | abandoned)
    state, history = lax.scan(step, start, steps)
    totals, counts = history
    reduced = totals / jnp.where(kinds == "mean", counts, 1)
    reduced = jnp.where((counts > 0) | (kinds == "sum"), reduced, jnp.nan)
    sums, errors = (jnp.stack([state[0][part], state[1][part]]) for part in range(2))
    return OpenEpisodes(sums, errors, finished), ended & ~abandoned, reduced.swapaxes(0, 1)


def _added(earlier: Pair, value: jax.Array | int, counted: jax.Array) -> Pair:
    """Add to a sum and its rounding error, where the value counts."""
    total, error = earlier
    term = value - error
    return jnp.where(counted, total + term, total), jnp.where(counted, (total + term - total) - term, error)


def _ends(
    finished: jax.Array, done: jax.Array, valid: jax.Array, dropped: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Give the agents that are done after the rollout, and the steps at which the last one finishes."""
    if done.shape[-1] == 1:
        return finished, done[..., 0]

    def step(finished: jax.Array, inputs: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        done, valid, dropped = inputs
        ended = done.any(axis=-1) & (finished | done | ~valid).all(axis=-1)
        return (finished | done) & ~(ended | dropped)[:, None], ended

    return lax.scan(step, finished, (done, valid, dropped))


class Recent(struct.PyTreeNode):
    """The latest episodes' values, of which the last `count` are real."""

    values: Float[Array, "series size"]
    count: jax.Array

    @classmethod
    def empty(cls, series: int, size: int) -> Self:
        return cls(jnp.zeros((series, size), float), jnp.int32(0))

    def add(self, values: Float[Array, "series n"], mask: Bool[Array, " n"]) -> Self:
        """Append the columns where `mask` is true."""
        size, new = self.values.shape[1], mask.sum(dtype=jnp.int32)
        slot = size - new + jnp.cumsum(mask, dtype=jnp.int32) - 1
        slot = jnp.where(mask & (slot >= 0), slot, size)
        kept = jnp.roll(self.values, -new, axis=1).at[:, slot].set(values, mode="drop")
        return self.replace(values=kept, count=jnp.minimum(self.count + new, size))
