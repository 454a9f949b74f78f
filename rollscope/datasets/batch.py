"""Rollouts as columns, which are cheap to pass between processes and to tally."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

TaskId = int | str

Origin = tuple[str, TaskId | None, TaskId | None, str | None]
"""A rollout's task (the field that names it, and its value), its verl step and its breakdown group."""

_LARGEST_FIGURE = 1e150  # past this the square overflows, and the value stands for infinity anyway


class Sample(NamedTuple):
    """What is kept of one rollout. An unknown figure is NaN.

    `place` is its offset in a plain file, or else its line itself. `uid` is verl's.
    """

    field: str
    task: TaskId | None
    step: TaskId | None
    group: str | None
    reward: float
    input_tokens: float
    output_tokens: float
    cut_off: float
    uid: str | None
    place: int | bytes
    line: int


@dataclass
class Batch:
    """Consecutive rollouts of one file.

    Attributes:
        origin_columns: A list for each part of `Origin`.
        values: A row for each rollout: reward, input tokens, output tokens, cut off.
        uids: Empty unless some rollout has one.
        bad: The number of each bad line, and the reason.
    """

    origin_columns: list[list[Any]]
    values: NDArray[np.float64]
    uids: list[str | None]
    places: list[int | bytes]
    lines: NDArray[np.int64]
    bad: list[tuple[int, str]] = field(default_factory=list)
    last_line: int = 0

    @classmethod
    def of(cls, cells: list[Any]) -> Self:
        """From the fields of one `Sample` after another. An object a row would keep the collector busy."""
        width = len(Sample._fields)
        *origin, reward, read, written, cut_off, uids, places, lines = (cells[n::width] for n in range(width))
        values = np.array([array("d", column) for column in (reward, read, written, cut_off)]).T
        values[np.abs(values) > _LARGEST_FIGURE] = np.nan
        return cls(origin, values, uids if any(uids) else [], places, np.array(lines, dtype=np.int64))

    def samples(self) -> Iterator[Sample]:
        uids = self.uids or [None] * len(self.places)
        return map(
            Sample, *self.origin_columns, *self.values.T.tolist(), uids, self.places, self.lines.tolist()
        )
