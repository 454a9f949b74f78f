"""Take a training loop's lists, arrays and tensors as NumPy arrays, with errors that name the argument."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rollscope.core.errors import InputError
from rollscope.datasets.formats.batch import LARGEST_FIGURE, Flags, Floats, Indices
from rollscope.diagnosis.grpo.step import Tokens

MOST_TOKENS = 2**20
"""A step with more token slots than this is judged by whole groups of about so many."""

_LEAST_LOG_PROB = -100.0

Tensor = Any
"""An array of NumPy, JAX or PyTorch, none of which but the first is imported here."""


def plain(values: object) -> object:
    """Make nested lists. `tolist` also serves a tensor that is on a GPU, has a gradient, or is bfloat16."""
    if hasattr(values, "tolist"):
        return values.tolist()
    if isinstance(values, Iterable) and not isinstance(values, str | bytes | Mapping):
        return list(map(plain, values))
    return values


def numbers(name: str, values: ArrayLike, shape: tuple[int, ...] | None = None) -> Floats:
    try:
        found = np.array(plain(values), np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"`{name}` must be an array of numbers: {error}") from None
    if shape is not None and found.shape != shape:
        raise InputError(f"`{name}` has the shape {found.shape}, and `rewards` has {shape}.")
    return np.where(np.abs(found) <= LARGEST_FIGURE, found, np.nan)


def tokens_of(
    given: Mapping[str, ArrayLike | None], shape: tuple[int, ...], groups: Indices, lengths: Floats
) -> tuple[Tokens | None, Floats]:
    """Take the per-token arguments of some whole groups. They also give the lengths, if none are."""
    rows = {name: _by_rollout(name, values, shape) for name, values in given.items() if values is not None}
    if len(widths := {name: values.shape[1] for name, values in rows.items()}) == 0:
        return None, lengths
    if len(set(widths.values())) > 1:
        raise InputError(f"These must have the same number of tokens, and have {widths}.")
    stride = max(math.ceil(len(groups) * max(widths.values()) / MOST_TOKENS), 1)
    rollouts = np.flatnonzero(groups % stride == 0)
    flags = _as_flags(rows.pop("mask")) if "mask" in rows else None
    taken = {
        name: _as_float32(name, values[rollouts] if stride > 1 else values) for name, values in rows.items()
    }
    if flags is None and np.isnan(lengths).all():
        flags = _as_flags(next(iter(rows.values())) < np.inf)  # all but the padding of ragged lists
    if flags is None:  # any padding is then on the right
        flags = ~(np.arange(max(widths.values())) >= lengths[:, None])
    elif np.isnan(lengths).all():
        lengths = np.count_nonzero(flags, axis=1).astype(float)
    mask = flags[rollouts]  # a copy, so the user's own is left alone
    for values in taken.values():
        mask &= ~np.isnan(values)
    # A token that a sampler's top-p has ruled out has a log-probability of minus infinity.
    masked = {name: np.where(mask, np.maximum(values, _LEAST_LOG_PROB), 0) for name, values in taken.items()}
    return Tokens(rollouts, mask, *map(masked.get, ("log_probs", "sampler_log_probs", "entropy"))), lengths


def _by_rollout(name: str, values: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Give a row of tokens for each rollout, on the tensor's own device. Ragged lists are padded with NaN."""
    if not hasattr(values, "shape"):
        values = _padded(name, plain(values), shape)
    values = values.detach() if hasattr(values, "detach") else np.asarray(values)
    if tuple(values.shape[:-1]) not in (shape, (math.prod(shape),)):
        raise InputError(
            f"`{name}` has the shape {tuple(values.shape)}. It needs that of `rewards`, {shape}, "
            "and then an axis of tokens."
        )
    return values.reshape(math.prod(shape), values.shape[-1])


def _padded(name: str, rows: Tensor, shape: tuple[int, ...]) -> Floats:
    try:
        if len(shape) == 2 and len(rows) == shape[0] and isinstance(rows[0][0], list):
            rows = [row for group in rows for row in group]
        padded = np.full((len(rows), max(map(len, rows), default=0)), np.nan)
        for at, row in enumerate(rows):
            padded[at, : len(row)] = row
    except (TypeError, ValueError, LookupError):
        raise InputError(
            f"`{name}` must have a row of numbers for each rollout, one for each token."
        ) from None
    return padded


def _as_flags(values: Tensor) -> Flags:
    return np.asarray(values.bool().cpu()) if hasattr(values, "detach") else values > 0


def _as_float32(name: str, values: Tensor) -> NDArray[np.float32]:
    try:
        return np.asarray(values.float().cpu() if hasattr(values, "detach") else values, np.float32)
    except (TypeError, ValueError) as error:
        raise InputError(f"`{name}` must be an array of numbers: {error}") from None
