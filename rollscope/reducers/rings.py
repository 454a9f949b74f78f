"""Reducers that keep rows of raw numbers for the host, in a fixed number of slots."""

from collections.abc import Mapping
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import ArrayLike
from jaxtyping import Array, UInt32

from rollscope.reducers.reducer import Capacity, Reducer
from rollscope.reducers.words import Field, packed, unpacked


class Ring(Reducer):
    """Rows of named arrays. A row's key chooses its slot, where it replaces the earlier row.

    Attributes:
        words: A row's key plus one, or zero in a free slot, then the bits of its arrays.
    """

    fields: tuple[Field, ...] = struct.field(pytree_node=False)
    words: UInt32[Array, "slot word"]

    @classmethod
    def of(
        cls,
        key: ArrayLike,
        arrays: Mapping[str, ArrayLike],
        counts: Mapping[str, ArrayLike],
        when: ArrayLike = True,
    ) -> Self:
        """Make one row, in which `arrays` become float32 and `counts` uint32. Unless `when`, it is blank."""
        counts = {"key": jnp.where(when, key + 1, 0), **counts}
        fields, words = packed(
            {name: jnp.asarray(count).astype(jnp.uint32) for name, count in counts.items()},
            {name: jnp.asarray(array).astype(jnp.float32) for name, array in arrays.items()},
        )
        return cls(fields, words[None])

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
        theirs = {each[:3]: later.words[:, each.span] for each in later.fields}
        missing = np.full((len(later.words), self.words.shape[1]), np.nan, np.float32).view(np.uint32)
        return jnp.concatenate([theirs.get(each[:3], missing[:, each.span]) for each in self.fields], axis=1)

    def result(self) -> dict[str, np.ndarray]:
        """Give the `key` and each array, with a leading axis of the rows in the order of their keys."""
        keys = self.words[:, 0]
        columns = unpacked(
            self.fields, np.asarray(self.words)[np.argsort(keys)[np.count_nonzero(keys == 0) :]]
        )
        return columns | {"key": columns["key"] - 1}


class Peaks(Ring):
    """A ring in which rows that share a slot keep each float's maximum, so that no spike is lost."""

    def combined(self, earlier: jax.Array, later: jax.Array) -> jax.Array:
        first_float = sum(each.dtype == np.uint32 for each in self.fields)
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

    def result(self) -> dict[str, np.ndarray]:
        """Give every slot as it is, with its key plus one. Rows are too large to copy for each report."""
        return unpacked(self.fields, np.asarray(self.words))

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
