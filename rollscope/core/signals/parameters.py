"""Parameters and gradients in one form, whether they come from nnx, linen or plain pytrees."""

import math
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from itertools import cycle, islice
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, serialization, struct
from jaxtyping import Array, Bool, Float

from rollscope.core.errors import InputError
from rollscope.reducers.norms import norm, norms_of, values_at
from rollscope.reducers.tree import Tree, named_leaves

COORDINATES = 64
"""How many parameters the optimiser is replayed on."""

_MOST_ARRAYS = 16


def named_parameters(params: Tree) -> OrderedDict[str, jax.Array]:
    """List the trainable arrays by path, without batch statistics, counters and random keys."""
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
    """Replace each of linen's dicts of collections by its `params`, at any depth."""
    if isinstance(node, list | tuple) and not hasattr(node, "_fields"):
        return list(map(_without_collections, node))
    if not isinstance(node, Mapping) or isinstance(node, nnx.State | OrderedDict):
        return node
    if isinstance(node.get("params"), Mapping):
        arrays = {key: child for key, child in node.items() if not isinstance(child, Mapping)}
        return {**node["params"], **arrays}
    return {key: _without_collections(child) for key, child in node.items()}


def coordinate_places(sizes: Sequence[int]) -> list[tuple[int, int]]:
    """Choose `COORDINATES` places in arrays of these sizes, each as an array's index and a flat index."""
    filled = [index for index, size in enumerate(sizes) if size]
    filled = filled[:: math.ceil(len(filled) / _MOST_ARRAYS) or 1]
    rng = np.random.default_rng(0)
    return [(array, int(rng.integers(sizes[array]))) for array in islice(cycle(filled), COORDINATES)]


def coordinates_of(*trees: Sequence[jax.Array]) -> jax.Array:
    """Pick the same `COORDINATES` values of each list of arrays. Complex ones count by their magnitude."""
    sizes = [array.size for array in trees[0]]
    if not (places := coordinate_places(sizes)):
        return jnp.zeros(len(trees) * COORDINATES, float)
    shifted = [(tree * len(sizes) + array, at) for tree in range(len(trees)) for array, at in places]
    return values_at([array for tree in trees for array in tree], shifted)


class Gradients(struct.PyTreeNode):
    """The norm of each parameter array's gradient and update, over some gradient steps.

    Attributes:
        fresh: The steps that count.
        coordinates: A few values of the gradient, and then those of the update.
    """

    names: tuple[str, ...] = struct.field(pytree_node=False)
    grad: Float[Array, "array step"]
    update: Float[Array, "array step"] | None
    fresh: Bool[Array, " step"] | None = None
    coordinates: Float[Array, "coordinate step"] | None = None

    @classmethod
    def of_step(cls, grads: Tree, updates: Tree = None) -> Self | None:
        named = named_parameters(grads)
        if not named:
            return None
        trees = [list(named.values())]
        if updates is not None:
            named_updates = named_parameters(updates)
            if list(named_updates) != list(named):
                raise InputError(
                    f"`updates` has the arrays {list(named_updates)}, and `grads` {list(named)}."
                )
            trees.append(list(named_updates.values()))
        grad, *update = jnp.split(norms_of([array for tree in trees for array in tree])[:, None], len(trees))
        return cls(tuple(named), grad, update[0] if update else None, None, coordinates_of(*trees)[:, None])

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
        return cls(
            Gradients(names, grad, update, None, jnp.zeros((2 * COORDINATES, size), float)), jnp.uint32(0)
        )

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
        """Give the steps after the first `count`, oldest first."""
        size = self.ring.grad.shape[1]
        oldest = (self.count % size).astype(jnp.int32)
        ordered = jax.tree.map(lambda ring: jnp.roll(ring, -oldest, axis=1), self.ring)
        new = jnp.minimum(self.count - count, self.count)  # a new optimiser starts again from zero
        return ordered.replace(fresh=jnp.arange(size, 0, -1, dtype=jnp.uint32) <= new)


def _gradients_as_dict(gradients: Gradients) -> dict[str, jax.Array | None]:
    return {name: value for name, value in vars(gradients).items() if name != "names"}


# The state of an optimiser that an earlier release watched has no `coordinates`.
serialization.register_serialization_state(
    Gradients, _gradients_as_dict, lambda template, saved: template.replace(**saved), override=True
)
