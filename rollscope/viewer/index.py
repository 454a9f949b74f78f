"""Keep a few numbers for each rollout. Transcripts are read from disk when a page shows them."""

import re
import threading
from collections.abc import Sequence

import numpy as np

from rollscope.core.records import HISTOGRAM_BINS, Histogram, Table
from rollscope.datasets.aggregate import Aggregate, metrics_table
from rollscope.datasets.config import ProfileConfig
from rollscope.datasets.formats.batch import Batch, Floats
from rollscope.datasets.formats.conversation import Conversation, conversation_of
from rollscope.datasets.formats.payloads import Spelled
from rollscope.datasets.formats.reader import line_checksum
from rollscope.datasets.profile.grouping import REPEAT, Grouping
from rollscope.datasets.profile.summary import summarise
from rollscope.datasets.profile.verdicts import VERDICTS, passes
from rollscope.datasets.read.files import FileChangedError
from rollscope.datasets.read.store import RowStore, full_row

NO_TASK = "(none)"

_ADDRESS = re.compile(r"(?P<number>\d{1,15})(-(?P<line>[0-9a-f]{1,15})(\.(?P<trace>\d{1,6}))?)?", re.ASCII)
_COLUMNS = {"reward": "f8", "line": "i8", "line_checksum": "i8", "trace": "i4", "cut_off": "f4"}
_ROWS_VERIFIED_AT_ONCE = 128


class Index:
    """Numbers the rollouts.

    Attributes:
        is_stale: A line on disk is no longer the one whose reward was read.
    """

    def __init__(self, config: ProfileConfig) -> None:
        self.grouping, self.rows, self.is_stale = Grouping(config), RowStore(), False
        self._table = np.zeros(0, [("task", "i8"), *_COLUMNS.items()])
        self._aggregate, self._lock = Aggregate(), threading.Lock()
        self._snapshot: Snapshot | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def add(self, path: str, batch: Batch) -> None:
        with self._lock:
            tasks = self.grouping.add(path, batch)
            batch, tasks = batch.where(tasks != REPEAT), tasks[tasks != REPEAT]
            if (end := len(self) + len(tasks)) > len(self._table):
                self._table = np.resize(self._table, end + end // 2)
            added = self._table[len(self) : end]
            added["task"], added[list(_COLUMNS)] = tasks, batch.numbers[list(_COLUMNS)]
            for place in batch.places:
                self.rows.keep(path, place)
            self._snapshot = None

    def lines(self, rollouts: Sequence[int]) -> list[bytes]:
        """Read these rollouts' lines. Raises `FileChangedError` unless they are as they were."""
        for rollout, line in zip(rollouts, lines := self.rows.lines(rollouts), strict=True):
            if line_checksum(line) != self._table["line_checksum"][rollout]:
                self.is_stale = True
                raise FileChangedError(self.rows.file_name(rollout))
        return lines

    def verify(self, rollouts: int) -> None:
        """Raise unless the first rollouts are on disk as they were read. A stamp samples only a few."""
        for first in range(0, rollouts, _ROWS_VERIFIED_AT_ONCE):
            self.lines(range(first, min(first + _ROWS_VERIFIED_AT_ONCE, rollouts)))

    def conversation(self, rollout: int, line: bytes | None = None) -> Conversation:
        row = full_row(line or self.lines([rollout])[0], Spelled)
        return conversation_of(row, self._table["trace"].item(rollout))

    def aggregate_next(self) -> bool:
        """Add one more row to the aggregate metrics, unless they cover all."""
        if is_behind := self._aggregate.rows < len(self):
            row = full_row(self.lines([self._aggregate.rows])[0])
            with self._lock:
                self._aggregate.add(row)
        return is_behind

    def aggregated_share(self) -> float:
        return self._aggregate.rows / max(len(self), 1)

    def metrics(self) -> Table:
        with self._lock:
            return metrics_table(self._aggregate.metrics())

    def snapshot(self) -> "Snapshot":
        with self._lock:
            self._snapshot = self._snapshot or Snapshot(self, self._table[: len(self)])
            return self._snapshot


class Snapshot:
    """Holds the rollouts that an index has read so far.

    `table`, `task`, `reward` and `outcome` have an entry for each rollout. `labels`, `task_rank`, `task_mean`
    and `task_verdict` have one for each task, and a last for orphans, whose `task` is -1.
    """

    def __init__(self, index: Index, table: np.ndarray) -> None:
        grouping, tally = index.grouping, index.grouping.by_task()
        self.index, self.table, self.task, self.reward = index, table, table["task"], table["reward"]
        threshold, is_scored = grouping.rules.threshold, ~np.isnan(self.reward)
        judged = "scored" if threshold is None else np.where(passes(self.reward, threshold), "pass", "fail")
        self.outcome = np.where(is_scored, judged, "unscored")
        self.labels = [*(str(task.label) for task in grouping.tasks), NO_TASK]
        self.task_rank = np.argsort(np.append(grouping.order(), len(tally)))
        self.task_mean = np.append(tally.mean(), np.nan)
        self.task_verdict = np.append(tally.verdicts(grouping.rules), VERDICTS.index("too_few"))
        self.summary = summarise(grouping, tally)
        self.summary["rollout_reward"] = float(self.reward[is_scored].mean()) if is_scored.any() else None
        self.histogram = _histogram(self.reward[is_scored]) if is_scored.any() else None

    def address(self, rollout: int) -> str:
        """Name a rollout by its number, for people, and by a fingerprint that stays when rows move."""
        checksum, trace = self.table["line_checksum"][rollout], self.table["trace"][rollout]
        return f"{rollout + 1}-{checksum:x}.{trace}".removesuffix(".0")

    def find(self, address: str) -> int | None:
        """Find the rollout with this address. A bare number is its place today."""
        if not (parts := _ADDRESS.fullmatch(address)):
            return None
        number = int(parts["number"]) - 1
        if not parts["line"]:
            return number if 0 <= number < len(self.table) else None
        same_line = self.table["line_checksum"] == int(parts["line"], 16)
        found = np.flatnonzero(same_line & (self.table["trace"] == int(parts["trace"] or 0)))
        return int(found[np.abs(found - number).argmin()]) if len(found) else None


def _histogram(rewards: Floats) -> Histogram:
    """Count the rewards against the very edges that a bar's link filters by."""
    edges = Histogram.between(float(rewards.min()), float(rewards.max()), [0] * HISTOGRAM_BINS).edges
    return Histogram(edges, tuple(np.histogram(rewards, edges)[0].tolist()))
