"""Read ids, rewards, flags and counts, however a file spells them."""

import json
import math
import re
from collections.abc import Container, Iterable

import msgspec
from msgspec import Raw

from rollscope.datasets.formats.batch import LARGEST_FIGURE, MOST_ATTEMPTS, UNNUMBERED, TaskId
from rollscope.datasets.formats.prompts import prompt_id
from rollscope.datasets.read.lines import RowError
from rollscope.datasets.read.rows import Json, Row

INDEXES = NG_INDEX, OLD_INDEX, EXAMPLE_ID = "_ng_task_index", "_task_index", "example_id"
PROMPT = "prompt"
SPARE_IDS = ("task_idx", "task_id", "problem_id")
"""Fields that may name the task of a row without an index."""

_NOTHING = frozenset({"", "null", "none", "nan", "n/a", "na"})
_BOOLEANS = {"true": 1.0, "false": 0.0}
_INTEGER = re.compile(r"(0|-?[1-9]\d{0,30})(\.0+)?", re.ASCII)
_TOKEN_LIMITS = ("length", "max_tokens", "max_output_tokens")
_BOOKKEEPING = frozenset({"step", "advantage", "is_truncated", *INDEXES, *SPARE_IDS})
_LONGEST_NUMBER = 40
_decode_columns = msgspec.json.Decoder(dict[str, Raw]).decode


def as_id(value: Json, name: str) -> TaskId | None:
    """Give 12, 12.0 and "12" one spelling, since tools that rewrite a file change between them."""
    if value is None or type(value) is int:
        return value
    if name in INDEXES and isinstance(value, bool | list | dict):
        raise RowError(f"{name} is {as_label(value)[:40]}, which is not an index")
    if isinstance(value, list | dict):
        return prompt_id(value) or None
    text = as_label(value).strip()
    if whole := _INTEGER.fullmatch(text):
        return int(whole[1])
    if len(text) > 200:  # an id is held in memory and shown in tables
        return prompt_id(text)
    return None if text in ("", "NaN") else text


def as_step(value: Json) -> TaskId | None:
    return None if isinstance(value, (list, dict)) else as_id(value, "step")


def as_attempt(index: Json, by_older_name: Json = None) -> int:
    """Read a rollout's index. Anything but a count below `MOST_ATTEMPTS` gives `UNNUMBERED`."""
    if (attempt := as_id(index, "the rollout index")) is None:
        attempt = as_id(by_older_name, "the rollout index")
    return attempt if type(attempt) is int and 0 <= attempt < MOST_ATTEMPTS else UNNUMBERED


def as_label(value: Json) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, sort_keys=True)


def as_reward(value: Json) -> float:
    if type(value) is float:
        return value
    text = value.strip().lower() if isinstance(value, str) else None
    if value is None or text in _NOTHING:
        return math.nan
    try:
        return _BOOLEANS[text] if text in _BOOLEANS else float(value)  # type: ignore[arg-type]
    except OverflowError:
        return math.nan
    except (TypeError, ValueError):
        hint = "; name the number in it with --reward-key" if isinstance(value, dict | list) else ""
        raise RowError(f"the reward is {json.dumps(value)[:60]}, not a number{hint}") from None


def is_set(flag: Json) -> bool:
    if isinstance(flag, str):
        return flag.strip().lower() not in {*_NOTHING, "false", "0", "no"}
    return bool(flag)


def as_count(count: Json, by_older_name: Json = None) -> float:
    try:
        return float(by_older_name if count is None else count)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        return math.nan


def as_cut_off(finish_reason: Json) -> float:
    """Return 1 for an answer that hit the token limit, 0 for another, and NaN where no reason is given."""
    if not isinstance(finish_reason, str) or finish_reason.strip().lower() in _NOTHING:
        return math.nan
    return float(finish_reason.strip().lower() in _TOKEN_LIMITS)


def as_answer(value: Json) -> TaskId:
    answer = as_id(value, "the answer")
    return "" if answer is None else answer


def numbers_in(fields: Json) -> dict[str, float]:
    """Pick an object's finite numbers and its booleans, which may be spelled as text."""
    return {
        name: float(number)
        for name, value in (fields.items() if isinstance(fields, dict) else ())
        for number in [_BOOLEANS.get(value.lower()) if isinstance(value, str) else value]
        if isinstance(number, (int, float)) and abs(number) <= LARGEST_FIGURE
    }


def columns_named(line: bytes, names: Iterable[str]) -> Row:
    """Parse only these top-level values. With a `TypedDict`, msgspec would miss names beyond ASCII."""
    columns = _decode_columns(line)
    return {name: msgspec.json.decode(columns[name]) for name in names if name in columns}


def short_columns(line: bytes, left_out: Container[str]) -> Row:
    """Parse the top-level values that may be numbers, which is where verl and TRL put a reward's parts."""
    return {
        name: msgspec.json.decode(text)
        for name, text in _decode_columns(line).items()
        if len(text) < _LONGEST_NUMBER and name not in _BOOKKEEPING and name not in left_out
    }
