"""Stacks an update's gradient steps, padded so that their number and sizes may change."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np

from rollscope.core.errors import InputError
from rollscope.core.signals import Minibatch
from rollscope.integrations.torch.tensors import (
    Array,
    by_field,
    by_path,
    columns,
    concatenated,
    copied,
    field_of,
    room_for,
)
from rollscope.reducers.tree import Tree

_FIELDS = [field.name for field in dataclasses.fields(Minibatch) if field.name not in ("grads", "updates")]
_BY_SAMPLE = ("log_ratio", "value", "value_target", "advantage", "log_prob", "old_value", "entropy", "valid")


class Minibatches:
    """The gradient steps since the last update."""

    def __init__(self) -> None:
        self._steps: list[dict[str, Array]] = []
        self._room = self._width = 0

    def __len__(self) -> int:
        return len(self._steps)

    @property
    def was_used(self) -> bool:
        return self._room > 0

    def add(self, fields: Mapping[str, Tree]) -> None:
        if unknown := fields.keys() - _FIELDS:
            raise InputError(f"`minibatch` has no field `{min(unknown)}`. It takes {', '.join(_FIELDS)}.")
        self._steps.append({path: copied(array) for path, array in by_path(fields).items()})

    def take(self) -> Minibatch | None:
        """Give `[step, ...]` arrays, in which `valid` is false for all that is padding."""
        steps, self._steps = self._steps, []
        if not steps:
            return None
        given = columns("minibatch", steps)
        sizes = {path: [math.prod(array.shape) for array in column] for path, column in given.items()}
        by_sample = [path for path in given if field_of(path) in _BY_SAMPLE and max(sizes[path]) > 1]
        for path in by_sample:
            if sizes[path] != sizes[by_sample[0]]:
                raise InputError(
                    f"`minibatch` takes one number for each sample, but `{by_sample[0]}` is shaped "
                    f"{list(given[by_sample[0]][0].shape)} and `{path}` {list(given[path][0].shape)}."
                )
        # Without any of PPO's fields, the first metric that is not a mean gives the number of samples.
        lengths = [_lengths(column) for path, column in given.items() if field_of(path) == "metrics"]
        rows = sizes[by_sample[0]] if by_sample else max(lengths, default=[1] * len(steps))
        self._room, self._width = room_for(len(steps), self._room), room_for(max(rows), self._width)
        is_filled = np.arange(self._width) < _padded(np.array(rows), self._room)[:, None]

        arrays = {}
        for path, column in given.items():
            values = concatenated(path, column)
            if path in by_sample or (field_of(path) == "metrics" and _lengths(column) == rows):
                rest = () if path in by_sample else column[0].shape[1:]
                arrays[path] = np.zeros((*is_filled.shape, *rest), values.dtype)
                arrays[path][is_filled] = values.reshape(-1, *rest)
            else:
                starts = np.cumsum([0, *sizes[path][:-1]])
                means = np.add.reduceat(values.astype(np.float32), starts) / np.array(sizes[path], np.float32)
                arrays[path] = _padded(means, self._room)
        arrays["valid"] = is_filled & (arrays.get("valid", is_filled).reshape(self._room, -1) != 0)
        return Minibatch(**by_field(arrays))


def _lengths(column: Sequence[Array]) -> list[int]:
    return [len(array) if array.ndim else 1 for array in column]


def _padded(values: np.ndarray, size: int) -> np.ndarray:
    return np.concatenate([values, np.zeros(size - len(values), values.dtype)])
