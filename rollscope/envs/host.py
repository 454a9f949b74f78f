"""Envs that are stepped in Python, called from inside the compiled update."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from rollscope.envs.env import BaseEnv
from rollscope.envs.vector import Outcome, VectorEnv


class HostVector(VectorEnv):
    """Subclasses give `reset_on_host` and `step_on_host`, in NumPy, and own their time limits and resets.

    The traced state is only a step count, which makes each call wait for the one before.

    Args:
        example: An outcome with the structure, shapes and dtypes of every later one.
    """

    on_host = True

    def __init__(self, env: BaseEnv, num_envs: int, example: Outcome) -> None:
        super().__init__(env, num_envs)
        self._shapes = jax.eval_shape(lambda: jax.tree.map(jnp.asarray, example))

    def reset_on_host(self) -> Any:
        """Start new episodes in all envs, and give their observations."""
        raise NotImplementedError

    def step_on_host(self, action: np.ndarray) -> Outcome:
        raise NotImplementedError

    def reset(self, key: jax.Array) -> tuple[jax.Array, Any]:
        return self._call(lambda _: self.reset_on_host(), self._shapes.obs, jnp.uint32(0), jnp.zeros(()))

    def step(self, key: jax.Array, state: jax.Array, action: jax.Array) -> tuple[jax.Array, Outcome]:
        return self._call(self.step_on_host, self._shapes, state, self.clipped(action))

    def _call(self, method: Any, shapes: Any, count: jax.Array, action: jax.Array) -> tuple[jax.Array, Any]:
        def call(count: jax.Array, action: jax.Array) -> tuple[np.ndarray, Any]:
            result = method(np.asarray(action))
            typed = jax.tree.map(lambda leaf, shape: np.array(leaf, shape.dtype), result, shapes)
            return np.asarray(count) + np.uint32(1), typed

        return io_callback(call, (jax.ShapeDtypeStruct((), jnp.uint32), shapes), count, action)
