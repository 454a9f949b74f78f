"""Turn a task file into the list of rollouts to collect."""

import hashlib
import json
from collections import Counter
from dataclasses import dataclass
from itertools import islice

from rollscope.core.errors import InputError
from rollscope.datasets.rows import Row, read_rows
from rollscope.datasets.sources import display_name

TASK_INDEX, ROLLOUT_INDEX, TASK_DIGEST = "_ng_task_index", "_ng_rollout_index", "_task_digest"
# A rollout file may serve as a task file. Its old results must not pass for new ones.
_RESULTS = {"response", "reward", "error", ROLLOUT_INDEX, TASK_DIGEST}


@dataclass(frozen=True, eq=False)
class Job:
    task: Row
    task_index: int
    rollout_index: int
    digest: str

    @property
    def key(self) -> tuple[int, int]:
        return self.task_index, self.rollout_index

    def indexes(self) -> Row:
        return {TASK_INDEX: self.task_index, ROLLOUT_INDEX: self.rollout_index}


def plan_jobs(path: str, *, num_repeats: int, limit: int | None) -> list[Job]:
    """A task's index is the one on its row, else its rank among distinct rows, as `profile` counts."""
    jobs: list[Job] = []
    ranks: dict[str, int] = {}
    first_seen: dict[int, tuple[str, int]] = {}
    planned: Counter[int] = Counter()
    for line, row in islice(read_rows(path), limit):
        place = f"{display_name(path)}:{line}"
        task = (
            {key: value for key, value in row.items() if key not in _RESULTS} if ROLLOUT_INDEX in row else row
        )
        digest = hashlib.sha256(json.dumps(task, sort_keys=True).encode()).hexdigest()[:12]
        rank = ranks.setdefault(digest, len(ranks))
        index = rank if task.get(TASK_INDEX) is None else _whole_number(task[TASK_INDEX], place)
        other_digest, other_line = first_seen.setdefault(index, (digest, line))
        if other_digest != digest:
            raise InputError(f"{place}: {TASK_INDEX} {index} belongs to another task, on line {other_line}")
        # A repeated row asks for more rollouts of the same task.
        jobs += [Job(task, index, planned[index] + repeat, digest) for repeat in range(num_repeats)]
        planned[index] += num_repeats
    if not jobs:
        raise InputError(f"{display_name(path)} has no tasks")
    return jobs


def _whole_number(value: object, place: str) -> int:
    text = str(value).strip().removesuffix(".0")
    if not text.isdecimal():
        raise InputError(f"{place}: {TASK_INDEX} must be a whole number, not {value!r:.40}")
    return int(text)
