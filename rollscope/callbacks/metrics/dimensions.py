"""A table of each dimension of the observations or the actions."""

import math
from collections.abc import Mapping
from functools import reduce
from operator import or_
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from rollscope.callbacks.part import Part
from rollscope.core.callback import Signals
from rollscope.core.records import Table
from rollscope.core.signals.rollout import mask_of, time_and_envs
from rollscope.reducers.kernels import keys_of
from rollscope.reducers.moments import Moments, moments_of
from rollscope.reducers.reducer import Last, Reducer
from rollscope.reducers.stores import Latest
from rollscope.reducers.tree import join, mask_for, named_arrays

_MOST_DIMENSIONS, _MOST_VALUES = 512, 2**16
_COLUMNS = ("dimension", "mean", "std", "min", "max", "not finite")


class Dimensions(Reducer):
    """Each dimension's values in the latest rollout that was due, and after `finish` their moments.

    Attributes:
        steps: How many were read, and of how many. Rollouts of several lengths may merge.
    """

    names: tuple[str, ...] = struct.field(pytree_node=False)
    notes: tuple[str, ...] = struct.field(pytree_node=False)
    steps: Last
    values: Latest | None
    moments: jax.Array | None = None

    def merge(self, later: Self) -> Self:
        values = self.values and later.values and self.values.merge(later.values)
        return self.replace(steps=self.steps.merge(later.steps), values=values)

    def finish(self) -> Self:
        return self.replace(values=None, moments=self.values and moments_of([[self.values.keys]]).as_table())

    def result(self) -> Table | None:
        if (steps := self.steps.result()) is None or self.moments is None:
            return None
        moments = Moments.from_table(self.moments)
        columns = (values.tolist() for values in (moments.mean, moments.std, moments.min, moments.max))
        rows = zip(self.names, moments.count.exact(), moments.nonfinite.exact(), *columns, strict=True)
        cells = ((name, *(each if count else None for each in rest), bad) for name, count, bad, *rest in rows)
        source = "From {:,} of one rollout's {:,} steps.".format(*steps.tolist())
        return Table(_COLUMNS, tuple(cells), " ".join((source, *self.notes)))


class DimensionTable(Part):
    """Logs a table only for updates 1, 4, 16, 64, 256 and every 1,024th, since a table costs wandb a file."""

    def __init__(self, field: str) -> None:
        self.needs, self._field = (f"rollout.{field}",), field
        self._key = f"rollout_batch/{field}_by_dimension"

    def measure(self, signals: Signals) -> dict[str, Dimensions]:
        rollout = signals.rollout
        time, envs = shape = time_and_envs(rollout)
        arrays = {
            name: array
            for name, array in named_arrays(getattr(rollout, self._field)).items()
            if array.shape[:2] == shape and array.size
        }
        widths = [math.prod(_features(array)) for array in arrays.values()]
        if sum(widths) < 2 or not self.keeps(self._key):
            return {}
        steps = min(time * envs, _MOST_VALUES // min(sum(widths), _MOST_DIMENSIONS))
        names: list[str] = []
        rows, masks = [], []
        for (name, array), width in zip(arrays.items(), widths, strict=True):
            if kept := min(width, _MOST_DIMENSIONS - len(names)):
                names += [join(name, _index(array, column)) for column in range(kept)]
                rows.append(_rows(array, steps)[:kept].astype(float))
                if (valid := mask_of(rollout, self._field, array)) is not None:
                    masks.append(_rows(mask_for(name, array.shape, valid), steps)[:kept])
        notes = []
        if sum(widths) > len(names):
            notes.append(f"These are the first {len(names)} of {sum(widths):,} dimensions.")
        if any(map(_is_image, arrays.values())):
            notes.append("An image has a row for each index of its last axis.")
        keys = keys_of(jnp.concatenate(rows), jnp.concatenate(masks) if masks else None)
        count = signals.clock.update + 1
        due = reduce(or_, [count == 4**power for power in range(5)], count % 1024 == 0)
        values = Latest.of([keys], masked=True).replace(seen=due.astype(jnp.uint32))
        read = Last(jnp.int32([steps, time * envs]), due)
        return {"_table": Dimensions(tuple(names), tuple(notes), read, values)}

    def summarize(self, window: Mapping[str, Table | None]) -> dict[str, Table | None]:
        return {self._key: window.get("_table")}


def _is_image(array: jax.Array) -> bool:
    return array.ndim > 3 and math.prod(array.shape[2:]) > _MOST_DIMENSIONS


def _features(array: jax.Array) -> tuple[int, ...]:
    return array.shape[-1:] if _is_image(array) else array.shape[2:]


def _index(array: jax.Array, column: int) -> str:
    return ",".join(map(str, np.unravel_index(column, _features(array)))) if array.ndim > 2 else ""


def _rows(array: jax.Array, steps: int) -> jax.Array:
    """Pick `[dimension, steps]` values, spread over time, envs and an image's pixels."""
    places = array.shape[: array.ndim - len(_features(array))]
    count = math.prod(places)
    if count > steps:
        # Even strides could keep in step with the envs, or with an image's rows.
        picks = np.sort(np.random.default_rng(0).choice(count, steps, replace=False))
        array = array[np.unravel_index(picks, places)]
    return array.reshape(steps, -1).T
