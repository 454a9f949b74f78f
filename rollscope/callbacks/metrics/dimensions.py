"""A table of each dimension of the observations or the actions."""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from rollscope.callbacks.part import Part
from rollscope.core.callback import Signals
from rollscope.core.records import Table
from rollscope.core.signals.rollout import mask_of, time_and_envs
from rollscope.reducers.moments import Moments
from rollscope.reducers.reducer import Last
from rollscope.reducers.tree import join, mask_for, named_arrays

_MOST_DIMENSIONS, _MOST_VALUES = 512, 2**16
_COLUMNS = ("dimension", "mean", "std", "min", "max", "not finite")


class Dimensions(struct.PyTreeNode):
    """`moments` has a column for each of the `names`. `steps` has how many were read, and of how many."""

    names: tuple[str, ...] = struct.field(pytree_node=False)
    notes: tuple[str, ...] = struct.field(pytree_node=False)
    steps: jax.Array  # not in the notes, since rollouts of several lengths may merge
    moments: jax.Array

    def table(self) -> Table:
        moments = Moments.from_table(self.moments)
        columns = (values.tolist() for values in (moments.mean, moments.std, moments.min, moments.max))
        rows = zip(self.names, moments.count.exact(), moments.nonfinite.exact(), *columns, strict=True)
        cells = ((name, *(each if count else None for each in rest), bad) for name, count, bad, *rest in rows)
        source = "From {:,} of one rollout's {:,} steps.".format(*self.steps.tolist())
        return Table(_COLUMNS, tuple(cells), " ".join((source, *self.notes)))


class DimensionTable(Part):
    """Only of updates 1, 4, 16, 64, 256 and every 1,024th, since a table costs wandb a file."""

    def __init__(self, field: str) -> None:
        self.needs, self._field = (f"rollout.{field}",), field
        self._key = f"rollout_batch/{field}_by_dimension"

    def measure(self, signals: Signals) -> dict[str, Last]:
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
        room = _MOST_DIMENSIONS
        names, rows, masks = [], [], []
        for (name, array), width in zip(arrays.items(), widths, strict=True):
            if kept := min(width, room):
                names += [join(name, _index(array, column)) for column in range(kept)]
                rows.append(_rows(array, steps)[:kept].astype(float))
                if (valid := mask_of(rollout, self._field, array)) is not None:
                    masks.append(_rows(mask_for(name, array.shape, valid), steps)[:kept])
                room -= kept
        notes = [f"These are the first {len(names)} of {sum(widths):,} dimensions."] * (
            sum(widths) > len(names)
        )
        notes += ["An image has a row for each index of its last axis."] * any(
            map(_is_image, arrays.values())
        )
        moments = Moments.of(jnp.concatenate(rows), jnp.concatenate(masks) if masks else None)
        count = signals.clock.update + 1
        due = (count == 4 ** jnp.arange(5)).any() | (count % 1024 == 0)
        table = Dimensions(tuple(names), tuple(notes), jnp.int32([steps, time * envs]), moments.as_table())
        return {"_table": Last(table, due)}

    def summarize(self, window: Mapping[str, Dimensions | None]) -> dict[str, Table]:
        return {self._key: found.table()} if (found := window.get("_table")) else {}


def _is_image(array: jax.Array) -> bool:
    return array.ndim > 3 and math.prod(array.shape[2:]) > _MOST_DIMENSIONS


def _features(array: jax.Array) -> tuple[int, ...]:
    return array.shape[-1:] if _is_image(array) else array.shape[2:]


def _index(array: jax.Array, column: int) -> str:
    return ",".join(map(str, np.unravel_index(column, _features(array)))) if array.ndim > 2 else ""


def _rows(array: jax.Array, steps: int) -> jax.Array:
    """`[dimension, steps]`, spread over time, envs and an image's pixels."""
    places = array.shape[: array.ndim - len(_features(array))]
    count = math.prod(places)
    if count > steps:
        # Even strides could keep in step with the envs, or with an image's rows.
        picks = np.sort(np.random.default_rng(0).choice(count, steps, replace=False))
        array = array[np.unravel_index(picks, places)]
    return array.reshape(steps, -1).T
