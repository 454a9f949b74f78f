"""verl's `<step>.jsonl`: `input`, `output`, `gts`, `score`, and whatever the reward function returned."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from math import isclose

import msgspec
from msgspec import UNSET

from rollscope.datasets.formats.batch import Batch, Sample, TaskId
from rollscope.datasets.formats.fields import Fields, Reading
from rollscope.datasets.formats.values import as_id, as_label, as_reward, numbers_in, short_columns
from rollscope.datasets.read.rows import Row

_UID = re.compile(r"(?P<rollout>(?P<draw>.+)_\d+)_(?P<part>\d{1,9})", re.ASCII)
_NOT_COMPONENTS = ("input", "output", "gts", "pred", "score", "reward", "uid", "request_id", "data_source")
_NO_ANSWER = "[INVALID]"


def read(row: Fields, line: bytes, reading: Reading) -> None:
    reading.answer = None if row.pred == _NO_ANSWER else row.pred
    # In other rows, `score`, `gts` and `uid` belong to the environment and may mean anything.
    if row.response or row.responses_create_params is not None or not row.input:
        return
    reading.truth = _truth(bytes(row.gts))
    reading.env = None if row.data_source is None else as_label(row.data_source)
    columns = short_columns(line, _NOT_COMPONENTS) if row.gts or row.output else {}
    for name, value in columns.items():
        if isinstance(value, str):  # verl writes NumPy's scalars with `str`
            with suppress(ValueError):
                columns[name] = float(value)
    reading.components = numbers_in(columns)
    if row.reward is UNSET:
        reading.reward = _reward(row, columns)
    if uid := row.uid is not None and _UID.fullmatch(str(row.uid)):
        reading.piece = f"{as_id(row.step, 'step')}/{uid['rollout']}", int(uid["part"])
        reading.draw = uid["draw"]


def _reward(row: Fields, columns: Row) -> float:
    """Add DAPO's length penalty to the score, unless it is in there already.

    A reward function that returns a dict replaces the total in `score` by its own, which lacks the penalty.
    One that returns a number leaves the total alone, and that number goes to `acc`.
    """
    score, penalty, acc = as_reward(row.score), columns.get("overlong_reward"), columns.get("acc", "")
    if penalty is None or isinstance(penalty, str | list | dict):
        return score
    has_it = row.pred is UNSET and type(acc) in (int, float) and isclose(score, acc + penalty, abs_tol=1e-6)
    return score if has_it else score + penalty


@lru_cache(maxsize=256)
def _truth(text: bytes) -> TaskId | None:
    return as_id(msgspec.json.decode(text), "gts") if text else None


class Pieces:
    """Joins the rows of each rollout that has several: the first has its prompt, and the last its outcome."""

    def __init__(self) -> None:
        self._first: dict[str, tuple[int, Sample]] = {}
        self._last: dict[str, tuple[int, Sample]] = {}

    @property
    def rollouts(self) -> set[str]:
        return set(self._first)

    def take_from(self, batch: Batch) -> Batch:
        """Hold back the rows that are part of a rollout, and return the rest."""
        if not any(extra and extra.piece for extra in batch.extras):
            return batch
        return Batch.of_samples(self._whole(batch))

    def joined(self) -> Batch:
        return Batch.of_samples(
            self._last[rollout][1]._replace(context=first.context, task=first.task)
            for rollout, (_, first) in self._first.items()
        )

    def _whole(self, batch: Batch) -> Iterator[Sample]:
        for sample in batch.samples():
            if not (sample.extra and sample.extra.piece):
                yield sample
                continue
            rollout, part = sample.extra.piece
            if rollout not in self._first or part < self._first[rollout][0]:
                self._first[rollout] = (part, sample)
            if rollout not in self._last or part >= self._last[rollout][0]:
                self._last[rollout] = (part, sample)
