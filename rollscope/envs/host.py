"""Envs that are stepped in Python, called from inside the compiled update."""

import threading
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from rollscope.envs.types import Action, Obs
from rollscope.envs.vector import BaseEnv, Outcome, VectorEnv
from rollscope.reducers.tree import Tree


class HostVector(VectorEnv):
    """Calls a subclass's `reset_on_host` and `step_on_host`, which own the time limits and the resets.

    The traced state is only a step count, which makes each call wait for the one before.

    Args:
        example: An outcome with the structure, shapes and dtypes of every later one.
    """

    def __init__(self, env: BaseEnv, example: Outcome) -> None:
        super().__init__(env, len(example.ended))
        self._shapes = jax.eval_shape(lambda: jax.tree.map(jnp.asarray, example))
        self._in_use, self._closed = threading.Lock(), False
        self._failure: Exception | None = None

    def reset_on_host(self) -> Obs:
        """Start new episodes in all envs, and give their observations."""
        raise NotImplementedError

    def step_on_host(self, action: Action) -> Outcome:
        raise NotImplementedError

    def close_on_host(self) -> None:
        """Let go of processes and windows."""

    def reset(self, key: jax.Array) -> tuple[jax.Array, Obs]:
        return self._call(lambda _: self.reset_on_host(), self._shapes.obs, jnp.uint32(0), jnp.zeros(()))

    def step(self, key: jax.Array, state: jax.Array, action: Action) -> tuple[jax.Array, Outcome]:
        return self._call(self.step_on_host, self._shapes, state, self.clipped(action))

    def close(self) -> None:
        """Close the envs, and raise what one of them raised, of which XLA passes on only the text."""
        with self._in_use:  # after an error elsewhere, an update may still be running
            if self._closed:
                return
            self._closed = True
            self.close_on_host()
        if self._failure:
            raise self._failure from self._failure.__cause__

    def _call(
        self, method: Callable[[Tree], Tree], shapes: Tree, count: jax.Array, action: Action
    ) -> tuple[jax.Array, Tree]:
        def call(count: jax.Array, action: Action) -> tuple[np.ndarray, Tree]:
            with self._in_use:
                if self._closed:  # nobody will read the rest of this update
                    zeros = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), shapes)
                    return np.asarray(count), zeros
                try:
                    result = method(jax.tree.map(np.asarray, action))
                except Exception as error:
                    self._failure = self._failure or error
                    raise
            typed = jax.tree.map(lambda leaf, like: np.array(leaf, like.dtype), result, shapes)
            return np.asarray(count) + np.uint32(1), typed

        return io_callback(call, (jax.ShapeDtypeStruct((), jnp.uint32), shapes), count, action)
