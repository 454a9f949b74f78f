"""All that was observed since the last report."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct

from rollscope.core.callback import Interval
from rollscope.core.errors import InputError
from rollscope.reducers.percentiles import BLOCK
from rollscope.reducers.reducer import Capacity, Reducer
from rollscope.reducers.statistics import Digest
from rollscope.reducers.stores import MOST_VALUES

Key = tuple[str, str]
"""The callback's name and the value's."""

ARRAYS: Key = ("", "")
"""The key of the one reducer that all callbacks' plain arrays share."""

ONE_UPDATE = Capacity(values=BLOCK, updates=2, samples=1)
"""A report reads the whole of each store, so one that need not be full-size is not."""

_MOST_UPDATES = 1024


def capacity_for(every: Interval) -> Capacity:
    """Size the reducers for a report that covers `every` calls of `drain`."""
    if every == "auto":
        return Capacity(MOST_VALUES // 4, _MOST_UPDATES, samples=4)
    # A loop may observe several updates for each call.
    samples = min(every.bit_length() + 1, 7)
    return Capacity(MOST_VALUES, min(every + 31, _MOST_UPDATES), samples, first_samples=int(every > 1))


class Window(Reducer):
    """A reducer of reducers. One observation is a window too, which is merged into the state's.

    Attributes:
        callbacks: The names of those that run.
    """

    callbacks: tuple[str, ...] = struct.field(pytree_node=False)
    reducers: dict[Key, Reducer]

    def emptied(self, capacity: Capacity) -> Self:
        return self.replace(reducers={key: each.emptied(capacity) for key, each in self.reducers.items()})

    def resized(self, capacity: Capacity) -> Self:
        """Move into reducers of that capacity. A store that keeps its size stays as it is, with its count."""

        def moved(reducer: Reducer) -> Reducer:
            empty = reducer.emptied(capacity)
            return reducer if _layout(empty) == _layout(reducer) else empty.merge(reducer)

        return self.replace(reducers={key: moved(each) for key, each in self.reducers.items()})

    def merge(self, later: Self) -> Self:
        """Absorb a window that may have only some of the reducers."""
        if strays := {key: later.reducers[key] for key in later.reducers.keys() - self.reducers.keys()}:
            arrays = strays.pop(ARRAYS, None)
            names = [one.name for one in getattr(arrays, "series", ())] + [name for _, name in strays]
            raise InputError(f"{', '.join(names)}: not among the examples that were given to `init`.")
        merged = {key: self.reducers[key].merge(later.reducers[key]) for key in sorted(later.reducers)}
        return self.replace(reducers=self.reducers | merged)

    def finish(self) -> Self:
        return self.replace(reducers={key: reducer.finish() for key, reducer in self.reducers.items()})

    def result(self) -> dict[str, dict[str, object]]:
        """Give each callback the values that it summarises."""
        found: dict[str, dict[str, object]] = {name: {} for name in self.callbacks}
        for (owner, name), reducer in self.reducers.items():
            if isinstance(reducer, Digest):
                for summary in reducer.result():
                    found[summary.series.owner][summary.series.name] = summary
            else:
                found[owner][name] = reducer.result()
        return found


def _layout(reducer: Reducer) -> tuple[object, ...]:
    leaves, structure = jax.tree.flatten(reducer)
    return structure, *map(jnp.shape, leaves)
