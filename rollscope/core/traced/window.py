"""All that was observed since the last report."""

from typing import Self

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


def capacity_for(every: Interval) -> Capacity:
    """Size the reducers for a report that covers `every` calls of `drain`."""
    if every == "auto":
        return Capacity(values=MOST_VALUES // 4, updates=512, samples=4)
    # A loop may observe several updates for each call.
    return Capacity(values=MOST_VALUES, updates=min(every + 31, 512), samples=min(every.bit_length() + 1, 8))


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
        return self.emptied(capacity).merge(self)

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
