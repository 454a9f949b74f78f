"""A rollout or minibatch of any structure, as plain arrays for each agent.

A field whose shape leaves its meaning in doubt is left out, so that the audits which need it are not run.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp
from flax import struct

from rollscope.callbacks.health.audits.audit import Sums, Taken
from rollscope.core.callback import Signals
from rollscope.core.signals.minibatch import Minibatch, mean_entropy
from rollscope.core.signals.rollout import WHOLE_ENV, Rollout, by_agent, time_and_envs
from rollscope.reducers.tree import Tree, mask_for, named_arrays

T = TypeVar("T")

MOST_AGENTS = 4
"""Agents share the code that is audited, so a few speak for all."""

_MOST_DIMENSIONS = 512
_LOSS_NAMES = {
    "actor": ("actor", "policy", "pg_loss"),
    "critic": ("critic", "value", "v_loss", "vf_loss"),
    "regularization": ("regulari",),
}


class Steps(struct.PyTreeNode):
    """One agent's rollout, `[time, env]`, with zeros where it is not valid.

    Attributes:
        obs: `[time, env, dimension]`, like `action`. A large observation, such as an image, is left out.
        log_prob: Summed, if it was given for each dimension.
        floating_obs: Whether all of the observation was given as floats.
    """

    discrete: bool = struct.field(pytree_node=False)
    floating_obs: bool = struct.field(pytree_node=False)
    terminated: jax.Array
    truncated: jax.Array
    valid: jax.Array
    reward: jax.Array
    obs: jax.Array | None
    action: jax.Array | None
    log_prob: jax.Array | None
    value: jax.Array | None
    value_target: jax.Array | None
    advantage: jax.Array | None


def first_envs(tree: T, steps: int) -> T:
    """As many as have that many steps together."""
    return jax.tree.map(lambda leaf: leaf[:, : max(2, steps // len(leaf))], tree)


def shifted(array: jax.Array, by: int, axis: int = 0) -> jax.Array:
    """What lies that many steps on, with zeros past the edge."""
    widths = [(-by, by, 0) if each == axis else (0, 0, 0) for each in range(array.ndim)]
    return jax.lax.pad(array, jnp.zeros((), array.dtype), widths)


def steps_by_agent(rollout: Rollout) -> dict[str, Steps]:
    """The agents are those of the values, or else of log-probabilities or flags, by name or third axis."""
    shape = time_and_envs(rollout)
    if 0 in shape:
        return {}
    guides = (_fitting(tree, shape) for tree in (rollout.value, rollout.log_prob, rollout.terminated))
    guide = {name: leaf for name, leaf in next(filter(None, guides), {}).items() if name != WHOLE_ENV}
    agents = [
        (name, index, leaf.shape[2]) if leaf.ndim > 2 and leaf.shape[2] > 1 else (name, 0, 0)
        for name, leaf in (guide or {"": jnp.zeros(shape)}).items()
        for index in range(leaf.shape[2] if leaf.ndim > 2 else 1)
    ]
    return {
        f"{name}[{index}]" if count else name: _steps_of(rollout, name, index, count)
        for name, index, count in agents[:MOST_AGENTS]
    }


def for_each_agent(take: Callable[[Steps], Sums | None]) -> Callable[[Signals, jax.Array], Taken]:
    """A measure of rollouts that needs no memory, from that of one agent's steps."""

    def taken(signals: Signals, memory: jax.Array) -> Taken:
        agents = steps_by_agent(signals.rollout).items()
        return Taken({agent: sums for agent, steps in agents if (sums := take(steps))})

    return taken


def _steps_of(rollout: Rollout, name: str, index: int, count: int) -> Steps:
    shape = time_and_envs(rollout)

    def is_by_agent(leaf: jax.Array, least_axes: int = 3) -> bool:
        return leaf.ndim >= least_axes and leaf.shape[2] == count

    def own(tree: Tree, least_axes: int = 3) -> dict[str, jax.Array]:
        leaves = _own(_fitting(tree, shape), name)
        return {
            key: leaf[:, :, index] if is_by_agent(leaf, least_axes) else leaf for key, leaf in leaves.items()
        }

    def flags(tree: Tree) -> jax.Array:
        return by_agent(own(tree)).all(axis=-1) if own(tree) else jnp.zeros(shape, bool)

    valid = by_agent(own(rollout.valid)).any(axis=-1) if own(rollout.valid) else jnp.ones(shape, bool)

    def columns(leaves: Mapping[str, jax.Array], most: int = _MOST_DIMENSIONS) -> jax.Array | None:
        flat = [leaf.reshape(*shape, -1) for leaf in leaves.values()]
        if not 0 < sum(leaf.shape[2] for leaf in flat) <= most:
            return None
        return jnp.where(valid[..., None], jnp.concatenate(flat, axis=-1, dtype=float), 0)

    def summed(tree: Tree, most: int = 1) -> jax.Array | None:
        found = columns(own(tree), most)
        return None if found is None else found.sum(axis=-1)

    # A joint log-probability belongs to the whole action.
    log_probs = _own(_fitting(rollout.log_prob, shape), name).values()
    is_joint = count and log_probs and not any(map(is_by_agent, log_probs))
    action, obs = _fitting(rollout.action, shape) if is_joint else own(rollout.action), own(rollout.obs, 4)
    terminated, reward = flags(rollout.terminated), summed(rollout.reward, _MOST_DIMENSIONS)
    return Steps(
        discrete=not any(map(_is_floating, action.values())),
        floating_obs=all(map(_is_floating, obs.values())),
        terminated=terminated,
        truncated=flags(rollout.truncated) & ~terminated,
        valid=valid,
        reward=jnp.zeros(shape) if reward is None else reward,
        obs=columns(obs),
        action=columns(action),
        log_prob=summed(rollout.log_prob, _MOST_DIMENSIONS),
        value=summed(rollout.value),
        value_target=summed(rollout.value_target),
        advantage=summed(rollout.advantage),
    )


class Samples(struct.PyTreeNode):
    """One agent's minibatch.

    Attributes:
        arrays: The fields that go by sample, flat, each with its mask and with zeros outside it.
        numbers: The mean `entropy`, the `clip_range`, and the losses under their usual names.
    """

    arrays: dict[str, tuple[jax.Array, jax.Array]]
    numbers: dict[str, jax.Array]


def samples_by_agent(minibatch: Minibatch) -> dict[str, Samples]:
    """Agents are pooled unless each has losses of its own."""
    losses = named_arrays(minibatch.losses)
    names = [name for name in named_arrays(minibatch.log_ratio) if name and _named(losses, name)]
    return {name: _samples_of(minibatch, name) for name in names[:MOST_AGENTS] or [""]}


def _samples_of(minibatch: Minibatch, name: str) -> Samples:
    arrays = {}
    for field in ("log_ratio", "advantage", "value", "value_target"):
        leaves = _own(named_arrays(getattr(minibatch, field)), name)
        if leaves and all(leaf.size > 1 for leaf in leaves.values()):
            mask = _flat(
                jnp.ones(leaf.shape, bool)
                if minibatch.valid is None
                else mask_for(key, leaf.shape, minibatch.valid)
                for key, leaf in leaves.items()
            )
            arrays[field] = jnp.where(mask, _flat(leaves.values()).astype(float), 0), mask

    losses = _own(named_arrays(minibatch.losses), name)
    numbers = {
        usual: [loss for key, loss in losses.items() if any(word in key.lower() for word in words)]
        for usual, words in _LOSS_NAMES.items()
    }
    numbers["entropy"] = list(_own(mean_entropy(minibatch), name).values())
    numbers["clip_range"] = list(_own(named_arrays(minibatch.clip_range), name).values())
    return Samples(
        arrays,
        {
            key: sum((each.astype(float).mean() for each in found[1:]), found[0].astype(float).mean())
            / len(found)
            for key, found in numbers.items()
            if found
        },
    )


def _fitting(tree: Tree, shape: tuple[int, int]) -> dict[str, jax.Array]:
    leaves = {name: leaf for name, leaf in named_arrays(tree).items() if leaf.size}
    return leaves if all(leaf.shape[:2] == shape for leaf in leaves.values()) else {}


def _named(leaves: Mapping[str, jax.Array], agent: str) -> dict[str, jax.Array]:
    return {name: leaf for name, leaf in leaves.items() if f"/{agent}/" in f"/{name}/"}


def _own(leaves: dict[str, jax.Array], agent: str) -> dict[str, jax.Array]:
    """The agent's leaves. If none has its name, all belong to it."""
    return _named(leaves, agent) or leaves


def _flat(arrays: Iterable[jax.Array]) -> jax.Array:
    return jnp.concatenate([array.ravel() for array in arrays])


def _is_floating(array: jax.Array) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)
