"""Names and masks for the leaves of a tree."""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, PyTree, Shaped

Tree: TypeAlias = Any
"""An array, or mappings, sequences, dataclasses and other pytrees of them. No static type can say that."""

Mask: TypeAlias = PyTree[Shaped[Array, "..."]]
"""True where a value counts: one array, or one for each agent. It lines up with the values' leading axes."""


def join(*names: str) -> str:
    return "/".join(name for name in names if name)


def named_leaves(
    tree: Tree, prefix: str = "", is_leaf: Callable[[object], bool] = lambda _: False
) -> dict[str, Tree]:
    """Flatten mappings, sequences, dataclasses and any other pytree to `{"name/child": leaf}`."""
    leaves: dict[str, Tree] = {}
    for name, leaf in _walk(tree, prefix, is_leaf):
        if name in leaves:
            raise ValueError(f"Two values are both named {name!r}. Rename one of them.")
        leaves[name] = leaf
    return leaves


def named_arrays(tree: Tree, prefix: str = "") -> dict[str, jax.Array]:
    """Flatten a tree to checked arrays by name. Random keys hold nothing to measure, and are left out."""
    leaves = named_leaves(tree, prefix).items()
    return {name: as_array(name, leaf) for name, leaf in leaves if not is_random_key(leaf)}


def is_random_key(leaf: object) -> bool:
    if not isinstance(leaf, jax.Array | jax.ShapeDtypeStruct):
        return False
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def as_pytree(tree: Tree, name: str) -> Tree:
    """Convert a tree to a form that `jit` takes, in which plain dataclasses and mappings are dicts."""

    def convert(path: jax.tree_util.KeyPath, leaf: Tree) -> Tree:
        if isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct | float | int):
            return _without_overflow(leaf)
        here = join(name, jax.tree_util.keystr(path, simple=True, separator="/"))
        children = _children(leaf)
        return as_array(here, leaf) if children is None else as_pytree(dict(children), here)

    return jax.tree.map_with_path(convert, tree)


def as_array(name: str, leaf: Tree) -> jax.Array:
    try:
        array = jnp.asarray(_without_overflow(leaf))
    except (TypeError, ValueError, OverflowError):
        raise TypeError(f"{name!r} must be an array or a number, not {type(leaf).__name__}.") from None
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.bool_, jnp.integer, jnp.floating)):
        raise TypeError(f"{name!r} must hold booleans or real numbers, not {array.dtype}.")
    return array


def _without_overflow(leaf: Tree) -> Tree:
    """Turn host integers that would wrap in JAX's 32 bits into floats."""
    if isinstance(leaf, np.ndarray | np.generic | int) and np.asarray(leaf).dtype in (np.int64, np.uint64):
        return np.asarray(leaf, np.float64) if np.any(np.asarray(leaf).astype(np.int32) != leaf) else leaf
    return leaf


def _walk(node: Tree, name: str, is_leaf: Callable[[object], bool]) -> Iterator[tuple[str, Tree]]:
    if isinstance(node, nnx.Variable) and not is_leaf(node):
        node = node.get_value()
    children = None if is_leaf(node) else _children(node)
    if children is None:
        yield name, node
        return
    for key, child in children:
        yield from _walk(child, join(name, key), is_leaf)


def _children(node: Tree) -> list[tuple[str, Tree]] | None:
    if isinstance(node, Mapping):
        items = [(str(key), child) for key, child in node.items()]
        # jit sorts plain dicts, so sorting here gives one order on both sides of it.
        return items if isinstance(node, OrderedDict) else sorted(items, key=lambda item: item[0])
    if dataclasses.is_dataclass(node) and jax.tree_util.all_leaves([node]):
        return [(field.name, getattr(node, field.name)) for field in dataclasses.fields(node)]
    if jax.tree_util.all_leaves([node]):
        return None
    pairs, _ = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    return [(jax.tree_util.keystr(path, simple=True), child) for path, child in pairs]


def mask_for(name: str, shape: tuple[int, ...], mask: Mask) -> jax.Array:
    """Give the part of `mask` that applies to one leaf, in the leaf's shape.

    A mask lines up with the leading axes. Where it is finer than the leaf (one for each agent, say,
    while the leaf belongs to the whole env), a value counts when any part of the mask says so.
    """
    parts = named_arrays(mask)
    own = [part for key, part in parts.items() if f"/{key}/" in f"/{name}/"]
    fitted = [_fit(name, part.astype(bool), shape) for part in own or parts.values()]
    return jnp.stack(fitted).any(axis=0) if len(fitted) > 1 else fitted[0]


def _fit(name: str, mask: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    shared = 0
    while shared < min(mask.ndim, len(shape)) and mask.shape[shared] in (1, shape[shared]):
        shared += 1
    if shared < min(mask.ndim, len(shape), 2):
        raise ValueError(f"A mask of shape {mask.shape} does not fit the leading axes of {name!r}, {shape}.")
    if shared < mask.ndim:
        mask = mask.any(axis=tuple(range(shared, mask.ndim)))
    return jnp.broadcast_to(mask.reshape(mask.shape + (1,) * (len(shape) - shared)), shape)
