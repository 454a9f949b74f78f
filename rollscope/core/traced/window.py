"""All that was observed since the last report."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct

from rollscope.core.errors import InputError
from rollscope.reducers.percentiles import BLOCK
from rollscope.reducers.reducer import Reducer
from rollscope.reducers.sample import CAPACITY
from rollscope.reducers.statistics import Digest, Statistics
from rollscope.reducers.stats import Series

Key = tuple[str, str]
"""The callback's name and the value's."""

ARRAYS: Key = ("", "")
"""The key of the one reducer that all callbacks' plain arrays share."""

ROOM_FOR_ONE_UPDATE, ROOM_UNDER_AUTO = BLOCK, CAPACITY // 4
"""A report reads the whole of each store, so one that need not be full-size is not."""

_ONCE_AN_UPDATE = ("rollout", "activations", "params")


class Window(Reducer):
    """A reducer of reducers. One observation is a window too, which is merged into the state's.

    Attributes:
        callbacks: The names of those that run.
    """

    callbacks: tuple[str, ...] = struct.field(pytree_node=False)
    reducers: dict[Key, Reducer]

    def emptied(self, room: int) -> Self:
        """With `room` for that many values in each sample, or for one observation if that is more."""

        def room_for(series: Series, size: int) -> int:
            return room if series.place in _ONCE_AN_UPDATE or size == 1 else CAPACITY

        def empty(reducer: Reducer) -> Reducer:
            if isinstance(reducer, Statistics):
                return reducer.emptied(room_for)
            return jax.tree.map(lambda leaf: jnp.zeros_like(leaf, jnp.result_type(leaf)), reducer)

        return self.replace(reducers={key: empty(reducer) for key, reducer in self.reducers.items()})

    def resized(self, room: int) -> Self:
        return self.emptied(room).merge(self)

    def merge(self, later: Self) -> Self:
        """`later` may have only some of the reducers."""
        if strays := {key: later.reducers[key] for key in later.reducers.keys() - self.reducers.keys()}:
            arrays = strays.pop(ARRAYS, None)
            names = [one.name for one in getattr(arrays, "series", ())] + [name for _, name in strays]
            raise InputError(f"{', '.join(names)}: not among the examples that were given to `init`.")
        merged = {key: self.reducers[key].merge(later.reducers[key]) for key in sorted(later.reducers)}
        return self.replace(reducers=self.reducers | merged)

    def finish(self) -> Self:
        return self.replace(reducers={key: reducer.finish() for key, reducer in self.reducers.items()})

    def result(self) -> dict[str, dict[str, object]]:
        """What each callback summarises."""
        found: dict[str, dict[str, object]] = {name: {} for name in self.callbacks}
        for (owner, name), reducer in self.reducers.items():
            if isinstance(reducer, Digest):
                for summary in reducer.result():
                    found[summary.series.owner][summary.series.name] = summary
            else:
                found[owner][name] = reducer.result()
        return found
