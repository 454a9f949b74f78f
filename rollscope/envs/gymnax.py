"""Envs from gymnax."""

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import numpy as np

from rollscope.core.errors import require
from rollscope.envs._adapting import action_space_of, blaming_options, check_own_env, check_task, kind_of
from rollscope.envs._drawing import figure_frame, grid_frame
from rollscope.envs.env import Env, Step, unwrapped
from rollscope.envs.types import EnvState, Obs

if TYPE_CHECKING:
    from gymnax.environments.environment import Environment, EnvParams

gymnax = require("gymnax", extra="gymnax")

_ALREADY_COUNTED = ("discount", "terminated", "truncated", "final_observation")
_BOARDS = ("-MinAtar", "Pong-misc", "Snake-misc", "Catch-bsuite", "DeepSea-bsuite")


class Gymnax(Env):
    """The env of `make("gymnax:<task>")`.

    Args:
        env: An `Environment` of your own, wrapped or not. The task is then only its name.
        params: Its `EnvParams`, in place of the defaults.
        **options: Fields of the params, such as `max_steps_in_episode`. The rest go to the constructor.
    """

    def __init__(
        self,
        name: str,
        /,
        env: "Environment | None" = None,
        params: "EnvParams | None" = None,
        **options: object,
    ) -> None:
        self.name, task = name, name.partition(":")[2]
        if env is None:
            check_task("gymnax", task, gymnax.registered_envs)
        with blaming_options(name, options):
            plain = gymnax.make(task)[0] if env is None else env
            fields = vars(params or getattr(plain, "default_params", gymnax.EnvParams()))
            changes = {key: value for key, value in options.items() if key in fields}
            arguments = {key: value for key, value in options.items() if key not in fields}
            if env is not None:
                check_own_env(name, env, "default_params", arguments)
            self._env = gymnax.make(task, **arguments)[0] if arguments else plain
            self._params = (params or self._env.default_params).replace(**changes)
            self.action_space = action_space_of(name, self._env.action_space(self._params))
        self._categories = None
        with contextlib.suppress(NotImplementedError):
            seen = self._env.observation_space(self._params)
            self._categories = seen.n if kind_of(seen) == "Discrete" else None

    def reset(self, key: jax.Array) -> tuple[EnvState, Obs]:
        obs, state = self._env.reset(key, self._params)
        return state, self._encoded(obs)

    def step(self, key: jax.Array, state: EnvState, action: jax.Array) -> Step:
        env, params = self._env, self._params
        if isinstance(env, gymnax.environments.environment.Environment):
            obs, state, reward, terminated, info = env.step_env(key, state, action, params)
            truncated = env.is_truncated(state, params)
        else:  # `step_env` would go round a wrapper, so pay for a reset on every step
            _, state, reward, terminated, truncated, info = env.step(key, state, action, params)
            obs = info["final_observation"]
        metrics = {entry: value for entry, value in info.items() if entry not in _ALREADY_COUNTED}
        return Step(state, self._encoded(obs), reward, terminated, truncated, metrics or None)

    def _encoded(self, obs: Obs) -> Obs:
        """Encode a state's number as one-hot, since it says nothing of its neighbours."""
        return obs if self._categories is None else jax.nn.one_hot(obs, self._categories, dtype=bool)

    @property
    def can_render(self) -> bool:
        return self._painter() is not None

    def render(self, state: EnvState) -> np.ndarray:
        paint = self._painter()
        if paint is None:
            return super().render(state)
        return paint(unwrapped(state))

    def _painter(self) -> Callable[[EnvState], np.ndarray] | None:
        from gymnax.visualize import vis_gym

        env, params = self._env, self._params
        if env.name in vis_gym.SUPPORTED_GYM_ENVS:
            require("pygame", extra="gymnax")
            return lambda state: vis_gym.render_gym_frame(env.name, state, params)
        if env.name.endswith(_BOARDS):
            return lambda state: grid_frame(env.observe(jax.random.key(0), state, None, params))
        if hasattr(env, "render"):
            return lambda state: figure_frame(env.render(state, params)[0])
        return None
