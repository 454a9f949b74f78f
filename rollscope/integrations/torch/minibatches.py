"""Stacks an update's gradient steps, padded so that their number and sizes may change."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np

from rollscope.core.errors import InputError
from rollscope.core.signals import Minibatch
from rollscope.integrations.torch.tensors import by_field, columns, concatenated, copied, padded_size
from rollscope.reducers.tree import Tree

_FIELDS = {field.name for field in dataclasses.fields(Minibatch)} - {"grads", "updates"}
_BY_STEP = ("losses", "clip_range", "learning_rate", "metrics")
"""The other fields have one number for each sample, or their mean."""


class Minibatches:
    """The gradient steps since the last update.

    Attributes:
        length: The padded number of steps, which is 0 until some were taken.
    """

    def __init__(self) -> None:
        self.steps: list[dict[str, Tree]] = []
        self.length = self._width = 0

    def add(self, fields: Mapping[str, Tree]) -> None:
        if not fields.keys() <= _FIELDS:
            unknown, known = min(fields.keys() - _FIELDS), ", ".join(sorted(_FIELDS))
            raise InputError(f"`minibatch` has no field `{unknown}`. It takes {known}.")
        self.steps.append(copied(fields))

    def take(self) -> Minibatch | None:
        """Give `[step, ...]` arrays, in which `valid` is false for all that is padding."""
        steps, self.steps = self.steps, []
        if not steps:
            return None
        given = columns(steps)
        shapes = {path: [array.shape for array in column] for path, column in given.items()}
        sizes = {path: [*map(math.prod, column)] for path, column in shapes.items()}
        by_sample = [path for path in given if not path.startswith(_BY_STEP) and max(sizes[path]) > 1]
        for path in by_sample:
            if sizes[path] != sizes[by_sample[0]]:
                raise InputError(
                    f"`minibatch` takes one number for each sample, but `{by_sample[0]}` is shaped "
                    f"{list(shapes[by_sample[0]][0])} and `{path}` {list(shapes[path][0])}."
                )
        # Without any of PPO's fields, the longest metric gives the number of samples.
        metrics = {path: _lengths(column) for path, column in shapes.items() if path.startswith("metrics")}
        rows = sizes[by_sample[0]] if by_sample else max(metrics.values(), default=[1] * len(steps))
        self.length, self._width = padded_size(len(steps), self.length), padded_size(max(rows), self._width)
        is_filled = np.arange(self._width) < np.array(rows + [0] * (self.length - len(rows)))[:, None]

        arrays = {}
        for path, column in given.items():
            values = concatenated(path, column)
            if path in by_sample or metrics.get(path) == rows:
                rest = () if path in by_sample else shapes[path][0][1:]
                arrays[path] = np.zeros((*is_filled.shape, *rest), values.dtype)
                arrays[path][is_filled] = values.reshape(-1, *rest)
            else:
                sums = np.add.reduceat(values, np.cumsum([0, *sizes[path][:-1]]), dtype=np.float32)
                arrays[path] = np.zeros(self.length, np.float32)
                arrays[path][: len(steps)] = sums / sizes[path]
        arrays["valid"] = is_filled & (arrays.get("valid", is_filled).reshape(self.length, -1) != 0)
        return Minibatch(**by_field(arrays))


def _lengths(shapes: Sequence[Sequence[int]]) -> list[int]:
    return [shape[0] if shape else 1 for shape in shapes]
