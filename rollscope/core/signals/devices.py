"""The axes over which one run is spread, and its signals from all of them as one."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.sharding import PartitionSpec, auto_axes, get_abstract_mesh

from rollscope.core.errors import InputError
from rollscope.core.signals.minibatch import Minibatch
from rollscope.reducers.tree import Tree, is_random_key

Axes = tuple[str, ...]


def bound_axes(names: Axes) -> Axes:
    """Give all the axes inside their maps, and none outside, where signals are global already."""
    bound = tuple(filter(_is_bound, names))
    if bound != names and (around := dict.fromkeys((*bound, *get_abstract_mesh().manual_axes))):
        unbound = [name for name in names if name not in bound]
        raise InputError(
            f"`axis_name` has {unbound}, but no map around the monitor is called so. Those that rollscope "
            f"can see are {list(around)}."
        )
    return bound


def gathered(place: str, signal: Tree, axes: Axes) -> Tree:
    """Join a signal from all replicas. Parameters and gradients are the same on each, so they stay."""
    if place in ("params", "optimizer") or not axes:
        return signal
    if isinstance(signal, Minibatch):
        local = signal.replace(grads=None, updates=None, clip_range=None, learning_rate=None)
        joined = jax.tree.map(lambda leaf: _joined(leaf, 0, axes), local)
        shared = ("grads", "updates", "clip_range", "learning_rate")
        return joined.replace(**{field: getattr(signal, field) for field in shared})
    return jax.tree.map(lambda leaf: _joined(leaf, int(place == "rollout"), axes), signal)


def replica_index(axes: Axes) -> jax.Array:
    """Number this replica. A `shard_map` that checks replication returns one copy, so it does not count."""
    copied = tuple(
        name
        for name in axes
        if jax.typeof(index := lax.axis_index(name)) == jax.typeof(lax.psum(index, name))
    )
    return lax.axis_index(copied) if copied else jnp.int32(0)


def mean_over(values: jax.Array, axes: Axes) -> jax.Array:
    return _over(lax.pmean, values.astype(float), axes)


@custom_vmap
def for_any_seed(flag: jax.Array) -> jax.Array:
    """Give all seeds one flag. With a flag for each, `vmap` would always run both branches of a `cond`."""
    return flag


for_any_seed.def_vmap(lambda size, batched, flags: (for_any_seed(flags.any(axis=0)), False))


def sharded_by_the_compiler(function: Callable[..., Tree]) -> Callable[..., Tree]:
    """Let the compiler shard a function, so that no reshape has to state its sharding."""

    def call(*arguments: Tree) -> Tree:
        if not (explicit := get_abstract_mesh().explicit_axes):
            return function(*arguments)
        return auto_axes(function, axes=explicit, out_sharding=PartitionSpec())(*arguments)

    return call


def _is_bound(name: str) -> bool:
    try:
        lax.axis_size(name)
    except NameError:
        return False
    return True


def _joined(leaf: jax.Array, axis: int, axes: Axes) -> jax.Array | None:
    if is_random_key(leaf):
        return None
    leaf = jnp.asarray(leaf)
    if leaf.ndim <= axis:
        return mean_over(leaf, axes)
    # A psum, unlike all_gather, is known to shard_map as the same on every device.
    own = jnp.arange(lax.axis_size(axes)) == lax.axis_index(axes)
    padded = jnp.where(own.reshape(-1, *[1] * (leaf.ndim - axis)), jnp.expand_dims(leaf, axis), 0)
    whole = _over(lax.psum, padded, axes).astype(leaf.dtype)
    return whole.reshape(*leaf.shape[:axis], -1, *leaf.shape[axis + 1 :])


def _over(collective: Callable[..., jax.Array], values: jax.Array, axes: Axes) -> jax.Array:
    """Apply a collective to one axis at a time, since JAX cannot mix those of `vmap` and of devices."""
    for name in axes:
        values = collective(values, name)
    return values
