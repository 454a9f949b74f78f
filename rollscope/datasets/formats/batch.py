"""Rollouts as columns, which are cheap to pass between processes and to tally."""

import struct
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

TaskId = int | str

UNNUMBERED = -1
UNMARKED = -1.0
"""The `cut_off` of a response that would be marked if it were cut off, provided that its writer marks any."""

LARGEST_FIGURE = 1e150  # past this the square overflows, and the value stands for infinity anyway


class Context(NamedTuple):
    """What, besides its task's id, sets a rollout apart. Many rollouts share one.

    Attributes:
        field: The field that names the task.
        group: The value in the column of the breakdown.
        source: Whoever numbered the rollout, such as its agent.
        truth: The id of verl's ground truth.
        draw: The prompt's part of verl's `uid`, which is new at each step.
        remarks: What had to be assumed to read the row.
    """

    field: str
    step: TaskId | None = None
    group: str | None = None
    source: Hashable = None
    truth: TaskId | None = None
    draw: str | None = None
    remarks: tuple[str, ...] = ()


class Extra(NamedTuple):
    """What few files have.

    Attributes:
        answer: What it votes for in maj@k: "" if it gave no answer, None if the row does not say.
        piece: In a verl rollout of several rows, the rollout's name and this row's number.
        trace: Which of a verifiers episode's traces it is.
    """

    components: Mapping[str, float] | None = None
    answer: TaskId | None = None
    piece: tuple[str, int] | None = None
    trace: int = 0


class Sample(NamedTuple):
    """What is kept of one rollout. An unknown figure is NaN, and an unknown checksum 0.

    `attempt` is its index among its task's rollouts. `place` is its offset in a plain file, or else its line.
    """

    context: Context
    task: TaskId | None
    reward: float
    input_tokens: float
    output_tokens: float
    cut_off: float
    attempt: int
    prompt_checksum: int
    line_checksum: int
    line: int
    extra: Extra | None
    place: int | bytes


@dataclass
class Batch:
    """Consecutive rollouts of one file, with a column for each field of `Sample`.

    Attributes:
        values: A row for each rollout: reward, input tokens, output tokens, cut off.
        extras: Empty unless some rollout has one.
        bad: The number of each bad line, and the reason.
    """

    contexts: list[Context]
    tasks: list[TaskId | None]
    values: NDArray[np.float64]
    attempts: NDArray[np.int64]
    prompt_checksums: NDArray[np.int64]
    line_checksums: NDArray[np.int64]
    lines: NDArray[np.int64]
    extras: list[Extra | None]
    places: list[int | bytes]
    bad: list[tuple[int, str]] = field(default_factory=list)
    last_line: int = 0

    @classmethod
    def of(cls, cells: list[Any]) -> Self:
        """From the fields of one `Sample` after another. An object a row would keep the collector busy."""
        width = len(Sample._fields)
        contexts, tasks, *numbers, extras, places = (cells[n::width] for n in range(width))
        values = np.array([_as_array(column, "d") for column in numbers[:4]]).T
        values[np.abs(values) > LARGEST_FIGURE] = np.nan
        attempts, of_prompts, of_lines, lines = (_as_array(column, "q") for column in numbers[4:])
        extras = extras if any(extras) else []
        return cls(contexts, tasks, values, attempts, of_prompts, of_lines, lines, extras, places)

    def samples(self) -> Iterator[Sample]:
        numbers = (*self.values.T, self.attempts, self.prompt_checksums, self.line_checksums, self.lines)
        extras = self.extras or [None] * len(self.places)
        return map(Sample, self.contexts, self.tasks, *(n.tolist() for n in numbers), extras, self.places)


def _as_array(numbers: list[Any], code: str) -> NDArray[Any]:
    """In less than half the time that NumPy takes to convert a list."""
    return np.frombuffer(bytearray(struct.pack(f"{len(numbers)}{code}", *numbers)), code)
