"""Pick the few fields of a profile out of NeMo Gym, verl, verifiers or other rollouts.

This is the hot loop. A typed decoder steps over the transcript without building it, and each field's
usual type is tested first.
"""

import json
import math
import re
from collections.abc import Iterable
from hashlib import blake2b
from sys import intern
from typing import Any, NamedTuple

import msgspec
from msgspec import UNSET, Raw, Struct

from rollscope.datasets.batch import Batch, TaskId
from rollscope.datasets.prompts import prompt_id
from rollscope.datasets.rows import Json, Row, dig, parse_row
from rollscope.datasets.sources import Line, RowError

NG_INDEX, OLD_INDEX, EXAMPLE_ID = "_ng_task_index", "_task_index", "example_id"
PROMPT = "prompt"
SPARE_IDS = ("task_idx", "task_id", "problem_id")
"""Used only when a row has neither an index nor a prompt."""

_MOST_TOKENS = 2**29
_NOTHING = frozenset({"", "null", "none", "nan", "n/a", "na"})
_BOOLEANS = {"true": 1.0, "false": 0.0}
_INTEGER = re.compile(r"(0|-?[1-9]\d{0,30})(\.0+)?", re.ASCII)


class Keys(NamedTuple):
    """Dotted paths that replace the fields known by default."""

    task: str | None = None
    reward: str | None = None
    group: str | None = None


# The decoder checks each field against its type, so a field that may hold any JSON is `Any`.
class _Usage(Struct, gc=False):
    input_tokens: Any = None
    output_tokens: Any = None
    prompt_tokens: Any = None
    completion_tokens: Any = None


# A field that is usually an object may be anything else in someone's own format.
_Other = list[Raw] | str | float | bool | None


class _Response(Struct, gc=False):
    usage: _Usage | _Other = None
    incomplete_details: Any = None


class _Request(Struct, gc=False):
    input: Raw = Raw()


class _Agent(Struct, gc=False):
    name: Any = None


class _Rollout(Struct, gc=False):
    responses_create_params: _Request | _Other = None
    response: _Response | _Other = None
    reward: Any = UNSET
    index: Any = msgspec.field(default=None, name=NG_INDEX)
    agent_ref: _Agent | _Other = None
    mask_sample: Any = None
    old_index: Any = msgspec.field(default=None, name=OLD_INDEX)
    example_id: Any = None
    prompt: Raw = Raw()
    completion: Raw = Raw()
    error: Any = None
    is_truncated: Any = None
    token_usage: _Usage | _Other = None
    input: Raw = Raw()
    score: Any = None
    step: Any = None
    uid: Any = None
    task_idx: Any = None
    task_id: Any = None
    problem_id: Any = None


class RolloutReader:
    """Turns lines into batches."""

    def __init__(self, keys: Keys) -> None:
        self._keys = keys
        self._decode = msgspec.json.Decoder(_Rollout).decode
        self._prompt_ids: dict[bytes, str | None] = {}
        roots = sorted({root for path in keys if path for root in (path, path.partition(".")[0])})
        names = {f"field_{number}": root for number, root in enumerate(roots)}
        self._chosen_names = roots
        chosen = msgspec.defstruct("Chosen", [(name, Any, None) for name in names], rename=names)
        self._decode_chosen = msgspec.json.Decoder(chosen).decode if names else None

    def read(self, lines: Iterable[Line], *, by_offset: bool) -> Batch:
        cells: list[object] = []
        bad, number, pick = [], 0, self._pick
        for number, offset, line in lines:
            try:
                try:
                    cells += pick(line, offset if by_offset else line, number)
                except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, TypeError):
                    if (row := parse_row(line)) is not None:
                        cells += pick(_standard_json(row), offset if by_offset else line, number)
            except (RowError, msgspec.DecodeError) as error:
                bad.append((number, str(error)))
        batch = Batch.of(cells)
        batch.bad, batch.last_line = bad, number
        return batch

    def _pick(self, line: Any, place: int | bytes | RowError, number: int) -> tuple[object, ...]:
        """The fields of a `Sample`."""
        row = self._decode(line)
        response, agent, reward = row.response, row.agent_ref, row.reward
        cut_off, is_verl, step, uid = 0.0, False, None, None
        if type(response) is _Response:
            usage = response.usage
            if response.incomplete_details is not None:
                cut_off = float(dig(response.incomplete_details, "reason") == "max_output_tokens")
        else:
            usage, cut_off = row.token_usage, float(_is_set(row.is_truncated))
            # Elsewhere, `score`, `step` and `uid` belong to the environment and may mean anything.
            if is_verl := response is None and row.responses_create_params is None and len(row.input) > 0:
                reward = row.score if reward is UNSET else reward
        group = agent.name if type(agent) is _Agent else None

        task_key = None
        if self._decode_chosen is not None:
            task_key, reward_key, group_key = self._keys
            found = zip(self._chosen_names, msgspec.structs.astuple(self._decode_chosen(line)), strict=True)
            chosen = {name: value for name, value in found if value is not None}
            reward = dig(chosen, reward_key) if reward_key else reward
            group = dig(chosen, group_key) if group_key else group
        if group is not None:
            group = intern(group if type(group) is str else as_label(group))  # one copy, also when pickled
        if task_key:
            field, task = task_key, as_id(dig(chosen, task_key), task_key)
        elif type(row.index) is int:
            field, task = NG_INDEX, row.index
        else:
            field, task = self._task(row)
            step = as_id(row.step, "step") if is_verl else None
        if is_verl and row.uid is not None:
            uid = f"{as_id(row.step, 'step')}/{row.uid}"

        if type(reward) is not float:
            reward = _as_reward(reward)
        if row.mask_sample and _is_set(row.mask_sample):
            reward = math.nan
        if row.error and (row.example_id is not None or len(row.completion)):  # verifiers writes 0 here
            reward = math.nan
        if type(usage) is _Usage:
            read, written = usage.input_tokens, usage.output_tokens
            if not (type(read) is type(written) is int and 0 <= read | written < _MOST_TOKENS):
                read, written = _tokens(read, usage.prompt_tokens), _tokens(written, usage.completion_tokens)
        else:
            read = written = math.nan
        return field, task, step, group, reward, read, written, cut_off, uid, place, number

    def _task(self, row: _Rollout) -> tuple[str, TaskId | None]:
        for name, value in (NG_INDEX, row.index), (OLD_INDEX, row.old_index), (EXAMPLE_ID, row.example_id):
            if (task := as_id(value, name)) is not None:
                return name, task
        request = row.responses_create_params
        for text in (request.input if type(request) is _Request else Raw(), row.prompt, row.input):
            if len(text) and (task := self._prompt_id(text)):
                return PROMPT, task
        for name in SPARE_IDS:
            if (task := as_id(getattr(row, name), name)) is not None:
                return name, task
        return "", None

    def _prompt_id(self, text: Raw) -> str | None:
        # Hashing the text as it stands is far cheaper than parsing it, and a prompt comes many times.
        digest = blake2b(text, digest_size=16).digest()
        if digest not in self._prompt_ids:
            self._prompt_ids[digest] = prompt_id(dig(parse_row(b'{"prompt":%b}' % text), "prompt"))
        return self._prompt_ids[digest]


def as_id(value: Json, name: str) -> TaskId | None:
    """One spelling for 12, 12.0 and "12", since tools that rewrite a file change between them."""
    if value is None or type(value) is int:
        return value
    if isinstance(value, bool | list | dict) and name in (NG_INDEX, OLD_INDEX, EXAMPLE_ID):
        raise RowError(f"{name} is {as_label(value)[:40]}, which is not an index")
    if isinstance(value, list | dict):
        return prompt_id(value) or None
    text = as_label(value).strip()
    if whole := _INTEGER.fullmatch(text):
        return int(whole[1])
    if len(text) > 200:  # an id is held in memory and shown in tables
        return prompt_id(text)
    return None if text in ("", "NaN") else text


def as_label(value: Json) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, sort_keys=True)


def _as_reward(value: Any) -> float:
    if value is None or value is UNSET:
        return math.nan
    text = value.strip().lower() if isinstance(value, str) else None
    if text in _NOTHING:
        return math.nan
    try:
        return _BOOLEANS[text] if text in _BOOLEANS else float(value)
    except OverflowError:
        return math.nan
    except (TypeError, ValueError):
        hint = "; name the number in it with --reward-key" if isinstance(value, dict | list) else ""
        raise RowError(f"the reward is {json.dumps(value)[:60]}, not a number{hint}") from None


def _is_set(flag: Json) -> bool:
    if isinstance(flag, str):
        return flag.strip().lower() not in {*_NOTHING, "false", "0", "no"}
    return bool(flag)


def _tokens(count: Any, by_older_name: Any) -> float:
    try:
        return float(by_older_name if count is None else count)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def _standard_json(row: Row) -> bytes:
    """The row as the strict decoder takes it: NaN becomes null, and half an emoji a question mark."""
    try:
        return msgspec.json.encode(row)
    except UnicodeEncodeError:
        return msgspec.json.encode(json.loads(json.dumps(row, ensure_ascii=False).encode(errors="replace")))
