"""Reducers that keep rows of raw numbers for the host, in a fixed number of slots."""

import math
from collections.abc import Iterable, Mapping
from itertools import accumulate, groupby
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import ArrayLike

from rollscope.reducers.kernels import stacked
from rollscope.reducers.reducer import Capacity, Reducer

_NAN = np.float32(np.nan).view(np.uint32)


class Field(NamedTuple):
    """Where one array lies in a row."""

    name: str
    shape: tuple[int, ...]
    is_count: bool
    start: int

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + math.prod(self.shape))


class Ring(Reducer):
    """Rows of named arrays. A row's key chooses its slot, where it replaces the earlier row.

    Attributes:
        labels: Names that the host needs beside the numbers, such as those of layers.
        words: `[slot, word]`: the row's key plus one, or zero in a free slot, then the bits of its arrays.
    """

    fields: tuple[Field, ...] = struct.field(pytree_node=False)
    labels: tuple[str, ...] = struct.field(pytree_node=False)
    words: jax.Array

    @classmethod
    def of(
        cls,
        key: ArrayLike,
        arrays: Mapping[str, ArrayLike],
        counts: Mapping[str, ArrayLike],
        *,
        when: ArrayLike = True,
        labels: Iterable[str] = (),
    ) -> Self:
        """Make one row, in which `arrays` become float32 and `counts` uint32."""
        parts = {name: jnp.asarray(count).astype(jnp.uint32) for name, count in counts.items()}
        for name in sorted(arrays, key=lambda name: jnp.size(arrays[name]) or math.inf):
            parts[name] = jnp.asarray(arrays[name]).astype(jnp.float32).view(jnp.uint32)
        starts = accumulate((part.size for part in parts.values()), initial=1)
        fields = tuple(Field(name, parts[name].shape, name in counts, next(starts)) for name in parts)
        # XLA gives each operand of a long concatenation its own kernel, so those of one size are stacked.
        pieces = [jnp.where(when, key + 1, 0).astype(jnp.uint32), *parts.values()]
        stacks = [
            stacked([each.reshape(-1 if each.size != 1 else ()) for each in alike])
            for _, alike in groupby(pieces, jnp.size)
        ]
        return cls(fields, tuple(labels), jnp.concatenate([stack.ravel() for stack in stacks])[None])

    def slots(self, capacity: Capacity) -> int:
        return capacity.updates

    def slot_of(self, keys: jax.Array) -> jax.Array:
        return keys % len(self.words)

    def combined(self, earlier: jax.Array, later: jax.Array) -> jax.Array:
        """Say what a slot holds after a second row has come to it."""
        return later

    def emptied(self, capacity: Capacity) -> Self:
        return self.replace(
            words=jnp.zeros_like(self.words, shape=(self.slots(capacity), self.words.shape[1]))
        )

    def merge(self, later: Self) -> Self:
        rows = later.words if later.fields == self.fields else self._in_own_layout(later)
        slots = self.slot_of(rows[:, 0] - 1)
        if len(rows) > 1:
            slots = jnp.where(rows[:, 0] > 0, slots, len(self.words))
            merged = self.combined(self.words.at[slots].get(mode="clip"), rows)
            return self.replace(words=self.words.at[slots].set(merged, mode="drop"))
        earlier = jax.lax.dynamic_slice_in_dim(self.words, slots[0], 1)
        merged = jnp.where(rows[0, 0] > 0, self.combined(earlier, rows), earlier)
        return self.replace(words=jax.lax.dynamic_update_slice_in_dim(self.words, merged, slots[0], 0))

    def _in_own_layout(self, later: Self) -> jax.Array:
        """Give NaN for the arrays that a signal lacked this time, or had in another shape."""
        theirs, rows = {each[:3]: each for each in later.fields}, len(later.words)
        parts = [
            later.words[:, theirs[each[:3]].span]
            if each[:3] in theirs
            else np.full((rows, math.prod(each.shape)), 0 if each.is_count else _NAN, np.uint32)
            for each in self.fields
        ]
        return jnp.concatenate([later.words[:, :1], *parts], axis=1)

    def used(self) -> np.ndarray:
        """On the host, list the slots that hold a row, in the order of their keys."""
        keys = self.words[:, 0]
        return np.argsort(keys)[len(keys) - np.count_nonzero(keys) :]

    def column(self, name: str) -> np.ndarray:
        """On the host, give one of the counts, for every slot."""
        return np.asarray(self.words)[:, next(each.start for each in self.fields if each.name == name)]

    def columns(self, slots: np.ndarray) -> dict[str, np.ndarray]:
        """On the host, give the `key` and each array of these slots, along a leading axis."""
        words = np.asarray(self.words)[slots]
        floats = words.view(np.float32)
        return {"key": words[:, 0] - 1} | {
            each.name: (words if each.is_count else floats)[:, each.span].reshape(len(words), *each.shape)
            for each in self.fields
        }

    def rows(self) -> list[dict[str, Any]]:
        """On the host, give each row as Python numbers and lists, in the order of the keys."""
        if not (slots := self.used()).size:
            return []
        columns = {name: column.tolist() for name, column in self.columns(slots).items()}
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


class Peaks(Ring):
    """A ring in which rows that share a slot keep each float's maximum, so that no spike is lost."""

    def combined(self, earlier: jax.Array, later: jax.Array) -> jax.Array:
        first_float = min((each.start for each in self.fields if not each.is_count), default=later.shape[1])
        peaks = jnp.fmax(earlier.view(jnp.float32), later.view(jnp.float32)).view(jnp.uint32)
        return jnp.where((earlier[:, :1] > 0) & (np.arange(later.shape[1]) >= first_float), peaks, later)


class First(Ring):
    """A ring of one slot, which keeps the report's first row."""

    def slots(self, capacity: Capacity) -> int:
        return 1

    def combined(self, earlier: jax.Array, later: jax.Array) -> jax.Array:
        return jnp.where(earlier[:, :1] > 0, earlier, later)


class Samples(Ring):
    """A ring of large, rare rows. No report empties it, and packets carry it as a leaf of its own.

    Attributes:
        rows_each: How many rows one sample has, with keys that follow each other.
        first_rows: How many slots belong to the run's first rows, which later ones never replace.
    """

    rows_each: int = struct.field(pytree_node=False, default=1)
    first_rows: int = struct.field(pytree_node=False, default=0)

    def slots(self, capacity: Capacity) -> int:
        return (capacity.first_samples + capacity.samples) * self.rows_each

    def slot_of(self, keys: jax.Array) -> jax.Array:
        return jnp.where(
            keys < self.first_rows, keys, self.first_rows + keys % (len(self.words) - self.first_rows)
        )

    def emptied(self, capacity: Capacity) -> Self:
        return super().emptied(capacity).replace(first_rows=capacity.first_samples * self.rows_each)

    def merge(self, later: Self) -> Self:
        shapes = {each.name: each.shape for each in self.fields}
        if any(shapes.get(each.name, each.shape) != each.shape for each in later.fields):
            return self  # only a signal of the example's shape can be replayed
        if len(later.words) > (latest := len(self.words) - self.first_rows):
            keys = later.words[:, :1]  # of rows that would share a slot, keep the last
            later = later.replace(
                words=later.words * ((keys <= self.first_rows) | (keys + latest > keys.max()))
            )
        return super().merge(later)
