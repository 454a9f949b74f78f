"""The protocol of an env written in JAX."""

from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from flax import struct

from rollscope.envs.spaces import Space

if TYPE_CHECKING:
    from rollscope.envs.vector import VectorEnv


class Step(struct.PyTreeNode):
    """What one action leads to. With `agents`, all but `state`, `metrics` and `task_id` lead with their axis.

    Attributes:
        obs: The true next observation, also at an episode's end.
        reward: A number, or a pytree of reward terms, which add up.
        truncated: For a time limit of the env's own.
        metrics: Any pytree, logged under `env/`.
        task_id: An integer, such as a level or a goal, by which returns are grouped.
    """

    state: Any
    obs: Any
    reward: Any
    terminated: Any
    truncated: Any = False
    metrics: Any = None
    task_id: Any = None


class BaseEnv:
    """What the trainer knows of any env.

    Attributes:
        agents: The names of several agents that share a policy, and so an action space.
        tells_truncation: False where a time limit looks like any other end, so that no rate of it is logged.
    """

    action_space: Space
    agents: tuple[str, ...] = ()
    tells_truncation = True

    @property
    def name(self) -> str:
        """Recorded in the trackers and in checkpoints."""
        return type(self).__name__

    @property
    def can_render(self) -> bool:
        raise NotImplementedError

    def vectorized(self, num_envs: int, seed: int, *, render: bool = False) -> "VectorEnv":
        raise NotImplementedError


class Env(BaseEnv):
    """One env as pure functions. The trainer batches it, and owns the time limit and the reset.

    Attributes:
        max_steps: The time limit.
        costly_reset: Reset only on the steps on which an episode ends. A GPU then waits for the host at each
            step, which pays only where a reset takes as long as simulating physics.
    """

    max_steps: int | None = None
    costly_reset = False

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        """A first state and its observation."""
        raise NotImplementedError

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> Step:
        raise NotImplementedError

    def render(self, state: Any) -> np.ndarray:
        """Optional, on the host: a uint8 frame shaped `[height, width, 3]`."""
        raise NotImplementedError

    @property
    def can_render(self) -> bool:
        return type(self).render is not Env.render

    def vectorized(self, num_envs: int, seed: int, *, render: bool = False) -> "VectorEnv":
        from rollscope.envs.batched import Batched

        return Batched(self, num_envs)
