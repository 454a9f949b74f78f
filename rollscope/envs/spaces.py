"""What an action may be."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

ACTION_MASK = "action_mask"
"""In an observation that is a dict, the flags of the `Discrete` actions that are legal now."""


@dataclass(frozen=True)
class Discrete:
    """An integer from 0 to below `n`."""

    n: int


@dataclass(frozen=True, eq=False)
class MultiDiscrete:
    """An array of integers, each from 0 to below its entry of `sizes`."""

    sizes: ArrayLike


@dataclass(frozen=True, eq=False)
class Box:
    """Floats between `low` and `high`, whose broadcast shape is the action's. The trainer clips to them."""

    low: ArrayLike
    high: ArrayLike

    @property
    def shape(self) -> tuple[int, ...]:
        return np.broadcast_shapes(np.shape(self.low), np.shape(self.high))


Space: TypeAlias = "Discrete | MultiDiscrete | Box | dict[str, Space]"
"""With a dict of spaces, an action is a dict with the same keys."""
