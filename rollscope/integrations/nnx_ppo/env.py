"""Copies what defines episodes out of nnx-ppo's compiled update."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap

from rollscope.core.signals import Rollout


class TappedEnv:
    """The same env, whose every step also reaches the host.

    nnx-ppo replaces an env's whole state when its episode ends, so nothing can be gathered in there. In
    return the state keeps its structure, and checkpoints work with or without rollscope.

    Args:
        under_way: The envs are in mid-episode, so the first episode of each has lost its start.
    """

    def __init__(self, env: Any, *, under_way: bool) -> None:
        self._env = env
        self._steps: list[dict[str, Any]] = []
        self._seen_an_end: np.ndarray | None = np.array(False) if under_way else None

    def reset(self, rng: jax.Array) -> Any:
        return self._env.reset(rng)

    def step(self, state: Any, action: Any) -> Any:
        state = self._env.step(state, action)
        self._send(
            {
                "reward": state.reward,
                "done": state.done,
                "truncated": state.info.get("truncated"),
                "env_metrics": state.metrics,
            }
        )
        return state

    def take_rollout(self) -> Rollout | None:
        """Take the steps since the last call."""
        jax.effects_barrier()
        steps, self._steps = self._steps, []
        if not steps:
            return None
        fields = jax.tree.map(lambda *leaves: np.stack(leaves), *steps)
        done, truncated = fields.pop("done").astype(bool), fields.pop("truncated")
        if truncated is not None:
            truncated = done & truncated.astype(bool)
        terminated = done if truncated is None else done & ~truncated
        return Rollout(terminated=terminated, truncated=truncated, valid=self._whole(done), **fields)

    def _whole(self, done: np.ndarray) -> np.ndarray | None:
        """Mark the steps of episodes whose start was seen."""
        if self._seen_an_end is None:
            return None
        valid = self._seen_an_end | (done.cumsum(axis=0) - done > 0)
        self._seen_an_end = valid[-1] | done[-1]
        return valid

    def _keep(self, shapes: dict[str, Any], packed: jax.Array) -> None:
        leaves, structure = jax.tree.flatten(shapes)
        parts = np.split(np.array(packed), np.cumsum([leaf.size for leaf in leaves])[:-1])
        arrays = [part.reshape(leaf.shape) for part, leaf in zip(parts, leaves, strict=True)]
        self._steps.append(jax.tree.unflatten(structure, arrays))

    def _send(self, step: dict[str, Any]) -> None:
        @custom_vmap
        def send(step: dict[str, Any]) -> tuple[()]:
            # A callback pays for each array that it is given, so there is one.
            packed = jnp.concatenate([jnp.ravel(leaf).astype(float) for leaf in jax.tree.leaves(step)])
            shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(jnp.shape(leaf), packed.dtype), step)
            jax.debug.callback(functools.partial(self._keep, shapes), packed, ordered=True)
            return ()

        # Without this rule there would be one call for each env.
        @send.def_vmap
        def send_all(envs: int, batched: Any, step: dict[str, Any]) -> tuple[tuple[()], tuple[()]]:
            def for_each_env(leaf: jax.Array, is_batched: bool) -> jax.Array:
                return leaf if is_batched else jax.lax.broadcast(leaf, (envs,))

            return send(jax.tree.map(for_each_env, step, batched[0])), ()

        send(step)
