"""Turn a task file into the rollouts to collect, and tell a rollout that failed from one that scored 0."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from rollscope.core.errors import InputError
from rollscope.datasets.formats.batch import TaskId
from rollscope.datasets.formats.values import NG_INDEX, as_id
from rollscope.datasets.read.files import display_name
from rollscope.datasets.read.lines import RowError, lines_in
from rollscope.datasets.read.rows import Row, parse_row, strip_line

ROLLOUT_INDEX, TASK_DIGEST, CONFIGURED_MODEL = "_ng_rollout_index", "_task_digest", "_configured_model"
_CLASS, NO_PERSIST, _TERMINAL = _FLAGS = "_ng_failure_class", "_ng_no_persist", "_ng_failure_terminal"
# A rollout file may serve as a task file. Its old results must not pass for new ones.
_RESULTS = {"response", "reward", "error", ROLLOUT_INDEX, TASK_DIGEST, CONFIGURED_MODEL}


@dataclass(frozen=True, eq=False)
class Job:
    task: Row
    task_index: TaskId
    rollout_index: int
    digest: str

    @property
    def key(self) -> tuple[TaskId, int]:
        return self.task_index, self.rollout_index

    @property
    def indexes(self) -> Row:
        return {NG_INDEX: self.task_index, ROLLOUT_INDEX: self.rollout_index}


def plan_jobs(path: str, *, num_repeats: int, limit: int | None) -> list[Job]:
    jobs: list[Job] = []
    first_seen: dict[TaskId, tuple[str, int]] = {}
    planned: Counter[TaskId] = Counter()
    for line, index, task in islice(_indexed_rows(path), limit):
        if ROLLOUT_INDEX in task:
            task = {key: value for key, value in task.items() if key not in _RESULTS}
        digest = hashlib.sha256(json.dumps(task, sort_keys=True).encode()).hexdigest()[:12]
        other_digest, other_line = first_seen.setdefault(index, (digest, line))
        if other_digest != digest:
            place = f"{display_name(path)}:{line}"
            raise InputError(f"{place}: {NG_INDEX} {index} belongs to another task, on line {other_line}")
        # After the digest, which stored files hold as it was taken with these flags.
        task = {key: value for key, value in task.items() if key not in _FLAGS}
        # A repeated row asks for more rollouts of the same task.
        jobs += [Job(task, index, planned[index] + repeat, digest) for repeat in range(num_repeats)]
        planned[index] += num_repeats
    if not jobs:
        raise InputError(f"{display_name(path)} has no tasks")
    return jobs


def agent_named_in(row: Row) -> str | None:
    reference = row.get("agent_ref")
    return str(reference["name"]) if isinstance(reference, dict) and reference.get("name") else None


def cause_of_failure(answer: Row, task: Row) -> str | None:
    """Say why a rollout failed, even if its reward is 0. A task's own `error` column is no failure."""
    error = answer.get("error") if answer.get("error") != task.get("error") else None
    if not (answer.get(_CLASS) or answer.get(NO_PERSIST)):
        return str(error) if error else None
    causes = answer.get(_CLASS), error, answer.get("_ng_failure_judge_error"), answer.get("error_message")
    return ": ".join(str(cause) for cause in causes if cause) or f"the agent set {NO_PERSIST}"


def has_failed(row: Row) -> bool:
    """Say whether a stored rollout has one of NeMo Gym's flags of failure, or an error and no reward."""
    return bool(row.get(_CLASS) or row.get(NO_PERSIST) or (row.get("reward") is None and row.get("error")))


def is_final(row: Row) -> bool:
    """Say whether a failure is one that the agent says never to try again."""
    return bool(row.get(_TERMINAL) and not row.get(NO_PERSIST))


def _indexed_rows(path: str) -> Iterator[tuple[int, TaskId, Row]]:
    """Give each task its index: the one on its row, or else its rank among distinct lines."""
    ranks: dict[bytes, int] = {}
    for number, _, line in lines_in(path):
        try:
            if (row := parse_row(line)) is not None:
                rank = ranks.setdefault(hashlib.sha256(strip_line(line)).digest(), len(ranks))
                own_index = as_id(row.get(NG_INDEX), NG_INDEX)
                yield number, rank if own_index is None else own_index, row
        except RowError as error:
            raise InputError(f"{display_name(path)}:{number}: {error}") from None
