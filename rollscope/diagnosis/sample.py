"""The raw arrays that the device hands over on updates 1, 2, 4, 8 and then rarely."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

Arrays = Mapping[str, np.ndarray]
"""Arrays by name, with floats in float64. It is empty where the loop does not give the signal."""

KEPT_MINIBATCHES = 4
KEPT_STEPS = 64


@dataclass(frozen=True)
class Sample:
    """A bounded part of one update. `callbacks/health/samplers.py` says which arrays each field holds.

    Attributes:
        update: The update's index, from 0.
        rollout: Whole columns of a few envs.
        num_steps: How many gradient steps the update took.
        minibatches: The rows and the numbers of the first three gradient steps and the last, along a leading
            axis.
        kept_steps: Which gradient steps those are. A minibatch of another size than the first is never kept.
        steps: Those numbers, which are losses, rates and means, for the first `KEPT_STEPS` gradient steps.
        optimiser: For the first steps, `grad` and `update` are `[step, coordinate]`, and `grad_norm` is the
            norm of the whole gradient. `update_sum` is `[coordinate]`, over all of the update's steps.
        params: `before` and `after` are the parameters at the same coordinates, as they were observed in the
            update before and in this one. `before` is NaN where there was none.
    """

    update: int
    rollout: Arrays
    num_steps: int
    minibatches: Arrays
    kept_steps: Sequence[int]
    steps: Arrays
    optimiser: Arrays
    params: Arrays
