"""What is known of one training step's rollouts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]


class Tokens(NamedTuple):
    """Some whole groups of a step, with a row of tokens for each rollout. Masked tokens hold 0.

    Attributes:
        rollouts: The number in the step of each row.
    """

    rollouts: Indices
    mask: NDArray[np.bool_]
    log_probs: NDArray[np.float32] | None
    sampler_log_probs: NDArray[np.float32] | None
    entropy: NDArray[np.float32] | None


@dataclass(frozen=True)
class Step:
    """Arrays have an entry for each rollout, in the trainer's order. An unknown figure is NaN.

    Attributes:
        tasks: Each group's task, as the viewer names it.
        groups: The number of each rollout's group.
        completions: A number for each rollout, which is the same for those that wrote the same.
    """

    number: int
    tasks: Sequence[str]
    groups: Indices
    rewards: Floats
    lengths: Floats
    cut_offs: Floats
    components: Mapping[str, Floats] = field(default_factory=dict)
    advantages: Floats | None = None
    completions: Floats | None = None
    tokens: Tokens | None = None


def group_sums(values: Floats, groups: Indices) -> Floats:
    """Give each rollout the sum of its group's known values."""
    return np.bincount(groups, np.nan_to_num(values, posinf=np.inf, neginf=-np.inf))[groups].astype(float)


def centred(values: Floats, groups: Indices) -> Floats:
    return values - group_sums(values, groups) / group_sums(1.0 - np.isnan(values), groups)


def leaders(groups: Indices) -> Indices:
    """Give each rollout the index of the first one in its group."""
    _, first, which = np.unique(groups, return_index=True, return_inverse=True)
    return first[which]
