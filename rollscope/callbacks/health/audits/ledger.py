"""Keeps a measure's sums in the carry, and shows them to the host at updates 1, 2, 4, 8 and so on."""

import math
from collections.abc import Mapping
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.tree_util import PyTreeDef

from rollscope.callbacks.health.audits.audit import Audit, Sums, Verdict
from rollscope.reducers.kernels import placed
from rollscope.reducers.reducer import Reducer
from rollscope.reducers.tree import Tree

_LONGEST_WAIT = 512
_FADING = 0.25


def blank_ledger(sums: Tree) -> jax.Array:
    """Two rows: the running sums, and those of the last showing. Each begins with its count of updates."""
    return jnp.zeros((2, 1 + sum(leaf.size for leaf in jax.tree.leaves(sums))), float)


def booked(ledger: jax.Array, sums: Tree, update: jax.Array, fades: bool) -> jax.Array:
    leaves = [jnp.ravel(leaf) if jnp.ndim(leaf) else leaf for leaf in jax.tree.leaves(sums)]
    starts = np.cumsum([1, *map(jnp.size, leaves)]).tolist()
    updates, earlier = update + 1, ledger[0, 0].astype(int)
    kept = jnp.where(fades & _is_shown(earlier) & (updates != earlier), _FADING, 1)
    running = kept * ledger[0] + placed(dict(zip(starts, leaves, strict=False)), starts[-1])
    running = jnp.where(np.arange(starts[-1]) == 0, updates, running)
    return jnp.where(np.array([[True], [False]]) | _is_shown(updates), running, ledger)


def _is_shown(updates: jax.Array) -> jax.Array:
    return (updates & (updates - 1) == 0) | (updates % _LONGEST_WAIT == 0)


class Showing(Reducer):
    """The sums that were on show when a report's window opened, and when it closed.

    An alarm fires when its audit fails on the second and not on the first. So it fires once, although
    `decode` remembers nothing.

    Attributes:
        rows: Those two, with counts of updates that are 1 too high, so that an empty window differs.
    """

    BEFORE, AFTER = range(2)

    structure: PyTreeDef = struct.field(pytree_node=False)
    shapes: tuple[tuple[int, ...], ...] = struct.field(pytree_node=False)
    rows: jax.Array

    @classmethod
    def of(cls, sums: Tree, before: jax.Array, after: jax.Array) -> Self:
        leaves, structure = jax.tree.flatten(sums)
        rows = jnp.where(np.array([[True], [False]]), before[1], after[1]) + (np.arange(after.shape[1]) == 0)
        return cls(structure, tuple(map(jnp.shape, leaves)), rows)

    def merge(self, later: Self) -> Self:
        if later.structure != self.structure:  # the signal came without some of its fields
            return self
        keeps = (later.rows[0, 0] == 0) | (np.array([[True], [False]]) & (self.rows[0, 0] > 0))
        return self.replace(rows=jnp.where(keeps, self.rows, later.rows))

    # On the host.

    @property
    def is_new(self) -> bool:
        return self.rows[self.BEFORE].tobytes() != self.rows[self.AFTER].tobytes()

    def sums(self, row: int) -> Mapping[str, Sums] | None:
        """By agent. There are none before the first showing, nor after a NaN, which has its own alarm."""
        values = np.asarray(self.rows[row], np.float64)
        if values[0] <= 1 or not np.isfinite(values).all():
            return None
        parts = np.split(values[1:], np.cumsum([math.prod(shape) for shape in self.shapes[:-1]], dtype=int))
        leaves = [part.reshape(shape)[()] for part, shape in zip(parts, self.shapes, strict=True)]
        return jax.tree.unflatten(self.structure, leaves)


def verdict_of(audit: Audit, shown: Mapping[str, Mapping[str, Sums] | None]) -> Verdict | None:
    """From the sums of each measure, by agent. One agent's failure is the audit's."""
    own, *others = (shown.get(measure.name) or {} for measure in audit.measures)
    verdicts = {
        agent: audit.judge(sums, *(other.get(agent, next(iter(other.values()), {})) for other in others))
        for agent, sums in own.items()
    }
    failures = {agent: verdict for agent, verdict in verdicts.items() if verdict.status == "failed"}
    if not failures:
        return next(iter(verdicts.values()), None)
    agent, verdict = next(iter(failures.items()))
    return verdict._replace(words=f"For {agent}: {verdict.words}") if len(own) > 1 else verdict
