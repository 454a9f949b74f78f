"""Notice a rollout that has been counted already."""

from itertools import repeat

import numpy as np
from numpy.typing import NDArray

from rollscope.datasets.batch import UNNUMBERED, Batch
from rollscope.datasets.tally import Indices

_BLOCK = 32
_TAKEN, _IN_THIS_FILE = 1, 2  # the other bits of a slot are those of its line's checksum
_FLAGS = _TAKEN | _IN_THIS_FILE


class Repeats:
    """A slot of four bytes for each rollout index of each origin, in blocks.

    Within a file, an index is one rollout. Another file may be another run that counts from 0 again, so there
    the line must be the same too. A failed attempt has a slot of its own, and does not displace its retry.
    """

    def __init__(self) -> None:
        self._blocks: dict[int, int] = {}
        self._slots = np.zeros(0, np.uint32)

    def next_file(self) -> None:
        self._slots &= ~np.uint32(_IN_THIS_FILE)

    def find(self, origins: Indices, batch: Batch, eligible: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Take note of the eligible rollouts, and say which of them were seen before."""
        repeated = np.zeros(len(origins), bool)
        rows = np.flatnonzero(eligible & (batch.attempts != UNNUMBERED))
        if not len(rows):
            return repeated
        block, within = np.divmod(batch.attempts[rows], _BLOCK)
        unscored = np.isnan(batch.values[rows, 0])
        slots = self._block_numbers((2 * block + unscored) << 32 | origins[rows]) * _BLOCK + within
        held, marks = self._slots[slots], batch.line_checksums[rows] | _FLAGS
        is_first = np.zeros(len(rows), bool)
        is_first[np.unique(slots, return_index=True)[1]] = True
        repeated[rows] = ~is_first | (held & _IN_THIS_FILE > 0) | (held | _IN_THIS_FILE == marks)
        fresh = is_first & (held & _IN_THIS_FILE == 0)
        self._slots[slots[fresh]] = marks[fresh]
        return repeated

    def _block_numbers(self, keys: Indices) -> Indices:
        blocks = self._blocks
        numbers = np.fromiter(map(blocks.get, keys.tolist(), repeat(-1)), np.intp, len(keys))
        new = numbers < 0
        numbers[new] = [blocks.setdefault(key, len(blocks)) for key in keys[new].tolist()]
        if (missing := len(blocks) * _BLOCK - len(self._slots)) > 0:
            self._slots = np.pad(self._slots, (0, max(missing, len(self._slots) // 2)))
        return numbers
