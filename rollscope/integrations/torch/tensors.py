"""Keeps a loop's tensors where they are, and takes many of them to the host in one copy."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
import torch

from rollscope.core.errors import InputError
from rollscope.reducers.tree import Tree

Array: TypeAlias = torch.Tensor | np.ndarray
_ARRAYS = (np.ndarray, torch.Tensor)


def by_path(fields: Mapping[str, Tree], prefix: str = "") -> dict[str, Array]:
    """Flatten mappings, TensorDicts and tuples to `{"field/name": array}`. A list counts as one array."""
    arrays: dict[str, Array] = {}
    for name, value in fields.items():
        path = f"{prefix}{name}"
        if isinstance(value, _ARRAYS):
            arrays[path] = value
        elif isinstance(value, Mapping):
            arrays |= by_path(value, f"{path}/")
        elif isinstance(value, tuple):
            arrays |= by_path({str(index): each for index, each in enumerate(value)}, f"{path}/")
        elif value is not None:
            arrays[path] = stacked(path, value) if isinstance(value, list) else np.asarray(value)
    return arrays


def by_field(arrays: Mapping[str, np.ndarray]) -> dict[str, Tree]:
    """Give each field its one array, or a dict of its arrays."""
    fields: dict[str, Tree] = {}
    for path, array in arrays.items():
        field, _, name = path.partition("/")
        fields[field] = fields.get(field, {}) | {name: array} if name else array
    return fields


def field_of(path: str) -> str:
    return path.partition("/")[0]


def copied(array: Array) -> Array:
    """Copy an array on its own device, since loops and envs write to their buffers again."""
    if isinstance(array, np.ndarray):
        return array.copy()
    return (array.detach() if array.requires_grad else array).clone()


def columns(call: str, calls: Sequence[Mapping[str, Array]]) -> dict[str, list[Array]]:
    """Gather what several calls of one method were given, by path."""
    for given in calls:
        if odd := given.keys() ^ calls[0].keys():
            raise InputError(f"`{call}` got `{min(odd)}` in only some of an update's calls. Give it in all.")
    return {path: [given[path] for given in calls] for path in calls[0]}


def on_host(path: str, array: Array) -> np.ndarray:
    """Copy an array to NumPy, with any floats as float32."""
    if isinstance(array, torch.Tensor):
        dtype = torch.float32 if array.is_floating_point() else array.dtype
        return array.detach().to("cpu", dtype, copy=True).numpy()
    if array.dtype.kind not in "biuf":
        raise InputError(f"`{path}` must be a tensor or an array of numbers, not {array!r:.60}.")
    return array.astype(np.float32 if array.dtype.kind == "f" else array.dtype)


def stacked(path: str, arrays: Sequence[Array]) -> np.ndarray:
    """Stack arrays on their device, and copy them to the host."""
    try:
        is_torch = isinstance(arrays[0], torch.Tensor)
        whole = torch.stack(list(arrays)) if is_torch else np.array(arrays)
    except (IndexError, RuntimeError, TypeError, ValueError):
        kinds = sorted({f"{type(each).__name__} {list(np.shape(each))}" for each in arrays})
        raise InputError(f"`{path}` must have one type, device and shape at each step: {kinds}.") from None
    return on_host(path, whole)


def concatenated(path: str, arrays: Sequence[Array]) -> np.ndarray:
    """Join the values of arrays of any shape on their device, and copy them to the host."""
    if all(isinstance(array, np.ndarray) for array in arrays):
        return on_host(path, np.concatenate(arrays, axis=None))
    if all(isinstance(array, torch.Tensor) for array in arrays):
        return on_host(path, torch.cat([each if each.ndim == 1 else each.ravel() for each in arrays]))
    return np.concatenate([on_host(path, array).ravel() for array in arrays])


def filled(table: np.ma.MaskedArray) -> np.ndarray:
    """Give floats, with NaN where a value is absent."""
    return np.ma.filled(table.astype(np.float32), np.nan)


def room_for(size: int, room: int) -> int:
    """Choose the padded size of an axis. Each new one is compiled anew, so it only grows, and by leaps."""
    return room if size <= room else 1 << (size - 1).bit_length() if room else size
