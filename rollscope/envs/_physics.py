"""Envs with brax's protocol, which MuJoCo Playground shares."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, TypeAlias

import jax
import numpy as np
from jax import lax

from rollscope.core.errors import InputError, checked_count
from rollscope.envs._drawing import check_mujoco_can_draw
from rollscope.envs.env import Env, Step
from rollscope.envs.spaces import Box

if TYPE_CHECKING:
    import brax.envs
    import mujoco_playground

    LibraryEnv: TypeAlias = brax.envs.Env | mujoco_playground.MjxEnv
    State: TypeAlias = brax.envs.State | mujoco_playground.State


class PhysicsEnv(Env):
    """Both libraries' own resets overwrite the final observation, and go back to one first state every time.

    Args:
        episode_length: As they count it: before actions are repeated.
    """

    costly_reset = True

    def __init__(self, name: str, env: "LibraryEnv", episode_length: int, action_repeat: int) -> None:
        self._name, self._env = name, env
        self._repeat = checked_count("action_repeat", action_repeat)
        self.max_steps = -(-checked_count("episode_length", episode_length) // self._repeat)
        _refuse_training_wrappers(name, env)
        self.action_space = Box(-np.ones(env.action_size), np.ones(env.action_size))

    @property
    def name(self) -> str:
        return self._name

    def reset(self, key: jax.Array) -> tuple["State", jax.Array | Mapping[str, jax.Array]]:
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


def _refuse_training_wrappers(name: str, env: "LibraryEnv") -> None:
    while env is not None:
        wrapper = type(env).__name__
        if "AutoReset" in wrapper or "Vmap" in wrapper:
            raise InputError(f"The trainer batches and resets {name} itself: leave out its {wrapper}.")
        env = vars(env).get("env")
