"""Envs for the trainer: two that are built in, and adapters for other libraries'."""

import importlib
import sys
from typing import Any

from rollscope.core.errors import InputError
from rollscope.envs._adapting import blaming_options
from rollscope.envs.cartpole import CartPole
from rollscope.envs.env import Env, Step
from rollscope.envs.pendulum import Pendulum
from rollscope.envs.spaces import Box, Discrete, MultiDiscrete
from rollscope.envs.vector import BaseEnv

__all__ = ["Box", "Discrete", "Env", "MultiDiscrete", "Step", "make"]

_BUILT_IN = {"cartpole": CartPole, "pendulum": Pendulum}
_LIBRARIES = ("brax", "gymnasium", "gymnax", "jaxmarl", "playground", "ray")


def make(name: str, **options: object) -> BaseEnv:
    """Make an env by name, such as `"cartpole"`, `"gymnax:CartPole-v1"` or `"module:Class"`.

    Args:
        **options: For that library's adapter, or for the class.
    """
    library, _, task = name.partition(":")
    if name in _BUILT_IN:
        if options:
            raise InputError(f"{name} takes no options, but got {', '.join(options)}.")
        return _BUILT_IN[name]()
    if library in _LIBRARIES and task:
        env = importlib.import_module(f"{__name__}.{library}").make(task, **options)
        if isinstance(env, Env):  # its constructor saw the library's env, and not the options
            env._made_with = options
        return env
    if not all(part.isidentifier() for part in (*library.split("."), task)):
        raise _unknown(name)
    return _own(library, task, options)


def _own(module: str, attribute: str, options: dict[str, Any]) -> BaseEnv:
    name = f"{module}:{attribute}"
    try:
        kind = getattr(importlib.import_module(module), attribute, None)
    except ModuleNotFoundError as error:
        raise _unknown(name, f" {error}.") from error
    if isinstance(kind, type) and issubclass(kind, BaseEnv):
        with blaming_options(name, options):
            return kind(**options)
    if isinstance(kind, type) and (gym := sys.modules.get("gymnasium")) and issubclass(kind, gym.Env):
        from rollscope.envs.gymnasium import GymnasiumEnv

        return GymnasiumEnv(module, attribute, kind, **options)
    raise InputError(f"{module} has no subclass of rollscope.envs.Env or gymnasium.Env named {attribute}.")


def _unknown(name: str, cause: str = "") -> InputError:
    choices = [*_BUILT_IN, *(f"{library}:<name>" for library in _LIBRARIES), "<module>:<Class>"]
    return InputError(f"Unknown env {name!r}.{cause} Choose from: {', '.join(choices)}.")
