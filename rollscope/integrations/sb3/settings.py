"""Read what sets one Stable-Baselines3 run apart from another. Importing this imports PyTorch."""

import re
from collections.abc import Callable

import gymnasium as gym
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecEnvWrapper

from rollscope.core.settings import constructor_values

_SCHEDULES = ("learning_rate", "qf_learning_rate", "clip_range", "clip_range_vf")
_PROGRESS_REMAINING = (1.0, 0.75, 0.5, 0.25, 0.0)
_NO_SETTINGS = ("env", "policy", "num_timesteps", "start_time", "exploration_rate", "tensorboard_log")
_NO_ENV_OPTIONS = ("env", "venv", "render_mode", "seed", "observation_space", "action_space")


def settings_of(model: BaseAlgorithm) -> dict[str, object]:
    """Return the algorithm's hyperparameters, its network's and its env's."""
    numbers = {name: value for name, value in vars(model).items() if isinstance(value, str | int | float)}
    settings = {
        name: _values_of(value) if name in _SCHEDULES and callable(value) else value
        for name, value in (numbers | constructor_values(model)).items()
        if not (name.startswith("_") or name in _NO_SETTINGS or value is None)
    }
    if "action_noise" in settings:
        settings["action_noise"] = repr(settings["action_noise"])
    env = model.get_env()
    return {
        "algorithm": type(model).__name__,
        "policy": type(model.policy).__name__,
        **settings,
        **({} if env is None else _env_settings(env)),
    }


def _values_of(schedule: Callable[[float], float]) -> float | list[float]:
    values = [float(schedule(remaining)) for remaining in _PROGRESS_REMAINING]
    return values[0] if len(set(values)) == 1 else values


def _env_settings(envs: VecEnv) -> dict[str, object]:
    wrappers: dict[str, object] = {}
    while isinstance(envs, VecEnvWrapper):
        wrappers[type(envs).__name__], envs = _options(envs), envs.venv
    name, options = type(envs).__name__, {}
    if isinstance(envs, DummyVecEnv):
        env = envs.envs[0]
        while isinstance(env, gym.Wrapper):
            wrappers[type(env).__name__], env = _options(env), env.env
        name = env.spec.id if env.spec else type(env).__name__
        options = _options(env, env.spec.kwargs if env.spec else {})
    elif isinstance(envs, SubprocVecEnv):
        # Only text is asked for, such as <Monitor<CartPoleEnv<CartPole-v1>>>, since an answer that cannot be
        # pickled would end the worker.
        *outer, name = re.findall(r"[^<>]+", envs.env_method("__str__", indices=0)[0])
        wrappers |= {wrapper: {} for wrapper in (outer if name.endswith(" instance") else outer[:-1])}
        name = name.removesuffix(" instance")
    return {"env": name, "env_options": options, "env_wrappers": wrappers}


def _options(env: object, given: dict[str, object] | None = None) -> dict[str, object]:
    recorded = getattr(env, "__dict__", {}).get("_saved_kwargs", {})  # by Gymnasium's own wrappers
    options = constructor_values(env) | recorded | (given or {})
    return {name: value for name, value in options.items() if name not in _NO_ENV_OPTIONS}
