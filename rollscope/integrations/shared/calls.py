"""Reads and changes the calls to and within another library's training function."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

from rollscope.core.errors import InputError
from rollscope.reducers.tree import Tree

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Variables = Mapping[str, Tree]
"""A function's arguments or local variables, by name."""


class StopTraining(Exception):
    """Leaves a library's loop that has no other way to end early."""


def check_parameters(function: object, names: Iterable[str], expected: str) -> None:
    while isinstance(function, functools.partial):
        function = function.func
    if not callable(function) or not inspect.signature(function).parameters.keys() >= set(names):
        raise InputError(f"`watch` takes {expected}, or a functools.partial of it, not {function!r}.")


def resolved(
    function: Callable[..., Result], args: tuple[object, ...], kwargs: Variables
) -> tuple[Callable[..., Result], dict[str, Tree]]:
    """Give the function inside any partials, and all its arguments by name, defaults included."""
    while isinstance(function, functools.partial):
        args, kwargs = (*function.args, *args), {**function.keywords, **kwargs}
        function = function.func
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return function, bound.arguments


@contextmanager
def wrapped(owner: object, **hooks: Callable[..., object]) -> Iterator[None]:
    """Route a module's functions or one object's methods through hooks, which get them as first arguments."""

    def routed(hook: Callable[..., object], function: Callable[..., object]) -> Callable[..., object]:
        return functools.wraps(function)(lambda *args, **kwargs: hook(function, *args, **kwargs))

    attributes = vars(owner)
    own = {name: attributes[name] for name in hooks.keys() & attributes.keys()}
    attributes.update({name: routed(hook, getattr(owner, name)) for name, hook in hooks.items()})
    try:
        yield
    finally:
        for name in hooks:
            del attributes[name]
        attributes.update(own)


def after_each_batch(report: Callable[[Variables], None]) -> Callable[..., Iterator[object]]:
    """Make a hook for a generator of minibatches, which reports the local variables of the loop over it.

    Libraries keep a gradient step's losses nowhere else, and recomputing them would hide their bugs.
    """

    def hook(batches: Callable[..., Iterator[object]], *args: object, **kwargs: object) -> Iterator[object]:
        for batch in batches(*args, **kwargs):
            yield batch
            report(sys._getframe(1).f_locals)

    return hook
