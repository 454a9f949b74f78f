"""Read verl's `<step>.jsonl`: `input`, `output`, `gts`, `score`, and what the reward function returned."""

import re
from contextlib import suppress
from functools import lru_cache
from math import isclose
from operator import attrgetter

import msgspec

from rollscope.datasets.formats.batch import Context, Rollout, TaskId
from rollscope.datasets.formats.values import as_id, as_label, as_reward, numbers_in, short_columns
from rollscope.datasets.read.rows import Json, Row

FIELDS = ("score", "pred", "uid", "data_source")
RAW_FIELDS = ("input", "output", "gts")

_UID = re.compile(r"(?P<rollout>(?P<draw>.+)_\d+)_(?P<part>\d{1,9})", re.ASCII)
_NOT_COMPONENTS = {*FIELDS, *RAW_FIELDS, "reward", "request_id"}
_part = attrgetter("piece")


def read(row: Row, line: bytes, rollout: Rollout) -> None:
    if "pred" in row:
        rollout.answer = "" if row["pred"] in (None, "[INVALID]") else row["pred"]
    # In other rows, `score`, `gts` and `uid` belong to the environment and may mean anything.
    if (
        "input" not in row
        or row.get("response") is not None
        or row.get("responses_create_params") is not None
    ):
        return
    rollout.truth = _truth(bytes(row.get("gts", b"null")))
    rollout.env = None if row.get("data_source") is None else as_label(row["data_source"])
    columns = short_columns(line, _NOT_COMPONENTS) if "gts" in row or "output" in row else {}
    for name, value in columns.items():
        if isinstance(value, str):  # verl writes NumPy's scalars with `str`
            with suppress(ValueError):
                columns[name] = float(value)
    rollout.components = numbers_in(columns)
    if "reward" not in row:
        rollout.stated_reward = _reward(row, columns)
    if "uid" in row and (uid := _UID.fullmatch(str(row["uid"]))):
        rollout.piece, rollout.draw = (f"{rollout.step}/{uid['rollout']}", int(uid["part"])), uid["draw"]


def _reward(row: Row, columns: Row) -> Json:
    """Add DAPO's length penalty to the score, unless it is in there already.

    A reward function that returns a dict replaces the total in `score` by its own, which lacks the penalty.
    One that returns a number leaves the total alone, and that number goes to `acc`.
    """
    if not isinstance(penalty := columns.get("overlong_reward"), (int, float)):
        return row.get("score")
    score, acc = as_reward(row.get("score")), columns.get("acc", "")
    has_it = "pred" not in row and type(acc) in (int, float) and isclose(score, acc + penalty, abs_tol=1e-6)
    return score if has_it else score + penalty


@lru_cache(maxsize=256)
def _truth(text: bytes) -> TaskId | None:
    return as_id(msgspec.json.decode(text), "gts")


def without_pieces(rollouts: list[Rollout], pieces: dict[str, tuple[Rollout, Rollout]]) -> list[Rollout]:
    """Move the rows that are part of a rollout to `pieces`, which keeps the first and the last of each."""
    for rollout in rollouts:
        if rollout.piece:
            name, _ = rollout.piece
            first, last = pieces.get(name) or (rollout, rollout)
            pieces[name] = min(first, rollout, key=_part), max(rollout, last, key=_part)
    return [rollout for rollout in rollouts if not rollout.piece]


def joined(first: Rollout, last: Rollout) -> Rollout:
    """Make one rollout of the task in its first row and the outcome in its last."""
    for name in ("task", *Context.__struct_fields__) if first is not last else ():
        setattr(last, name, getattr(first, name))
    return last
