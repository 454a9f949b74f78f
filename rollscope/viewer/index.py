"""A few numbers for each rollout. Transcripts are read from disk when a page shows them."""

import re
import threading
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np

from rollscope.core.errors import InputError
from rollscope.core.records import HISTOGRAM_BINS, Histogram, Table
from rollscope.datasets.aggregate import Aggregate, metrics_table
from rollscope.datasets.formats.batch import Batch
from rollscope.datasets.formats.conversation import Conversation, conversation_of
from rollscope.datasets.formats.payloads import Spelled
from rollscope.datasets.formats.reader import line_checksum, why_unscored
from rollscope.datasets.profile.grouping import REPEAT, Grouping, in_task_order
from rollscope.datasets.profile.schema import ProfileConfig
from rollscope.datasets.profile.summary import summarise
from rollscope.datasets.profile.tally import Floats, Indices
from rollscope.datasets.profile.verdicts import VERDICTS, passes
from rollscope.datasets.read.files import FileChangedError, display_name
from rollscope.datasets.read.rows import Row
from rollscope.datasets.read.store import RowStore, full_row

NO_TASK = "(none)"

_ADDRESS = re.compile(r"(?P<number>\d{1,15})(-(?P<line>[0-9a-f]{1,15})(\.(?P<trace>\d{1,6}))?)?", re.ASCII)
_ROWS_VERIFIED_AT_ONCE = 128


@dataclass(frozen=True)
class Snapshot:
    """The rollouts that `index` has read so far.

    `task`, `reward`, `outcome` and `cut_off` have an entry for each rollout. `labels`, `task_rank`,
    `task_mean` and `task_verdict` have one for each task, and a last for orphans, whose `task` is -1.
    """

    index: "Index"
    task: Indices
    reward: Floats
    outcome: np.ndarray
    cut_off: Indices
    labels: list[str]
    task_rank: Indices
    task_mean: Floats
    task_verdict: Indices
    summary: dict[str, Any]
    histogram: Histogram | None


class Index:
    """Rollouts by number.

    Attributes:
        is_stale: A line on disk is no longer the one whose reward was read.
    """

    def __init__(self, config: ProfileConfig) -> None:
        self.grouping = Grouping(config, with_checksums=True)
        self.rows = RowStore()
        self.is_stale = False
        self._aggregate = Aggregate()
        self._task, self._reward, self._cut_off = array("q"), array("d"), array("b")
        self._file, self._line, self._checksum, self._trace = array("i"), array("q"), array("q"), array("i")
        self._paths: list[str] = []
        self._lock = threading.Lock()
        self._snapshot: Snapshot | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def add(self, path: str, batch: Batch) -> None:
        with self._lock:
            tasks = self.grouping.add(path, batch)
            kept = tasks != REPEAT
            traces = [extra.trace if extra else 0 for extra in batch.extras] or [0] * len(tasks)
            if path not in self._paths[-1:]:
                self._paths.append(path)
            self._task.extend(tasks[kept].tolist())
            self._reward.extend(batch.values[kept, 0].tolist())
            self._cut_off.extend((batch.values[kept, 3] == 1).tolist())
            self._file.extend([len(self._paths) - 1] * int(kept.sum()))
            self._line.extend(batch.lines[kept].tolist())
            self._checksum.extend(batch.line_checksums[kept].tolist())
            self._trace.extend(compress(traces, kept))
            for place in compress(batch.places, kept):
                self.rows.keep(path, place)
            self._snapshot = None

    def problem(self, paths: Sequence[str]) -> str | None:
        """Say why no task has a scored rollout, if none has."""
        try:
            self.grouping.check_usable(paths)
        except InputError as error:
            return str(error)
        return None

    def address(self, rollout: int) -> str:
        """Name a rollout by its number, for people, and by a fingerprint that stays when rows move."""
        return f"{rollout + 1}-{self._checksum[rollout]:x}" + f".{self._trace[rollout]}" * bool(
            self._trace[rollout]
        )

    def find(self, address: str, among: int) -> int | None:
        """Find the rollout with this address among the first ones. A bare number is its place today."""
        if not (parts := _ADDRESS.fullmatch(address)):
            return None
        number = int(parts["number"]) - 1
        if not parts["line"]:
            return number if 0 <= number < among else None
        with self._lock:
            same_line = np.array(self._checksum[:among]) == int(parts["line"], 16)
            found = np.flatnonzero(same_line & (np.array(self._trace[:among]) == int(parts["trace"] or 0)))
        return int(found[np.abs(found - number).argmin()]) if len(found) else None

    def verify(self, rollouts: int) -> None:
        """Raise unless the first rollouts are on disk as they were read. A stamp samples only a few."""
        for first in range(0, rollouts, _ROWS_VERIFIED_AT_ONCE):
            for block, starts in self.rows.blocks(
                range(first, min(first + _ROWS_VERIFIED_AT_ONCE, rollouts))
            ):
                for rollout, start in starts.items():
                    self._checked(rollout, block[start : block.find(b"\n", start) + 1 or None])

    def row(self, rollout: int) -> Row:
        return full_row(self._text(rollout))

    def conversation(self, rollout: int, line: bytes | None = None) -> Conversation:
        return conversation_of(full_row(line or self._text(rollout), Spelled), self._trace[rollout])

    def why_unscored(self, rollout: int) -> str:
        return why_unscored(self._text(rollout), self.grouping.keys, self._trace[rollout])

    def source(self, rollout: int) -> str:
        return f"{display_name(self._paths[self._file[rollout]])}:{self._line[rollout]}"

    def has_transcripts(self) -> bool:
        return any(self.conversation(rollout).entries for rollout in range(min(len(self), 20)))

    def aggregate_next(self) -> bool:
        """Add one more row to the aggregate metrics, unless they cover all."""
        if is_behind := self._aggregate.rows < len(self):
            row = self.row(self._aggregate.rows)
            with self._lock:
                self._aggregate.add(row)
        return is_behind

    def aggregated_share(self) -> float:
        return self._aggregate.rows / max(len(self), 1)

    def metrics(self) -> Table:
        with self._lock:
            return metrics_table(self._aggregate.metrics())

    def snapshot(self) -> Snapshot:
        with self._lock:
            if self._snapshot is None:
                self._snapshot = self._take_snapshot()
            return self._snapshot

    def _text(self, rollout: int) -> bytes:
        return self._checked(rollout, self.rows.line(rollout))

    def _checked(self, rollout: int, line: bytes) -> bytes:
        if line_checksum(line) != self._checksum[rollout]:
            self.is_stale = True
            raise FileChangedError(display_name(self._paths[self._file[rollout]]))
        return line

    def _take_snapshot(self) -> Snapshot:
        grouping, tally, reward = self.grouping, self.grouping.by_task(), np.array(self._reward)
        tasks, threshold = grouping.tasks, grouping.rules.threshold
        verdicts = tally.verdicts(grouping.rules)
        judged = "scored" if threshold is None else np.where(passes(reward, threshold), "pass", "fail")
        return Snapshot(
            index=self,
            task=np.array(self._task),
            reward=reward,
            outcome=np.where(np.isnan(reward), "unscored", judged),
            cut_off=np.array(self._cut_off),
            labels=[*(str(task.label) for task in tasks), NO_TASK],
            task_rank=np.argsort([*in_task_order(tasks), len(tasks)]),
            task_mean=np.append(tally.mean(), np.nan),
            task_verdict=np.append(verdicts, VERDICTS.index("too_few")),
            summary=summarise(grouping, tally),
            histogram=_histogram(reward[~np.isnan(reward)]),
        )


def _histogram(rewards: Floats) -> Histogram | None:
    """Count the rewards against the very edges that a bar's link filters by."""
    if not len(rewards):
        return None
    edges = Histogram.between(float(rewards.min()), float(rewards.max()), [0] * HISTOGRAM_BINS).edges
    return Histogram(edges, tuple(np.histogram(rewards, edges)[0].tolist()))
