"""An index of the rollouts in some files, built in the background so that the first page need not wait."""

import threading
from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollscope.core.errors import InputError
from rollscope.core.records import Histogram, Table
from rollscope.datasets.aggregate import Aggregate, metrics_table
from rollscope.datasets.conversation import conversation_of
from rollscope.datasets.grouping import Grouping, in_task_order
from rollscope.datasets.scan import scan
from rollscope.datasets.schema import ProfileConfig
from rollscope.datasets.sources import StrPath, as_paths, display_name, total_bytes
from rollscope.datasets.store import RowStore
from rollscope.datasets.summary import summarise
from rollscope.datasets.tally import Floats, Indices
from rollscope.datasets.verdicts import VERDICTS, judge

NO_TASK = "(none)"

_SMALL_BYTES = 2**22
_HEAD_START_SECONDS = 1.0


@dataclass(frozen=True)
class Snapshot:
    """The rollouts read so far.

    `task`, `reward` and `cut_off` have an entry for each rollout. `labels`, `task_rank`, `task_mean` and
    `task_verdict` have one for each task and a last one for orphans, whose `task` is -1.
    """

    task: Indices
    reward: Floats
    cut_off: Indices
    labels: list[str]
    task_rank: Indices
    task_mean: Floats
    task_verdict: Indices
    summary: dict[str, Any]
    histogram: Histogram | None


class Catalog:
    """Holds a few numbers for each rollout. Transcripts are read from disk when a page shows them.

    Attributes:
        problem: What went wrong while reading, if anything.
    """

    def __init__(self, paths: Iterable[StrPath], config: ProfileConfig) -> None:
        self._paths = as_paths(paths)
        self.names = [display_name(path) for path in self._paths]
        self.rows = RowStore()
        self.indexed, self.finished = threading.Event(), threading.Event()
        self.problem: str | None = None
        self._unreadable = False
        self._grouping = Grouping(config)
        self._aggregate = Aggregate()
        self._task, self._reward, self._cut_off = array("q"), array("d"), array("b")
        self._file, self._line = array("i"), array("q")
        self._bytes_read, self._bytes = 0, total_bytes(self._paths)
        self._lock = threading.Lock()
        self._snapshot: Snapshot | None = None
        threading.Thread(target=self._read, name="rollscope-catalog", daemon=True).start()

    def wait_briefly(self) -> None:
        """Let a small file be read whole, so that a wrong one is refused at once, and a large one begin."""
        is_small = self._bytes is not None and self._bytes < _SMALL_BYTES
        self.indexed.wait(None if is_small or self._grouping.config.strict else _HEAD_START_SECONDS)

    def check(self) -> None:
        """Raise if reading has failed or found nothing to show. Unscored transcripts are worth showing."""
        if self.problem and (self._unreadable or not self._has_transcripts()):
            raise InputError(self.problem)

    def progress(self) -> str | None:
        if self.finished.is_set():
            return None
        if self.indexed.is_set():
            return f"Aggregate metrics cover {self._aggregate.rows / len(self.rows):.0%} of the rows so far."
        read = f"{self._bytes_read / self._bytes:.0%}" if self._bytes else f"{self._bytes_read / 1e6:,.0f} MB"
        return f"Read {read} so far. Figures and the list cover that part."

    def metrics(self) -> Table:
        with self._lock:
            return metrics_table(self._aggregate.metrics())

    def source(self, rollout: int) -> str:
        return f"{self.names[self._file[rollout]]}:{self._line[rollout]}"

    def snapshot(self) -> Snapshot:
        with self._lock:
            if self._snapshot is None:
                self._snapshot = self._take_snapshot()
            return self._snapshot

    def _take_snapshot(self) -> Snapshot:
        grouping, tally = self._grouping, self._grouping.by_task()
        tasks = grouping.tasks()
        verdicts = judge(tally["scored"], tally["min"], tally["max"], grouping.threshold)
        return Snapshot(
            task=np.array(self._task),
            reward=np.array(self._reward),
            cut_off=np.array(self._cut_off),
            labels=[*(str(task.label) for task in tasks), NO_TASK],
            task_rank=np.argsort([*in_task_order(tasks), len(tasks)]),
            task_mean=np.append(tally.mean(), np.nan),
            task_verdict=np.append(verdicts, VERDICTS.index("too_few")),
            summary=summarise(grouping, tally),
            histogram=grouping.rewards.histogram(),
        )

    def _has_transcripts(self) -> bool:
        return any(conversation_of(self.rows.row(n)).entries for n in range(min(len(self.rows), 20)))

    def _read(self) -> None:
        try:
            self._index()
            try:
                self._grouping.check_usable(self._paths)
            except InputError as error:
                self.problem = str(error)
            if self.rows:
                self.indexed.set()
            for number in range(len(self.rows)):
                row = self.rows.row(number)
                with self._lock:
                    self._aggregate.add(row)
        except (InputError, OSError) as error:
            self._unreadable, self.problem = True, str(error)
        finally:
            self.finished.set()
            self.indexed.set()

    def _index(self) -> None:
        def advance(size: int) -> None:
            self._bytes_read += size

        grouping = self._grouping
        for path, batch in scan(self._paths, grouping.keys, grouping.bad_lines, workers=1, progress=advance):
            with self._lock:
                self._task.extend(grouping.add(path, batch).tolist())
                self._reward.extend(batch.values[:, 0].tolist())
                self._cut_off.extend(batch.values[:, 3].astype(int).tolist())
                self._file.extend([self._paths.index(path)] * len(batch.places))
                self._line.extend(batch.lines.tolist())
                for place in batch.places:
                    self.rows.keep(path, place)
                self._snapshot = None
