"""Errors that the user can mend. The command line prints them without a traceback."""

import importlib
import inspect
import numbers
import warnings
from types import ModuleType

_NOT_THE_USERS = ("rollscope", "jax", "flax", "contextlib")


class InputError(ValueError):
    """An argument, setting or file is wrong; the message names the cause."""


class MissingExtraError(ImportError):
    """An optional dependency is not installed; the message says what to install."""


def require(module: str, *, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{error.name} is not installed. It comes with rollscope's '{extra}' extra: "
            f'in the checkout, run pip install ".[{extra}]"'
        ) from error


def warn_user(message: str) -> None:
    """Warn at the user's own line, however many of our frames and JAX's lie between."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] in _NOT_THE_USERS:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def checked_count(name: str, count: int, least: int = 1) -> int:
    if isinstance(count, bool) or not isinstance(count, numbers.Integral) or count < least:
        raise InputError(f"`{name}` must be a whole number of at least {least}, not {count!r}.")
    return int(count)
