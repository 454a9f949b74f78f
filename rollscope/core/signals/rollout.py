"""A batch of experience, and where its episodes end."""

from collections.abc import Sequence
from typing import Self, TypeAlias

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Int, PyTree, Real, Shaped

from rollscope.core.errors import InputError
from rollscope.core.signals.transition import fields_of
from rollscope.reducers.tree import Mask, Tree, named_arrays

Flags: TypeAlias = Bool[Array, "time env agent"]

WHOLE_ENV = "__all__"
"""Among per-agent flags, the one that speaks for the env."""

_EPISODE_FIELDS = (
    *("reward", "terminated", "truncated", "valid"),
    *("task_id", "abandoned", "episode_return", "is_success"),
)


class Rollout(struct.PyTreeNode):
    """A batch of experience. Every field is an array shaped `[time, env, ...]`, or a pytree of them.

    Attributes:
        reward: Several leaves, or a third axis, are reward terms or agents: they add up to the return.
        terminated: The episode ended on this step. By agent, it ends when all are done, or with `__all__`.
        truncated: A time limit ended it. When both flags are set, it counts as terminated.
        valid: False on a dummy step or for a dead agent: nothing there is counted.
        abandoned: The open episode was lost here, say with its worker, and is never counted.
        obs: What the policy saw before it acted.
        action: What the policy chose, before any clipping.
        log_prob: The log-probability of that action under the policy that chose it.
        value: The critic's prediction.
        value_target: What the critic is trained towards.
        advantage: Before any normalising.
        env_metrics: What the env reports at each step, by name.
        net_metrics: What the network reports at each step, by name.
        task_id: An integer from 0, such as a level or a goal.
        episode_return: The env's own score, where a wrapper changes `reward`. It is read where an episode
            ends. A NaN on a terminated step says that the env's own episode goes on, as after a lost life.
        is_success: Whether an episode succeeded, read where it ends. NaN if that is unknown.
    """

    reward: PyTree[Real[Array, "time env ..."]]
    terminated: PyTree[Shaped[Array, "time env *agent"]]
    truncated: PyTree[Shaped[Array, "time env *agent"]] = None
    valid: PyTree[Shaped[Array, "time env *agent"]] = None
    obs: PyTree[Shaped[Array, "time env ..."]] = None
    action: PyTree[Shaped[Array, "time env ..."]] = None
    log_prob: PyTree[Real[Array, "time env *agent"]] = None
    value: PyTree[Real[Array, "time env *agent"]] = None
    value_target: PyTree[Real[Array, "time env *agent"]] = None
    advantage: PyTree[Real[Array, "time env *agent"]] = None
    env_metrics: PyTree[Shaped[Array, "time env ..."]] = None
    net_metrics: PyTree[Shaped[Array, "time env ..."]] = None
    task_id: Int[Array, "time env"] | None = None
    abandoned: Shaped[Array, "time env"] | None = None
    episode_return: PyTree[Real[Array, "time env *agent"]] = None
    is_success: Shaped[Array, "time env"] | None = None

    @classmethod
    def of(cls, transition: object, *, agents: int | Sequence[str] | None = None, **fields: Tree) -> Self:
        """Read a loop's own stacked transitions, by the usual names of their fields.

        >>> ones = jnp.ones((2, 1))
        >>> info = {"returned_episode_returns": 15 * ones, "coins": ones}
        >>> rollout = Rollout.of({"reward": ones, "done": ones, "info": info}, advantage=ones)
        >>> rollout.episode_return.tolist(), list(rollout.env_metrics)
        ([[15.0], [15.0]], ['coins'])

        Args:
            transition: A named tuple, dataclass or dict of `[time, env, ...]` arrays. From its `info` come
                the ends and scores of a `LogWrapper`, and the other entries are env metrics.
            agents: Their number or names, where the second axis holds each agent's envs in turn.
            **fields: Fields of the rollout, which override what the transition has.
        """
        return cls(**fields_of(transition, agents, fields))


def time_and_envs(rollout: Rollout) -> tuple[int, int]:
    """Give the rollout's leading shape, which the fields that define episodes must share."""
    shapes = {
        name: array.shape
        for field in _EPISODE_FIELDS
        for name, array in named_arrays(getattr(rollout, field), field).items()
    }
    leading = {shape[:2] for shape in shapes.values()}
    if not (named_arrays(rollout.reward) and named_arrays(rollout.terminated)):
        raise InputError("A Rollout needs `reward` and `terminated`.")
    if len(leading) != 1 or len(shape := leading.pop()) != 2:
        raise InputError(f"A Rollout's fields must all be shaped [time, env, ...], but they are {shapes}.")
    return shape[0], shape[1]


def by_agent(flags: Mask) -> Flags:
    """Stack the agents' flags, with one agent where they speak for the env."""
    leaves = named_arrays(flags)
    chosen = [leaves[WHOLE_ENV]] if WHOLE_ENV in leaves else leaves.values()
    return jnp.concatenate([leaf.astype(bool).reshape(*leaf.shape[:2], -1) for leaf in chosen], axis=-1)


def mask_of(rollout: Rollout, field: str, leaf: jax.Array) -> Mask:
    """Give `valid` for one array of a field. What belongs to the env counts while any agent is valid."""
    of_the_env = field.endswith("_metrics") or (field == "obs" and leaf.ndim <= 3)
    if not of_the_env or all(part.ndim <= 2 for part in jax.tree.leaves(rollout.valid)):
        return rollout.valid
    return jax.tree.map(lambda part: part.astype(bool).any(axis=tuple(range(2, part.ndim))), rollout.valid)


def agent_flags(rollout: Rollout) -> tuple[Flags, Flags, Flags]:
    """Mark where each agent is done, truncated and valid."""
    terminated = by_agent(rollout.terminated)
    truncated = jnp.zeros_like(terminated) if rollout.truncated is None else by_agent(rollout.truncated)
    if 1 not in (agents := {terminated.shape[-1], truncated.shape[-1]}) and len(agents) > 1:
        raise InputError(f"`terminated` and `truncated` have different numbers of agents: {sorted(agents)}.")
    done = terminated | truncated
    valid = jnp.ones_like(done) if rollout.valid is None else by_agent(rollout.valid)
    if valid.shape != done.shape:
        valid = jnp.broadcast_to(valid.any(axis=-1, keepdims=True), done.shape)
    return done, truncated & ~terminated, valid


def without_dummy_steps(rollout: Rollout, finished: jax.Array | None) -> tuple[Rollout, jax.Array]:
    """Mask the step after each episode's end. `finished` is `[env, agent]`: those that are done so far."""
    done, _, valid = agent_flags(rollout)

    def step(finished: jax.Array, flags: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        done, valid = flags[0] & flags[1], flags[1]
        dummy = finished.all(axis=-1, keepdims=True)
        ended = done.any(axis=-1, keepdims=True) & (finished | done | ~valid).all(axis=-1, keepdims=True)
        return (finished | done | ended) & ~dummy, ~dummy[:, 0]

    finished, real = jax.lax.scan(
        step, jnp.zeros_like(done[0]) if finished is None else finished, (done, valid)
    )

    def masked(valid: jax.Array) -> jax.Array:
        return valid.astype(bool) & real.reshape(real.shape + (1,) * (valid.ndim - 2))

    valid = real if rollout.valid is None else jax.tree.map(masked, rollout.valid)
    return rollout.replace(valid=valid), finished
