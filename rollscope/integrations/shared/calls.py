"""Reads and changes the arguments on their way to another library's training function."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

from rollscope.core.errors import InputError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def check_parameters(function: Any, names: Iterable[str], expected: str) -> None:
    while isinstance(function, functools.partial):
        function = function.func
    if not callable(function) or not inspect.signature(function).parameters.keys() >= set(names):
        raise InputError(f"`watch` takes {expected}, or a functools.partial of it, not {function!r}.")


def resolved(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The function inside any partials, and all its arguments by name, defaults included."""
    while isinstance(function, functools.partial):
        args, kwargs = (*function.args, *args), {**function.keywords, **kwargs}
        function = function.func
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return function, bound.arguments
