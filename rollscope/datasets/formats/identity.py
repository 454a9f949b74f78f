"""Settle what names a task where one row cannot tell, by looking at the rows around it."""

from collections import defaultdict
from collections.abc import Sequence

from google_crc32c import value as checksum

from rollscope.datasets.formats.batch import Batch, Extra, Sample, TaskId
from rollscope.datasets.formats.prompts import prompt_id
from rollscope.datasets.read.store import full_row, line_at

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

    def settle(self, path: str, batch: Batch) -> Batch:
        if not any(extra and (extra.own_id or extra.turns) for extra in batch.extras):
            return batch
        with_id, chats = defaultdict(list), defaultdict(list)
        for sample in (samples := list(batch.samples())):
            if sample.extra and sample.extra.own_id:
                field, value = sample.extra.own_id
                with_id[field].append((sample.context.step, value, sample.task))
            if sample.extra and sample.extra.turns:
                chats[sample.task].append(sample.extra.turns)
        for field in with_id.keys() - self._names_tasks.keys():
            if (verdict := _names_tasks(with_id[field])) is not None:
                self._names_tasks[field] = verdict
        for start, turns in chats.items():
            self._given_turns[start] = self._given_turns.get(start) or _given_turns(turns)
        return Batch.of_samples(self._renamed(path, sample, sample.extra or Extra()) for sample in samples)

    def _renamed(self, path: str, sample: Sample, extra: Extra) -> Sample:
        context = sample.context
        if extra.own_id and self._names_tasks.get(extra.own_id[0], extra.own_id[0] != "uid"):
            field, value = extra.own_id
            if field == "uid":  # it is new at each step, so the prompt stays the task's lasting name
                return sample._replace(context=context._replace(draw=str(value)))
            context = context._replace(field=field, truth=None, draw=None)
            asked = checksum(str(sample.task).encode())
            return sample._replace(context=context, task=value, prompt_checksum=asked)
        if not extra.turns:
            return sample
        if not (given := self._given_turns[sample.task]):
            return sample._replace(context=context._replace(remarks=(*context.remarks, _LATER_QUESTIONS)))
        if (key := (sample.task, extra.turns[:given])) not in self._few_shot_ids:
            row = full_row(line_at(path, sample.place))
            start = len(row["messages"]) - len(extra.turns)
            self._few_shot_ids[key] = prompt_id(row["messages"][: start + given])
        return sample._replace(task=self._few_shot_ids[key])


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
