"""Envs from brax and from MuJoCo Playground, which shares its protocol."""

from typing import TYPE_CHECKING, TypeAlias

import jax
import numpy as np
from jax import lax

from rollscope.core.errors import InputError, checked_count, require
from rollscope.envs._adapting import blaming_options, check_own_env, check_task
from rollscope.envs._drawing import check_mujoco_can_draw
from rollscope.envs.env import Env, Step
from rollscope.envs.spaces import Box
from rollscope.envs.types import Obs

if TYPE_CHECKING:
    import brax.envs
    import mujoco_playground

    LibraryEnv: TypeAlias = brax.envs.Env | mujoco_playground.MjxEnv
    State: TypeAlias = brax.envs.State | mujoco_playground.State


class _Physics(Env):
    """Does without the libraries' own resets, which lose the final observation and repeat one first state.

    Args:
        episode_length: The time limit as they count it, before actions are repeated.
    """

    costly_reset = True

    def __init__(self, name: str, env: "LibraryEnv", episode_length: int, action_repeat: int) -> None:
        self.name, self._env = name, env
        self._repeat = checked_count("action_repeat", action_repeat)
        self.max_steps = -(-checked_count("episode_length", episode_length) // self._repeat)
        while env is not None:
            if "AutoReset" in (wrapper := type(env).__name__) or "Vmap" in wrapper:
                raise InputError(f"The trainer batches and resets {name} itself: leave out its {wrapper}.")
            env = vars(env).get("env")
        self.action_space = Box(-np.ones(self._env.action_size), np.ones(self._env.action_size))

    def reset(self, key: jax.Array) -> tuple["State", Obs]:
        state = self._env.reset(jax.random.key_data(key))  # these envs keep raw keys in their state
        return state, state.obs

    def step(self, key: jax.Array, state: "State", action: jax.Array) -> Step:
        def once(state: "State", _: None) -> tuple["State", jax.Array]:
            state = self._env.step(state, action)
            return state, state.reward

        if self._repeat == 1:
            state, reward = once(state, None)
        else:
            state, rewards = lax.scan(once, state, length=self._repeat)
            reward = rewards.sum(axis=0)
        truncated = state.info.get("truncation", 0) != 0  # from an `EpisodeWrapper`, which also sets `done`
        terminated = (state.done != 0) & (truncated == 0)
        return Step(state, state.obs, reward, terminated, truncated, dict(state.metrics) or None)

    @property
    def can_render(self) -> bool:
        check_mujoco_can_draw(self.name)
        return True


class Brax(_Physics):
    """The env of `make("brax:<task>")`.

    Args:
        env: A `brax.envs.Env` of your own, neither batched nor resetting. The task is then only its name.
        **options: For the task's constructor, such as `backend`.
    """

    def __init__(
        self,
        name: str,
        /,
        env: "LibraryEnv | None" = None,
        episode_length: int = 1000,
        action_repeat: int = 1,
        **options: object,
    ) -> None:
        envs, task = require("brax.envs", extra="brax"), name.partition(":")[2]
        if env is None:
            check_task("brax", task, getattr(envs, "_envs", [task]))  # it has no public list of its tasks
            with blaming_options(name, options):
                env = envs.get_environment(task, **options)
        else:
            check_own_env(name, env, "action_size", options)
        super().__init__(name, env, episode_length, action_repeat)

    @property
    def can_render(self) -> bool:
        return hasattr(self._env, "sys") and super().can_render

    def render(self, state: "State") -> np.ndarray:
        model = self._env.sys.mj_model
        cameras = [model.camera(index).name for index in range(model.ncam)]
        following = "track" if "track" in cameras else None
        return self._env.render([jax.device_get(state.pipeline_state)], camera=following)[0]


class Playground(_Physics):
    """The env of `make("playground:<task>")`.

    Args:
        env: An `MjxEnv` of your own, neither batched nor resetting. The task is then only its name.
        episode_length: By default the task's own, as is `action_repeat`; 1000 and 1 for an `env`.
        **options: Overrides of the task's config, with dots for nested keys. `impl` is `"jax"` unless given.
    """

    def __init__(
        self,
        name: str,
        /,
        env: "LibraryEnv | None" = None,
        episode_length: int | None = None,
        action_repeat: int | None = None,
        **options: object,
    ) -> None:
        registry, task = require("mujoco_playground", extra="playground").registry, name.partition(":")[2]
        if env is None:
            check_task("MuJoCo Playground", task, registry.ALL_ENVS)
        else:
            check_own_env(name, env, "action_size", options)
        config = registry.get_default_config(task) if env is None else {}
        length = config.get("episode_length", 1000) if episode_length is None else episode_length
        repeat = config.get("action_repeat", 1) if action_repeat is None else action_repeat
        if env is None:
            # Some tasks read the limits too. The default `impl` is Warp, which is made for NVIDIA GPUs.
            ours = {"episode_length": length, "action_repeat": repeat, "impl": "jax"}
            overrides = {key: value for key, value in ours.items() if key in config} | options
            with blaming_options(name, overrides):
                env = registry.load(task, config, overrides)
        super().__init__(name, env, length, repeat)

    def render(self, state: "State") -> np.ndarray:
        model = self._env.mj_model
        # One state, not a list, for which Playground would draw a progress bar.
        return self._env.render(jax.device_get(state), camera=model.camera(0).name if model.ncam else None)
