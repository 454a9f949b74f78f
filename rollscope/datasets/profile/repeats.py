"""Notice a rollout that has been counted already."""

import numpy as np
from numpy.typing import NDArray

from rollscope.datasets.formats.batch import UNNUMBERED, Batch
from rollscope.datasets.profile.tally import Indices

_BLOCK = 32
_TAKEN, _IN_THIS_FILE = 1, 2  # the other bits of a slot are those of its line's checksum


class Repeats:
    """A slot of four bytes for each rollout index of each origin, in blocks.

    Within a file, an index is one rollout. Another file may be another run that counts from 0 again, so there
    the line must be the same too. A failed attempt has a slot of its own, and does not displace its retry.
    """

    def __init__(self) -> None:
        self._first_blocks, self._later_blocks = _Slots(), _Slots()
        self._block_numbers: dict[int, int] = {}

    def next_file(self) -> None:
        self._first_blocks.next_file()
        self._later_blocks.next_file()

    def find(self, origins: Indices, batch: Batch) -> NDArray[np.bool_]:
        """Take note of the rollouts, and say which of them were seen before."""
        repeated, checksums = np.zeros(len(origins), bool), batch.line_checksums % 2**32
        block, within = np.divmod(batch.attempts, _BLOCK)
        kind = np.where(batch.attempts == UNNUMBERED, -1, 2 * block + np.isnan(batch.values[:, 0]))
        if len(rows := np.flatnonzero(kind == 0)):  # nearly all, so these need no look-up
            repeated[rows] = self._first_blocks.take(origins[rows] * _BLOCK + within[rows], checksums[rows])
        if len(rows := np.flatnonzero(kind > 0)):
            numbers, keys = self._block_numbers, (kind[rows] << 32 | origins[rows]).tolist()
            blocks = np.array([numbers.setdefault(key, len(numbers)) for key in keys])
            repeated[rows] = self._later_blocks.take(blocks * _BLOCK + within[rows], checksums[rows])
        return repeated


class _Slots:
    def __init__(self) -> None:
        self._marks = np.zeros(0, np.uint32)

    def next_file(self) -> None:
        self._marks &= ~np.uint32(_IN_THIS_FILE)

    def take(self, slots: Indices, checksums: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Mark the slots, and say which held the same rollout."""
        if (missing := slots.max() + 1 - len(self._marks)) > 0:
            self._marks = np.pad(self._marks, (0, max(missing, len(self._marks) // 2)))
        held, marks = self._marks[slots], checksums | _TAKEN | _IN_THIS_FILE
        is_first = np.zeros(len(slots), bool)
        is_first[np.unique(slots, return_index=True)[1]] = True
        fresh = is_first & (held & _IN_THIS_FILE == 0)
        self._marks[slots[fresh]] = marks[fresh]
        return ~fresh | (held | _IN_THIS_FILE == marks)
