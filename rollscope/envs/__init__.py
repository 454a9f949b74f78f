"""Envs for the trainer: two that are built in, and adapters for other libraries'."""

import importlib

from rollscope.core.errors import InputError
from rollscope.envs.cartpole import CartPole
from rollscope.envs.env import BaseEnv, Env, Step
from rollscope.envs.pendulum import Pendulum
from rollscope.envs.spaces import Box, Discrete

__all__ = ["Box", "Discrete", "Env", "Step", "make"]

_BUILT_IN = {"cartpole": CartPole, "pendulum": Pendulum}
_LIBRARIES = ("brax", "gymnasium", "gymnax", "jaxmarl", "playground", "ray")


def make(name: str, **options: object) -> BaseEnv:
    """A built-in env such as `"cartpole"`, or another library's such as `"gymnax:CartPole-v1"`.

    Args:
        **options: For that library's adapter.
    """
    library, _, task = name.partition(":")
    if name in _BUILT_IN:
        if options:
            raise InputError(f"{name} takes no options, but got {', '.join(options)}.")
        return _BUILT_IN[name]()
    if library in _LIBRARIES and task:
        return importlib.import_module(f"{__name__}.{library}").make(task, **options)
    choices = [*_BUILT_IN, *(f"{library}:<name>" for library in _LIBRARIES)]
    raise InputError(f"Unknown env {name!r}. Choose from: {', '.join(choices)}.")
