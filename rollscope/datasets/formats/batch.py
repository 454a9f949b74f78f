"""Describe a rollout, and many of them as columns, which are cheap to pass between processes and to tally."""

import struct
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import compress
from math import nan
from operator import itemgetter
from typing import NamedTuple, Self

import numpy as np
from msgspec import Struct, structs
from numpy.typing import NDArray

from rollscope.datasets.read.lines import Place
from rollscope.datasets.read.rows import Json

TaskId = int | str
Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
Flags = NDArray[np.bool_]

UNNUMBERED, MOST_ATTEMPTS = -1, 2**32
MOST_COMPONENTS = 64
LARGEST_FIGURE = 1e150  # past this the square overflows, and the value stands for infinity anyway

EVALUATION = "eval"
"""The step of an evaluation's rollouts starts with this, which keeps them out of the training curves."""

UNMARKED = -1.0
"""The `cut_off` of a response that would be marked if it were cut off, provided that its writer marks any."""


class Rollout(Struct, gc=False):
    """Holds what a profile needs of one rollout. A format sets what its rows tell, and leaves the rest.

    Attributes:
        task: The task's index, or else its `prompt_id`. `field` names the field that it is from.
        attempt: The rollout's index among those of its task, which shows duplicates. `as_attempt` reads it.
        prompt: The prompt's JSON.
        stated_reward: The reward as the row has it. The reader makes `reward` of it, by the user's options.
        failure: Why the reward means nothing, if that is so.
        is_sum: The reward was added up from several components, so no value of it is known to pass.
        signal: Where the reward is unknown, 1 if its group's advantages differ, and otherwise 0.
        answer: What it votes for in maj@k: "" if it gave no answer, None if the row does not say.
        trace: Which of the rollouts on its line it is.
        piece: In a verl rollout of several rows, the rollout's name and this row's number.
        own_id: A field that may name the task better than the prompt does, and its value.
        turns: If the user speaks after the first answer, a checksum of each message from that answer on.
            Those of the assistant are odd.
        scores: In a row of TRL, the numbers that may be the scores of reward functions.
    """

    # `Context` describes these.
    field: str = ""
    step: TaskId | None = None
    group: str | None = None
    source: str | None = None
    env: str | None = None
    truth: TaskId | None = None
    draw: str | None = None
    remarks: tuple[str, ...] = ()

    task: TaskId | None = None
    prompt: bytes = b""
    stated_reward: Json = None
    failure: str | None = None
    components: dict[str, float] | None = None
    answer: Json = None
    is_evaluation: bool = False
    place: Place = 0

    # Only the rows around it can tell what these mean.
    piece: tuple[str, int] | None = None
    own_id: tuple[str, TaskId] | None = None
    turns: tuple[int, ...] = ()
    scores: dict[str, float] | None = None

    # All from here on are the `numbers` of a `Batch`.
    reward: float = nan
    input_tokens: float = nan
    output_tokens: float = nan
    cut_off: float = nan
    attempt: int = UNNUMBERED
    prompt_checksum: int = 0
    line: int = 0
    line_checksum: int = 0
    trace: int = 0
    is_sum: bool = False
    advantage: float = nan
    signal: float = nan
    completion_checksum: float = nan
    completion_bytes: float = nan


class Context(Struct, frozen=True, cache_hash=True, gc=False):
    """Sets a rollout apart, besides its task's id. Many rollouts share one.

    Attributes:
        group: The agent, or the value in the column of the breakdown.
        source: Whoever numbered the rollout, such as its agent.
        env: The environment or data source, where the row names one.
        truth: The id of verl's ground truth.
        draw: Tells apart the groups of one step, as the prompt's part of verl's `uid` does.
        remarks: What had to be assumed to read the row, to follow "3 rollouts with" in a note.
    """

    field: str
    step: TaskId | None
    group: str | None
    source: str | None
    env: str | None
    truth: TaskId | None
    draw: str | None
    remarks: tuple[str, ...]


_NUMBERS = slice(Rollout.__struct_fields__.index("reward"), None)
_CODES = {field.name: "d" if field.type is float else "q" for field in structs.fields(Rollout)[_NUMBERS]}
_LAYOUT = struct.Struct("".join(_CODES.values()))
pack_numbers = _LAYOUT.pack  # takes half the time that NumPy does
_shared_context = lru_cache(2**10)(Context)

Packed = tuple[bytes, Context, TaskId | None, Place, Json, dict[str, float] | None]
"""A rollout's entry in each column of a `Batch`."""


class Batch(NamedTuple):
    """Holds rollouts by the column. `numbers` has each numeric field of `Rollout`, under its name."""

    numbers: NDArray[np.void]
    contexts: Sequence[Context]
    tasks: Sequence[TaskId | None]
    places: Sequence[Place]
    answers: Sequence[Json]
    components: Sequence[dict[str, float] | None]

    @classmethod
    def of(cls, rollouts: Sequence[Rollout | Packed]) -> Self:
        rows = [rollout if isinstance(rollout, tuple) else _packed(rollout) for rollout in rollouts]
        packed, *columns = (list(map(itemgetter(at), rows)) for at in range(len(cls._fields)))
        numbers = np.frombuffer(bytearray(b"".join(packed)), list(_CODES.items()))
        for name in "reward", "input_tokens", "output_tokens":
            numbers[name][np.abs(numbers[name]) > LARGEST_FIGURE] = nan
        return cls(numbers, *columns)

    def where(self, kept: Flags) -> "Batch":
        lists = (list(compress(column, kept)) for column in self[1:])
        return self if kept.all() else Batch._make((self.numbers[kept], *lists))


def _packed(r: Rollout) -> Packed:
    context = _shared_context(r.field, r.step, r.group, r.source, r.env, r.truth, r.draw, r.remarks)
    return pack_numbers(*structs.astuple(r)[_NUMBERS]), context, r.task, r.place, r.answer, r.components


def unpacked(row: Packed) -> Rollout:
    numbers, context, task, place, answer, components = row
    fields = structs.asdict(context) | dict(zip(_CODES, _LAYOUT.unpack(numbers), strict=True))
    return Rollout(task=task, place=place, answer=answer, components=components, **fields)


def component_columns(
    components: Sequence[Mapping[str, float] | None], known: Iterable[str] = ()
) -> dict[str, Floats]:
    """Make a column of each component, the `known` ones first. One past the limit shows that it was met."""
    names = dict.fromkeys([*known, *(name for scores in filter(None, components) for name in scores)])
    return {
        name: np.array([scores.get(name, nan) if scores else nan for scores in components])
        for name in list(names)[: MOST_COMPONENTS + 1]
    }


def evaluation_step(step: TaskId | None) -> str:
    return EVALUATION if step is None else f"{EVALUATION}-{step}"
