"""Envs for the trainer: two that are built in, and adapters for other libraries'."""

import importlib
import pkgutil
import sys
from collections.abc import Callable

from rollscope.core.errors import InputError
from rollscope.envs._adapting import blaming_options
from rollscope.envs.cartpole import CartPole
from rollscope.envs.env import Env, Step
from rollscope.envs.pendulum import Pendulum
from rollscope.envs.spaces import Box, Discrete, MultiDiscrete
from rollscope.envs.vector import BaseEnv

__all__ = ["Box", "Discrete", "Env", "MultiDiscrete", "Step", "make"]

_BUILT_IN = {"cartpole": CartPole, "pendulum": Pendulum}
_ADAPTERS = {
    "brax": "physics:Brax",
    "gymnasium": "gymnasium:GymnasiumEnv",
    "gymnax": "gymnax:Gymnax",
    "jaxmarl": "jaxmarl:JaxMarl",
    "playground": "physics:Playground",
    "ray": "ray:RayEnv",
}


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
    if library in _ADAPTERS and task:
        env = _adapter(library)(name, **options)
        if isinstance(env, Env):  # the adapter's own defaults are no options
            env.made_with = options
        return env
    if not all(part.isidentifier() for part in (*library.split("."), task)):
        raise _unknown(name)
    try:
        kind = getattr(importlib.import_module(library), task, None)
    except ModuleNotFoundError as error:
        raise _unknown(name, f" {error}.") from error
    if isinstance(kind, type) and issubclass(kind, BaseEnv):
        with blaming_options(name, options):
            return kind(**options)
    if isinstance(kind, type) and (gym := sys.modules.get("gymnasium")) and issubclass(kind, gym.Env):
        return _adapter("gymnasium")(name, kind, **options)
    raise InputError(f"{library} has no subclass of rollscope.envs.Env or gymnasium.Env named {task}.")


def _adapter(library: str) -> Callable[..., BaseEnv]:
    """Import an adapter only when it is asked for, since its library may be missing."""
    return pkgutil.resolve_name(f"{__name__}.{_ADAPTERS[library]}")


def _unknown(name: str, cause: str = "") -> InputError:
    choices = [*_BUILT_IN, *(f"{library}:<name>" for library in _ADAPTERS), "<module>:<Class>"]
    return InputError(f"Unknown env {name!r}.{cause} Choose from: {', '.join(choices)}.")
