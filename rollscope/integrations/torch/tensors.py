"""Keeps a loop's tensors where they are, and takes many of them to the host in one copy."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
import torch

from rollscope.core.errors import InputError
from rollscope.reducers.tree import Tree

Array: TypeAlias = torch.Tensor | np.ndarray
Arrays = dict[str, np.ndarray]
"""Arrays by path, such as `reward` or `obs/arm`."""


def copied(value: Tree) -> Tree:
    """Copy each array on its own device, since loops and envs write to their buffers again."""
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, torch.Tensor):
        return (value.detach() if value.requires_grad else value).clone()
    if isinstance(value, Mapping):
        return {name: copied(each) for name, each in value.items()}
    if isinstance(value, tuple):
        return tuple(map(copied, value))
    if isinstance(value, list) and value and isinstance(value[0], torch.Tensor):
        return torch.stack(value).detach()
    return None if value is None else np.array(value)


def columns(steps: Sequence[Tree], path: str = "") -> dict[str, list[Tree]]:
    """Gather by path what each step has in its mappings, TensorDicts and tuples."""
    given = [step for step in steps if step is not None]
    if not given:
        return {}
    if len(given) < len(steps):
        raise InputError(f"`{path}` was given in only some of an update's calls. Give it in all.")
    if isinstance(given[0], tuple):
        given = [dict(enumerate(step)) for step in given]
    if not isinstance(given[0], Mapping):
        return {path: given}
    found: dict[str, list[Tree]] = {}
    for name in {name: None for step in given for name, _ in step.items()}:
        found |= columns([step.get(name, None) for step in given], f"{path}/{name}" if path else name)
    return found


def by_field(arrays: Arrays) -> dict[str, Tree]:
    """Give each field its one array, or a dict of its arrays."""
    fields: dict[str, Tree] = {}
    for path, array in arrays.items():
        field, _, name = path.partition("/")
        fields[field] = fields.get(field, {}) | {name: array} if name else array
    return fields


def on_host(path: str, value: Tree) -> np.ndarray:
    """Copy an array to NumPy, with any floats as float32. A list is stacked on its device first."""
    try:
        if isinstance(value, list) and isinstance(value[0], torch.Tensor):
            value = torch.stack(value)
        if not isinstance(value, torch.Tensor):
            value = np.asarray(value)
    except (IndexError, RuntimeError, TypeError, ValueError):
        kinds = sorted({f"{type(each).__name__} {list(np.shape(each))}" for each in value})
        raise InputError(f"`{path}` must have one type, device and shape at each step: {kinds}.") from None
    if isinstance(value, torch.Tensor):
        dtype = torch.float32 if value.is_floating_point() else value.dtype
        return value.detach().to("cpu", dtype, copy=True).numpy()
    if value.dtype.kind not in "biuf":
        raise InputError(f"`{path}` must be a tensor or an array of numbers, not {value!r:.60}.")
    return value.astype(np.float32 if value.dtype.kind == "f" else value.dtype)


def concatenated(path: str, arrays: Sequence[Array]) -> np.ndarray:
    """Join the values of arrays of any shape on their device, and copy them to the host."""
    if len({type(array) is np.ndarray for array in arrays}) > 1:
        arrays = [on_host(path, array) for array in arrays]
    if isinstance(arrays[0], np.ndarray):
        return on_host(path, np.concatenate(arrays, axis=None))
    with torch.no_grad():
        is_even = len({array.shape for array in arrays}) == 1
        joined = list(arrays) if is_even else torch.cat([each.ravel() for each in arrays])
        return on_host(path, joined).ravel()


def padded_size(size: int, earlier: int) -> int:
    """Choose the padded size of an axis. Each new one is compiled anew, so it only grows, and by leaps."""
    return earlier if size <= earlier else 1 << (size - 1).bit_length() if earlier else size


def log_of(ratio: torch.Tensor) -> torch.Tensor:
    """Take the logarithm of the ratio that a loss used. One that has underflowed to zero is no fault."""
    return ratio.detach().float().clamp(min=1e-37).log()
