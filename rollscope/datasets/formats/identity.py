"""Settle what names a task where one row cannot tell, by looking at the rows around it."""

from collections import defaultdict
from collections.abc import Sequence

from google_crc32c import value as checksum

from rollscope.datasets.formats.batch import Rollout, TaskId
from rollscope.datasets.formats.prompts import prompt_id
from rollscope.datasets.read.store import row_at

_LATER_QUESTIONS = (
    "user messages after the first answer: grouped by what comes before it. "
    "If that is a worked example, name the question with --task-key, such as messages.-2."
)


class Identities:
    """Renames the tasks of rollouts that were named by their prompt. A choice, once made, holds."""

    def __init__(self) -> None:
        self._names_tasks: dict[str, bool] = {}
        self._given_turns: dict[TaskId | None, int] = {}
        self._few_shot_ids: dict[tuple[TaskId | None, tuple[int, ...]], TaskId | None] = {}

    def settle(self, path: str, rollouts: list[Rollout]) -> None:
        with_id, chats = defaultdict(list), defaultdict(list)
        for rollout in rollouts:
            if rollout.own_id:
                with_id[rollout.own_id[0]].append((rollout.step, rollout.own_id[1], rollout.task))
            if rollout.turns:
                chats[rollout.task].append(rollout.turns)
        for field in with_id.keys() - self._names_tasks.keys():
            if (verdict := _names_tasks(with_id[field])) is not None:
                self._names_tasks[field] = verdict
        for start, turns in chats.items():
            self._given_turns[start] = self._given_turns.get(start) or _given_turns(turns)
        for rollout in rollouts:
            if rollout.own_id and self._names_tasks.get(rollout.own_id[0], rollout.own_id[0] != "uid"):
                _name_by_id(rollout, *rollout.own_id)
            elif rollout.turns:
                self._name_by_question(path, rollout)

    def _name_by_question(self, path: str, rollout: Rollout) -> None:
        if not (given := self._given_turns[rollout.task]):
            rollout.remarks += (_LATER_QUESTIONS,)
            return
        if (key := (rollout.task, rollout.turns[:given])) not in self._few_shot_ids:
            messages = row_at(path, rollout.place)["messages"]
            self._few_shot_ids[key] = prompt_id(messages[: len(messages) - len(rollout.turns) + given])
        rollout.task = self._few_shot_ids[key]


def _name_by_id(rollout: Rollout, field: str, value: TaskId) -> None:
    if field == "uid":  # it is new at each step, so the prompt stays the task's lasting name
        rollout.draw = str(value)
    else:
        rollout.prompt_checksum = checksum(str(rollout.task).encode())
        rollout.field, rollout.task, rollout.truth, rollout.draw = field, value, None, None


def _names_tasks(rows: Sequence[tuple[TaskId | None, TaskId, TaskId | None]]) -> bool | None:
    """Say whether an id names tasks, given each row's step, id and prompt. None if the rows do not show."""
    ids = len({(step, value) for step, value, _ in rows})
    prompts, pairs = len({(step, prompt) for step, _, prompt in rows}), len(set(rows))
    if ids == len(rows):  # if the prompts repeat and it does not, it names rollouts
        return None if prompts == len(rows) else False
    # An id over several prompts that each come again and again names a set of tasks.
    return not (ids < pairs <= len(rows) / 2)


def _given_turns(chats: Sequence[tuple[int, ...]]) -> int:
    """Count the messages, from the first answer on, that belong to the prompts of chats with one start.

    Worked examples are the same in all of them up to the question, whereas sampled answers differ.
    """
    for at, messages in enumerate(zip(*chats, strict=False)):
        if len(set(messages)) > 1:
            return 0 if any(message % 2 for message in messages) else at + 1
    return 0
