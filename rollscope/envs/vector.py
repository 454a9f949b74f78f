"""Many envs as one, with resets done: the only form that the trainer and the callbacks see."""

import inspect
from contextlib import suppress
from functools import cached_property
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int, PyTree, Real, Shaped

from rollscope.core.signals import Rollout
from rollscope.envs.spaces import Box, Space
from rollscope.envs.types import Action, EnvState, Obs
from rollscope.reducers.tree import Tree


def along(flags: jax.Array, leaf: jax.Array) -> jax.Array:
    """Give `flags` trailing axes of size one, to broadcast against `leaf`."""
    return flags.reshape(flags.shape + (1,) * (leaf.ndim - flags.ndim))


def where_env(flags: jax.Array, if_true: Tree, if_false: Tree) -> Tree:
    """Apply `where` to pytrees, with flags that line up with the leading axes."""
    return jax.tree.map(lambda yes, no: jnp.where(along(flags, yes), yes, no), if_true, if_false)


class Outcome(struct.PyTreeNode):
    """One step of all envs. With several agents, the rewards and their flags have a second axis.

    Attributes:
        obs: To act on next: after an end, the new episode's first.
        final_obs: Before any reset, to bootstrap from at a time limit.
        ended: Whether the whole episode is over.
        valid: False for a dummy step or a dead agent. None when every step always counts.
        abandoned: The open episode was lost. That step is invalid and `ended`, with neither flag.
        episode_return: The score that a wrapper kept, where it ends an episode, and otherwise NaN.
        is_success: Where an episode ends, what the env said of it, and otherwise NaN.
    """

    obs: Obs
    final_obs: Obs
    reward: PyTree[Real[Array, "env ..."]]
    terminated: Bool[Array, "env ..."]
    truncated: Bool[Array, "env ..."]
    ended: Bool[Array, " env"]
    valid: Bool[Array, "env ..."] | None = None
    metrics: PyTree[Shaped[Array, "env ..."]] = None
    task_id: Int[Array, " env"] | None = None
    abandoned: Bool[Array, " env"] | None = None
    episode_return: Float[Array, " env"] | None = None
    is_success: Float[Array, " env"] | None = None

    def cut_short(self, now: jax.Array) -> Self:
        return self.replace(truncated=self.truncated | now, ended=self.ended | now)

    def only(self, envs: jax.Array) -> Self:
        """Mark the steps of all other envs invalid."""
        valid = jnp.broadcast_to(along(envs, self.terminated), self.terminated.shape)
        return self.replace(valid=valid if self.valid is None else valid & self.valid)


class BaseEnv:
    """Describes any env to the trainer.

    Attributes:
        agents: The names of several agents that share a policy, and so an action space.
        tells_truncation: False where a time limit looks like any other end, so that no rate of it is logged.
        on_host: Whether its state lives outside JAX, where no checkpoint or transform reaches it.
        made_with: Its options, less those that only say how it is stepped.
    """

    action_space: Space
    agents: tuple[str, ...] = ()
    tells_truncation = True
    on_host = False
    made_with: dict[str, object]

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        """Note the constructor's arguments, which tell this env from others of its class."""
        if cls.__init__ is object.__init__ and (args or kwargs):  # which would now let them pass
            raise TypeError(f"{cls.__name__}() takes no arguments")
        env = super().__new__(cls)
        options: dict[str, object] = {}
        with suppress(TypeError):  # `__init__` names what is wrong, and a copy is made with no arguments
            bound = inspect.signature(cls.__init__).bind(env, *args, **kwargs)
            bound.apply_defaults()
            for name, value in list(bound.arguments.items())[1:]:
                if bound.signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD:
                    options |= value
                elif name != "args" or value:
                    options[name] = value
        object.__setattr__(env, "made_with", options)  # a subclass may be a frozen dataclass
        return env

    @cached_property  # which a subclass can assign to
    def name(self) -> str:
        """Return the name that the trackers and the checkpoints record."""
        return type(self).__name__

    @property
    def can_render(self) -> bool:
        raise NotImplementedError

    def vectorized(self, num_envs: int, seed: int, *, render: bool = False) -> "VectorEnv":
        raise NotImplementedError


class VectorEnv:
    """Steps many envs at once. `reset` and `step` are traceable."""

    def __init__(self, env: BaseEnv, num_envs: int) -> None:
        self.action_space, self.agents, self.num_envs = env.action_space, env.agents, num_envs
        self.batch_shape = (num_envs, len(env.agents)) if env.agents else (num_envs,)
        self._tells_truncation = env.tells_truncation

    def reset(self, key: jax.Array) -> tuple[EnvState, Obs]:
        raise NotImplementedError

    def step(self, key: jax.Array, state: EnvState, action: Action) -> tuple[EnvState, Outcome]:
        raise NotImplementedError

    def render(self, state: EnvState) -> np.ndarray:
        """Draw a frame of the first env."""
        raise NotImplementedError

    def status(self) -> dict[str, float]:
        """Give the values to log beside each report."""
        return {}

    def close(self) -> None:
        """Let go of processes and windows."""

    def clipped(self, action: Action) -> Action:
        """Clip the continuous parts of an action to their bounds."""

        def within(space: Space, part: jax.Array) -> jax.Array:
            if not isinstance(space, Box):
                return part
            return jnp.clip(part, jnp.asarray(space.low, part.dtype), jnp.asarray(space.high, part.dtype))

        return jax.tree.map(within, self.action_space, action)

    def as_rollout(self, outcome: Outcome, **more: Tree) -> Rollout:
        """Make a `Rollout` of one step, or of many if the arrays lead with time, with agents by name."""
        axis = outcome.ended.ndim

        def by_name(tree: Tree) -> Tree:
            if not self.agents or tree is None:
                return tree
            return {
                agent: jax.tree.map(lambda leaf, index=index: leaf.take(index, axis), tree)
                for index, agent in enumerate(self.agents)
            }

        done = outcome.terminated | outcome.truncated
        return Rollout(
            reward=by_name(outcome.reward),
            terminated=by_name(outcome.terminated if self._tells_truncation else done),
            truncated=by_name(outcome.truncated if self._tells_truncation else None),
            abandoned=outcome.abandoned,
            valid=by_name(outcome.valid),
            env_metrics=outcome.metrics,
            task_id=outcome.task_id,
            episode_return=outcome.episode_return,
            is_success=outcome.is_success,
            **{field: by_name(value) for field, value in more.items()},
        )
