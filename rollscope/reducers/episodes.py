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

from rollscope.reducers.kernels import stacked

T = TypeVar("T")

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


@partial(jax.jit, static_argnames=("reductions", "first_metric"))
def advance(
    episodes: OpenEpisodes,
    values: Float[Array, "series time env"],
    done: Bool[Array, "time env agent"],
    valid: Bool[Array, "time env agent"],
    abandoned: Bool[Array, "time env"],
    reductions: tuple[Reduction, ...],
    first_metric: int,
) -> tuple[OpenEpisodes, Bool[Array, "time env"], Float[Array, "series time env"]]:
    """Run a rollout through the open episodes, and give those that stay open, the ends, and their totals.

    An episode ends when none of its agents is left. An abandoned one is dropped without ending.

    Args:
        first_metric: The series from this one on skip a value that is not finite. In the others it counts.
    """
    finished, ended = _ends(episodes.finished, done & valid, valid, abandoned)
    kinds, counts_all = np.array(reductions)[:, None], np.arange(len(reductions))[:, None] < first_metric
    floats, integers = values.dtype, jnp.result_type(int)

    # The state is one array of integers, so that one kernel writes it and the counts stay exact.
    def step(state: jax.Array, inputs: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        (earlier, error), count, (value, is_over) = state[:2].view(floats), state[2], inputs
        counted, term = jnp.isfinite(value) | counts_all, value - error
        total = jnp.where(counted, earlier + term, earlier)
        error = jnp.where(counted, (earlier + term - earlier) - term, error)
        for kind in sorted(_COMBINERS.keys() & set(reductions)):
            combined = jnp.where(count > 0, _COMBINERS[kind](earlier, value), value)
            total = jnp.where((kinds == kind) & counted, combined, total)
            error = jnp.where(kinds == kind, 0, error)
        count += counted
        reduced = total / jnp.where(kinds == "mean", count, 1)
        state = jnp.where(is_over, 0, stacked([total.view(integers), error.view(integers), count]))
        return state, jnp.where((count > 0) | (kinds == "sum"), reduced, jnp.nan)

    (total, count), (error, count_error) = episodes.sums, episodes.errors
    exact_count = count.astype(integers) - count_error.astype(integers)
    start = stacked([total.view(integers), error.view(integers), exact_count])
    state, reduced = lax.scan(step, start, (values.swapaxes(0, 1), ended | abandoned))
    (total, error), count = state[:2].view(floats), state[2].astype(floats)
    sums, errors = stacked([total, count]), stacked([error, count.astype(integers) - state[2]])
    return OpenEpisodes(sums, errors, finished), ended & ~abandoned, reduced.swapaxes(0, 1)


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
