"""Number the sets of rollouts that are surely of one task, and notice rollouts that come twice."""

from array import array
from collections import defaultdict

import numpy as np
from msgspec import Struct, structs

from rollscope.datasets.formats.batch import UNNUMBERED, Batch, Context, Flags, Indices, TaskId
from rollscope.datasets.formats.prompts import prompt_id, prompt_of
from rollscope.datasets.read.lines import Place
from rollscope.datasets.read.rows import Json
from rollscope.datasets.read.store import RowStore, row_at

_PROMPTS_CHECKED = 20
_BLOCK = 32
_TAKEN, _IN_THIS_FILE = 1, 2  # the other bits of a slot are those of its line's checksum


class Origin(Struct, frozen=True, gc=False):
    """Stands for rollouts of one context and id. `checksum` is that of their first prompt in their file."""

    context: Context
    id: TaskId | None
    checksum: int


class Origins(list[Origin]):
    """Lists the origins in the order in which they were met.

    Attributes:
        first_rollouts: The first rollout of each.
        reworded: The id of a task whose rollouts, in one file, have different prompts, if one was noticed.
    """

    def __init__(self) -> None:
        self.first_rollouts = RowStore()
        self.reworded: TaskId | None = None
        self._path, self._prompts_to_check = "", _PROMPTS_CHECKED
        self._numbers: dict[Origin, int] = {}
        self._checksums = array("q")
        self._in_this_file: dict[Context, dict[TaskId | None, int]] = defaultdict(dict)
        self._leaders: dict[tuple[Context, TaskId | None], int] = {}
        # Each origin has blocks of slots, with four bytes for each rollout index.
        self._blocks: dict[int, int] = {}
        self._slots = np.zeros(0, np.uint32)

    def next_file(self, path: str = "") -> None:
        """Forget the ids and rollout indexes met so far, which hold only within their file."""
        self._path, self._in_this_file, self._leaders = path, defaultdict(dict), {}
        self._slots &= ~np.uint32(_IN_THIS_FILE)

    def add(self, path: str, batch: Batch) -> tuple[Indices, Flags]:
        """Give the number of each rollout's origin, and say whether it has been counted already."""
        if path != self._path:
            self.next_file(path)
        checksums = batch.numbers["prompt_checksum"]
        known = list(map(self._in_this_file.__getitem__, batch.contexts))
        found = list(map(dict.get, known, batch.tasks))
        for at in [at for at, number in enumerate(found) if number is None]:
            if (task := batch.tasks[at]) not in known[at]:
                origin = Origin(batch.contexts[at], task, checksums.item(at))
                known[at][task] = self._number(origin, batch.places[at])
            found[at] = known[at][task]
        numbers = np.array(found, np.intp)
        repeated = self._find_repeats(numbers, batch)
        # Another checksum may be only another spelling, so a few such prompts are read in full.
        unlike = np.frombuffer(self._checksums, np.int64)[numbers] != checksums
        suspects = np.flatnonzero(unlike)[: self._prompts_to_check].tolist()
        self._prompts_to_check -= len(suspects)
        if any(self._has_other_prompt(numbers[at], batch.places[at]) for at in suspects):
            self._prompts_to_check = 0
        for at in np.flatnonzero(unlike & repeated).tolist():
            repeated[at] = not self._has_other_prompt(numbers[at], batch.places[at])
        return numbers, repeated

    def leader(self, number: int) -> int:
        """Find the first origin in this file that differs from this one only in its group."""
        origin = self[number]
        return self._leaders.setdefault((structs.replace(origin.context, group=None), origin.id), number)

    def prompt(self, number: int) -> Json:
        return prompt_of(self.first_rollouts.row(number))

    def _number(self, origin: Origin, place: Place) -> int:
        if (number := self._numbers.setdefault(origin, len(self))) == len(self):
            self.append(origin)
            self._checksums.append(origin.checksum)
            self.first_rollouts.keep(self._path, place)
        return number

    def _has_other_prompt(self, number: int, place: Place) -> bool:
        prompt = prompt_id(prompt_of(row_at(self._path, place)))
        if differs := prompt is not None and prompt_id(self.prompt(number)) not in (None, prompt):
            self.reworded = self[number].id
        return differs

    def _find_repeats(self, numbers: Indices, batch: Batch) -> Flags:
        """Mark the slot of each rollout that has an index, and say which slots held the same rollout.

        Within a file, an index is one rollout. Another file may be another run that counts from 0 again, so
        there the line must be the same too. A failed attempt has its own slot, so its retry still counts.
        """
        is_numbered, repeated = batch.numbers["attempt"] != UNNUMBERED, np.zeros(len(numbers), bool)
        rollouts, blocks = batch.where(is_numbered).numbers, self._blocks
        block, within = np.divmod(rollouts["attempt"], _BLOCK)
        keys = (2 * block + np.isnan(rollouts["reward"])) << 32 | numbers[is_numbered]
        starts = _BLOCK * np.array([blocks.setdefault(key, len(blocks)) for key in keys.tolist()], np.intp)
        slots = starts + within
        if (missing := len(blocks) * _BLOCK - len(self._slots)) > 0:
            self._slots = np.pad(self._slots, (0, max(missing, len(self._slots) // 2)))
        held, marks = self._slots[slots], rollouts["line_checksum"] % 2**32 | _TAKEN | _IN_THIS_FILE
        is_first = np.zeros(len(slots), bool)
        is_first[np.unique(slots, return_index=True)[1]] = True
        fresh = is_first & (held & _IN_THIS_FILE == 0)
        self._slots[slots[fresh]] = marks[fresh]
        repeated[is_numbered] = ~fresh | (held | _IN_THIS_FILE == marks)
        return repeated
