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
        minibatches: Per-sample arrays, with a leading axis of the first three gradient steps and the last.
        kept_steps: Which gradient steps those are. A minibatch of another size than the first is never kept.
        steps: Losses, rates and sums, with a leading axis of the first `KEPT_STEPS` gradient steps.
        late_step: The same for the last of `kept_steps`, if it comes after those and is the update's last.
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
    late_step: Arrays
    optimiser: Arrays
    params: Arrays
