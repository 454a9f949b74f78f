"""Signals from all the devices of a `shard_map` or `pmap` axis, as one."""

import jax
import jax.numpy as jnp
from jax import lax

from rollscope.core.signals import Minibatch
from rollscope.reducers.tree import Tree, is_random_key


def gathered(place: str, signal: Tree, axis_name: str) -> Tree:
    """The same signal on every device. Parameters and gradients are replicated, so one copy is taken."""
    if place in ("params", "optimizer") or not _is_bound(axis_name):  # outside, signals are global already
        return signal
    if isinstance(signal, Minibatch):
        local = signal.replace(grads=None, updates=None, clip_range=None, learning_rate=None)
        joined = jax.tree.map(lambda leaf: _joined(leaf, 0, axis_name), local)
        shared = ("grads", "updates", "clip_range", "learning_rate")
        return joined.replace(**{field: getattr(signal, field) for field in shared})
    return jax.tree.map(lambda leaf: _joined(leaf, int(place == "rollout"), axis_name), signal)


def on_first_device(axis_name: str | None) -> jax.Array | bool:
    return lax.axis_index(axis_name) == 0 if axis_name and _is_bound(axis_name) else True


def _is_bound(axis_name: str) -> bool:
    try:
        lax.axis_size(axis_name)
    except NameError:
        return False
    return True


def _joined(leaf: jax.Array, axis: int, axis_name: str) -> jax.Array | None:
    if is_random_key(leaf):
        return None
    leaf = jnp.asarray(leaf)
    if leaf.ndim <= axis:
        return lax.pmean(leaf.astype(float), axis_name)
    # A psum, unlike all_gather, is known to shard_map as the same on every device.
    own = jnp.arange(lax.axis_size(axis_name)) == lax.axis_index(axis_name)
    padded = jnp.where(own.reshape(-1, *[1] * (leaf.ndim - axis)), jnp.expand_dims(leaf, axis), 0)
    whole = lax.psum(padded, axis_name).astype(leaf.dtype)
    return whole.reshape(*leaf.shape[:axis], -1, *leaf.shape[axis + 1 :])
