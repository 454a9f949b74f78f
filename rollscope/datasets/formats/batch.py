"""Rollouts as columns, which are cheap to pass between processes and to tally."""

import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import nan
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

TaskId = int | str

UNNUMBERED, MOST_ATTEMPTS = -1, 2**32
EVALUATION = "eval"
"""The step of an evaluation's rollouts starts with this, which keeps them out of the training curves."""

UNMARKED = -1.0
"""The `cut_off` of a response that would be marked if it were cut off, provided that its writer marks any."""

LARGEST_FIGURE = 1e150  # past this the square overflows, and the value stands for infinity anyway


class Context(NamedTuple):
    """What, besides its task's id, sets a rollout apart. Many rollouts share one.

    Attributes:
        field: The field that names the task.
        group: The value in the column of the breakdown.
        source: Whoever numbered the rollout, such as its agent.
        env: The environment or data source, where the row names one.
        truth: The id of verl's ground truth.
        draw: Tells apart the groups of one step, as the prompt's part of verl's `uid` does.
        remarks: What had to be assumed to read the row.
    """

    field: str
    step: TaskId | None = None
    group: str | None = None
    source: str | None = None
    env: str | None = None
    truth: TaskId | None = None
    draw: str | None = None
    remarks: tuple[str, ...] = ()


class Extra(NamedTuple):
    """Optional fields of a rollout.

    Attributes:
        answer: What it votes for in maj@k: "" if it gave no answer, None if the row does not say.
        is_sum: The reward was added up from several components, so no value of it is known to pass.
        has_signal: Where the reward is unknown, whether its group's advantages differ.
        piece: In a verl rollout of several rows, the rollout's name and this row's number.
        trace: Which of a verifiers episode's traces it is.
        own_id: A field that may name the task better than the prompt does, and its value.
        turns: If the user speaks after the first answer, a checksum of each message from that answer on.
            Those of the assistant are odd.
        columns: In a row of TRL, the numbers that may be the scores of reward functions.
        completion: The checksum and the length of what the model wrote.
    """

    components: Mapping[str, float] | None = None
    answer: TaskId | None = None
    is_sum: bool = False
    has_signal: bool | None = None
    advantage: float = nan
    piece: tuple[str, int] | None = None
    trace: int = 0
    own_id: tuple[str, TaskId] | None = None
    turns: tuple[int, ...] = ()
    columns: Mapping[str, float] | None = None
    completion: tuple[int, int] | None = None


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

    contexts: Sequence[Context]
    tasks: Sequence[TaskId | None]
    values: NDArray[np.float64]
    attempts: NDArray[np.int64]
    prompt_checksums: NDArray[np.int64]
    line_checksums: NDArray[np.int64]
    lines: NDArray[np.int64]
    extras: Sequence[Extra | None]
    places: Sequence[int | bytes]
    bad: list[tuple[int, str]] = field(default_factory=list)
    last_line: int = 0

    @classmethod
    def of(cls, columns: Sequence[Sequence[Any]]) -> Self:
        """Take a column for each field of `Sample`."""
        contexts, tasks, *numbers, extras, places = columns
        values = np.array([_as_array(column, "d") for column in numbers[:4]]).T
        values[np.abs(values) > LARGEST_FIGURE] = np.nan
        attempts, of_prompts, of_lines, lines = (_as_array(column, "q") for column in numbers[4:])
        extras = extras if any(extras) else []
        return cls(contexts, tasks, values, attempts, of_prompts, of_lines, lines, extras, places)

    @classmethod
    def of_samples(cls, samples: Iterable[Sample]) -> Self:
        return cls.of(list(zip(*samples, strict=True)) or [()] * len(Sample._fields))

    def samples(self) -> Iterator[Sample]:
        numbers = (*self.values.T, self.attempts, self.prompt_checksums, self.line_checksums, self.lines)
        extras = self.extras or [None] * len(self.places)
        return map(Sample, self.contexts, self.tasks, *(n.tolist() for n in numbers), extras, self.places)


def evaluation_step(step: TaskId | None) -> str:
    return EVALUATION if step is None else f"{EVALUATION}-{step}"


def _as_array(numbers: Sequence[Any], code: str) -> NDArray[Any]:
    """Convert a list in less than half the time that NumPy takes."""
    return np.frombuffer(bytearray(struct.pack(f"{len(numbers)}{code}", *numbers)), code)
