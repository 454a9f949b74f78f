"""Parameters and gradients in one form, whether they come from nnx, linen or plain pytrees."""

import math
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Self

import jax
import jax.numpy as jnp
from flax import nnx, struct

from rollscope.core.errors import InputError
from rollscope.reducers.norms import norm, norms_of
from rollscope.reducers.tree import Tree, named_leaves

_MOST_ARRAYS = 16


def named_parameters(params: Tree) -> OrderedDict[str, jax.Array]:
    """The trainable arrays by path: batch statistics, counters and random keys are left out."""
    if isinstance(params, nnx.Module):
        params = nnx.state(params, nnx.Param)
    params = _without_collections(params)
    named = OrderedDict()
    for name, leaf in named_leaves(params, is_leaf=lambda node: isinstance(node, nnx.Variable)).items():
        if isinstance(leaf, nnx.Param):
            leaf = leaf.get_value()
        elif isinstance(leaf, nnx.Variable):
            continue
        dtype = type(leaf) if isinstance(leaf, float | complex) else getattr(leaf, "dtype", bool)
        if jnp.issubdtype(dtype, jnp.inexact):
            named[name] = jnp.asarray(leaf) if isinstance(leaf, float | complex) else leaf
    return named


def _without_collections(node: Tree) -> Tree:
    """Linen's `params` collection in place of each dict of collections, at any depth."""
    if isinstance(node, list | tuple) and not hasattr(node, "_fields"):
        return list(map(_without_collections, node))
    if not isinstance(node, Mapping) or isinstance(node, nnx.State | OrderedDict):
        return node
    if isinstance(node.get("params"), Mapping):
        arrays = {key: child for key, child in node.items() if not isinstance(child, Mapping)}
        return {**node["params"], **arrays}
    return {key: _without_collections(child) for key, child in node.items()}


def coordinates_of(arrays: Sequence[jax.Array], count: int) -> jax.Array:
    """Pick about `count` values, spread over the arrays. Arrays of the same shapes give the same places."""
    arrays = [array for array in arrays if array.size]
    arrays = arrays[:: math.ceil(len(arrays) / _MOST_ARRAYS) or 1]
    picks = []
    for array in arrays:
        share = count // len(arrays)
        # An odd stride does not keep to one column of a matrix.
        picks.append(array.ravel()[:: array.size // share - 1 | 1 if array.size > share else 1][:share])
    return jnp.concatenate([pick.real.astype(float) for pick in picks]) if picks else jnp.zeros(0)


class Gradients(struct.PyTreeNode):
    """The norm of each parameter array's gradient and update, over some gradient steps.

    Attributes:
        grad: `[array, step]`.
        update: `[array, step]`.
        fresh: `[step]`: the steps that count.
    """

    names: tuple[str, ...] = struct.field(pytree_node=False)
    grad: jax.Array
    update: jax.Array | None
    fresh: jax.Array | None = None

    @classmethod
    def of_step(cls, grads: Tree, updates: Tree = None) -> Self | None:
        named = named_parameters(grads)
        if not named:
            return None
        if updates is None:
            return cls(tuple(named), norms_of(list(named.values()))[:, None], None)
        named_updates = named_parameters(updates)
        if list(named_updates) != list(named):
            raise InputError(f"`updates` has the arrays {list(named_updates)}, and `grads` {list(named)}.")
        grad, update = jnp.split(norms_of([*named.values(), *named_updates.values()])[:, None], 2)
        return cls(tuple(named), grad, update)

    def global_norm(self) -> jax.Array:
        return norm(self.grad.T)


class GradientLog(struct.PyTreeNode):
    """A ring of the latest steps' norms, which an optimiser keeps until the monitor reads it."""

    ring: Gradients
    count: jax.Array

    @classmethod
    def empty(cls, params: Tree, size: int) -> Self:
        names = tuple(named_parameters(params))
        grad, update = (jnp.zeros((len(names), size), float) for _ in range(2))
        return cls(Gradients(names, grad, update), jnp.uint32(0))

    @classmethod
    def inside(cls, tree: Tree) -> Self:
        leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, cls))
        logs = [leaf for leaf in leaves if isinstance(leaf, cls)]
        if len(logs) != 1:
            raise InputError(
                f"`optimizer` must be the state of one optimiser that is wrapped in "
                f"rollscope.integrations.optax.watch, and it holds {len(logs)}."
            )
        # nnx.Optimizer wraps each array of the state in a Variable.
        return jax.tree.map(
            lambda leaf: leaf.get_value() if isinstance(leaf, nnx.Variable) else leaf,
            logs[0],
            is_leaf=lambda node: isinstance(node, nnx.Variable),
        )

    def append(self, grads: Tree, updates: Tree) -> Self:
        step, slot = Gradients.of_step(grads, updates), self.count % self.ring.grad.shape[1]
        ring = jax.tree.map(lambda ring, new: ring.at[:, slot].set(new[:, 0]), self.ring, step or self.ring)
        return self.replace(ring=ring, count=self.count + 1)

    def since(self, count: jax.Array) -> Gradients:
        """The steps after the first `count`, oldest first."""
        size = self.ring.grad.shape[1]
        oldest = (self.count % size).astype(jnp.int32)
        ordered = jax.tree.map(lambda ring: jnp.roll(ring, -oldest, axis=1), self.ring)
        new = jnp.minimum(self.count - count, self.count)  # a new optimiser starts again from zero
        return ordered.replace(fresh=jnp.arange(size, 0, -1, dtype=jnp.uint32) <= new)
