"""Envs from MuJoCo Playground."""

from typing import TYPE_CHECKING

import jax
import numpy as np

from rollscope.core.errors import require
from rollscope.envs._adapting import blaming_options, check_own_env, unknown_task
from rollscope.envs._physics import PhysicsEnv
from rollscope.envs.env import Env

if TYPE_CHECKING:
    from mujoco_playground import MjxEnv, State

__all__ = ["make"]

playground = require("mujoco_playground", extra="playground")


def make(
    task: str,
    *,
    env: "MjxEnv | None" = None,
    episode_length: int | None = None,
    action_repeat: int | None = None,
    **options: object,
) -> Env:
    """Make the env for `make("playground:<task>")`.

    Args:
        env: An `MjxEnv` of your own, neither batched nor resetting. `task` is then only its name.
        episode_length: By default the task's own, as is `action_repeat`; 1000 and 1 for an `env`.
        **options: Overrides of the task's config, with dots for nested keys. `impl` is `"jax"` unless given.
    """
    name, registry = f"playground:{task}", playground.registry
    if env is not None:
        check_own_env(name, env, "action_size", options)
    elif task not in registry.ALL_ENVS:
        raise unknown_task("MuJoCo Playground", task, registry.ALL_ENVS)
    config = registry.get_default_config(task) if env is None else {}
    limits = {
        "episode_length": config.get("episode_length", 1000) if episode_length is None else episode_length,
        "action_repeat": config.get("action_repeat", 1) if action_repeat is None else action_repeat,
    }
    if env is None:
        # Some tasks read the limits too. The default `impl` is Warp, which is made for NVIDIA GPUs.
        ours = {key: value for key, value in {**limits, "impl": "jax"}.items() if key in config}
        with blaming_options(name, {**ours, **options}):
            env = registry.load(task, config, {**ours, **options})
    return _Playground(name, env, **limits)


class _Playground(PhysicsEnv):
    def render(self, state: "State") -> np.ndarray:
        model = self._env.mj_model
        # One state, not a list, for which Playground would draw a progress bar.
        return self._env.render(jax.device_get(state), camera=model.camera(0).name if model.ncam else None)
