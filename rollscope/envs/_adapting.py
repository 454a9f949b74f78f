"""Check a task and its options, and translate an action space, for every adapter."""

import difflib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from rollscope.core.errors import InputError
from rollscope.core.masking import Masker
from rollscope.core.settings import plain
from rollscope.envs.spaces import Box, Discrete, MultiDiscrete, Space


def check_task(library: str, task: str, tasks: Collection[str]) -> None:
    """Refuse a task that the library lacks, and suggest the nearest ones."""
    if task in tasks:
        return
    by_spelling = {known.lower(): known for known in sorted(tasks)}
    near = difflib.get_close_matches(task.lower(), by_spelling)
    near = near or [spelling for spelling in by_spelling if task.lower() in spelling][:5]
    listed = ", ".join(by_spelling[spelling] for spelling in near or by_spelling)
    advice = f"Did you mean {listed}?" if near else f"Choose from: {listed}."
    raise InputError(f"{library} has no task {task!r}. {advice}")


@contextmanager
def blaming_options(name: str, options: Mapping[str, object]) -> Iterator[None]:
    """Add the env and its options to an error from a library's constructor, which rarely names them."""
    try:
        yield
    except InputError:
        raise
    except (TypeError, ValueError, KeyError, AssertionError) as error:
        masker = Masker(values := plain(options))
        given = ", ".join(f"{key}={value!r}" for key, value in masker.tree(values).items()) or "no options"
        cause = masker.text(f"{type(error).__name__}: {error}")
        raise InputError(f"{name} cannot be made with {given}: {cause}") from error


def check_own_env(name: str, env: object, needs: str, options: Mapping[str, object]) -> None:
    """Check the arguments that come with an env which the user has made.

    Args:
        needs: An attribute that only this library's envs have.
        options: Those for a constructor, which come too late.
    """
    if isinstance(env, type) or not all(hasattr(env, part) for part in ("reset", "step", needs)):
        raise InputError(f"The `env` of {name} needs `reset`, `step` and `{needs}`, but is {env!r}.")
    if options:
        raise InputError(f"{name} was given its own `env`, to which {', '.join(options)} cannot be applied.")


def kind_of(space: object) -> str:
    """Name a space's kind. Gymnasium, gymnax and JaxMARL have their own classes under the same names."""
    names = [cls.__name__ for cls in type(space).__mro__]
    return next((kind for kind in ("Discrete", "MultiDiscrete", "Box", "Dict") if kind in names), names[0])


def action_space_of(name: str, space: Any) -> Space:
    """Translate a library's action space, or refuse it."""
    kind = kind_of(space)
    if kind == "Discrete":
        return Discrete(int(space.n))
    if kind == "MultiDiscrete" and hasattr(space, "nvec"):
        return MultiDiscrete(space.nvec)
    if kind == "Dict" and space.spaces:
        return {key: action_space_of(name, part) for key, part in space.spaces.items()}
    if kind == "Box" and np.issubdtype(space.dtype, np.floating):
        low, high = (np.broadcast_to(bound, space.shape) for bound in (space.low, space.high))
        return Box(low.astype(np.float32), high.astype(np.float32))
    found = f"Box of {np.dtype(space.dtype)}" if kind == "Box" else kind
    raise InputError(
        f"{name} has a {found} action space, but the trainer takes Discrete, "
        "MultiDiscrete, a Box of floats, or a Dict of those."
    )
