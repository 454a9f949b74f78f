"""Envs from brax."""

from typing import TYPE_CHECKING

import jax
import numpy as np

from rollscope.core.errors import require
from rollscope.envs._adapting import blaming_options, check_own_env, unknown_task
from rollscope.envs._physics import PhysicsEnv
from rollscope.envs.env import Env

if TYPE_CHECKING:
    from brax.envs import Env as BraxEnv
    from brax.envs import State

__all__ = ["make"]

envs = require("brax.envs", extra="brax")


def make(
    task: str,
    *,
    env: "BraxEnv | None" = None,
    episode_length: int = 1000,
    action_repeat: int = 1,
    **options: object,
) -> Env:
    """Make the env for `make("brax:<task>")`.

    Args:
        env: A `brax.envs.Env` of your own, neither batched nor resetting. `task` is then only its name.
        **options: For the task's constructor, such as `backend`.
    """
    name = f"brax:{task}"
    if env is not None:
        check_own_env(name, env, "action_size", options)
    else:
        with blaming_options(name, options):
            try:
                env = envs.get_environment(task, **options)
            except KeyError as error:
                if error.args != (task,):
                    raise
                # brax has no public list of its tasks.
                raise unknown_task("brax", task, getattr(envs, "_envs", ())) from None
    return _Brax(name, env, episode_length, action_repeat)


class _Brax(PhysicsEnv):
    @property
    def can_render(self) -> bool:
        return hasattr(self._env, "sys") and super().can_render

    def render(self, state: "State") -> np.ndarray:
        return self._env.render([jax.device_get(state.pipeline_state)], camera=self._camera())[0]

    def _camera(self) -> str | None:
        """Choose the camera that follows the body, where the model has it."""
        model = self._env.sys.mj_model
        return "track" if "track" in (model.camera(index).name for index in range(model.ncam)) else None
