"""Where each producer keeps what a profile reads. A typed decoder steps over the rest of a row."""

from functools import lru_cache
from math import nan
from typing import Annotated, Any

import msgspec
from msgspec import UNSET, Raw, Struct

from rollscope.datasets.formats.batch import UNMARKED, UNNUMBERED, TaskId
from rollscope.datasets.formats.prompts import conversation_start
from rollscope.datasets.formats.values import (
    EXAMPLE_ID,
    NG_INDEX,
    OLD_INDEX,
    SPARE_IDS,
    as_cut_off,
    as_id,
    as_label,
    is_set,
)
from rollscope.datasets.read.rows import Json, dig

MOST_ATTEMPTS = 2**32


# The decoder checks each field against its type, so a field that may hold any JSON is `Any`.
class Usage(Struct, gc=False):
    input_tokens: Any = None
    output_tokens: Any = None
    prompt_tokens: Any = None
    completion_tokens: Any = None


# A field that is usually an object may be anything else in someone's own format.
_Other = list[Raw] | str | float | bool | None


class Response(Struct, gc=False):
    usage: Usage | _Other = None
    incomplete_details: Any = UNSET
    status: Raw = Raw()
    choices: Raw = Raw()
    finish_reason: Any = None


class Request(Struct, gc=False):
    input: Raw = Raw()


class Agent(Struct, gc=False):
    name: Any = None


class Rollout(Struct, gc=False):
    # NeMo Gym
    responses_create_params: Request | _Other = None
    response: Response | _Other | msgspec.UnsetType = UNSET
    agent_ref: Agent | _Other = None
    reward: Any = UNSET
    index: Any = msgspec.field(default=None, name=NG_INDEX)
    attempt: Any = msgspec.field(default=None, name="_ng_rollout_index")
    old_index: Any = msgspec.field(default=None, name=OLD_INDEX)
    old_attempt: Any = msgspec.field(default=None, name="_rollout_index")
    failure_class: Any = msgspec.field(default=None, name="_ng_failure_class")
    no_persist: Any = msgspec.field(default=None, name="_ng_no_persist")
    mask_sample: Any = None
    reward_components: Any = None
    extracted_answer: Any = UNSET
    # verifiers and TRL
    example_id: Any = None
    prompt: Raw = Raw()
    completion: Raw = Raw()
    error: Any = None
    is_truncated: Any = None
    token_usage: Usage | _Other = None
    metrics: Raw = Raw()
    traces: Raw = Raw()
    advantage: Raw = Raw()
    # verl
    input: Raw = Raw()
    gts: Raw = Raw()
    score: Any = None
    step: Any = None
    uid: Any = None
    pred: Any = UNSET
    # Chat completions
    messages: Raw = Raw()
    request: Raw = Raw()
    choices: Raw = Raw()
    finish_reason: Any = None
    usage: Usage | _Other = None
    # Anyone
    task_idx: Any = None
    task_id: Any = None
    problem_id: Any = None


_Count = Annotated[int, msgspec.Meta(ge=0, lt=MOST_ATTEMPTS)]


class _UsualUsage(Struct, gc=False):
    input_tokens: _Count
    output_tokens: _Count


class _UsualResponse(Struct, gc=False):
    incomplete_details: Any
    usage: _UsualUsage | None


class _UsualAgent(Struct, gc=False, frozen=True):
    name: str | None = None


_NULL = (None, None)
_USUAL: dict[str, tuple[Any, Any]] = {  # each field's type and default
    "index": (int, msgspec.NODEFAULT),
    "reward": (float, msgspec.NODEFAULT),
    "attempt": (_Count, UNNUMBERED),
    "responses_create_params": (Request | None, None),
    "response": (_UsualResponse | msgspec.UnsetType, UNSET),
    "agent_ref": (_UsualAgent, _UsualAgent()),
    "mask_sample": (bool | None, None),
    "extracted_answer": (Any, UNSET),
}
_NO_MATTER = (*SPARE_IDS, "score", "uid", "gts", "metrics")

UsualRollout = msgspec.defstruct(
    "UsualRollout",
    [(name, *_USUAL.get(name, _NULL)) for name in Rollout.__struct_fields__ if name not in _NO_MATTER],
    rename={field.name: field.encode_name for field in msgspec.structs.fields(Rollout)},
    kw_only=True,
    gc=False,
)
"""A NeMo Gym row with nothing rare in it. Its decoder refuses others, so Python checks little."""


def failure_in(row: Rollout) -> str | None:
    """The field that says that the row's reward means nothing, with its value."""
    flags = {
        "_ng_failure_class": row.failure_class,
        "_ng_no_persist": row.no_persist,
        "mask_sample": row.mask_sample,
    }
    if row.example_id is not None or row.completion:  # verifiers writes a reward of 0 beside an error
        flags["error"] = row.error
    return next(
        (f"{name} is {as_label(value)[:300]}" for name, value in flags.items() if is_set(value)), None
    )


def agent_of(row: Rollout) -> str | None:
    agent = row.agent_ref
    return as_label(agent.name) if type(agent) is Agent and agent.name is not None else None


def index_of(row: Rollout) -> tuple[str, TaskId | None]:
    for name, value in (NG_INDEX, row.index), (OLD_INDEX, row.old_index), (EXAMPLE_ID, row.example_id):
        if value is not None and (task := as_id(value, name)) is not None:
            return name, task
    return "", None


@lru_cache(maxsize=256)
def truth_of(text: bytes) -> TaskId | None:
    return as_id(msgspec.json.decode(text), "gts") if text else None


def prompt_text(row: Rollout) -> bytes:
    for text in prompt_fields(row):
        if len(text) > len("null"):
            return bytes(text)
    start = chat_start(row)[0] if row.messages or row.request else None
    return msgspec.json.encode(start) if start else b""


def prompt_fields(row: Rollout) -> tuple[Raw, ...]:
    request = row.responses_create_params
    return request.input if type(request) is Request else Raw(), row.prompt, row.input


def chat_start(row: Rollout) -> tuple[Json, bool]:
    fields = {
        name: msgspec.json.decode(raw) for name in ("messages", "request") if (raw := getattr(row, name))
    }
    return conversation_start(fields)


def hit_the_limit(incomplete_details: Json) -> float:
    return float(dig(incomplete_details, "reason") == "max_output_tokens")


def choices_of(row: Rollout) -> list[Json]:
    """The answers of a chat completion. The choices of a multiple-choice question are none."""
    text = (type(row.response) is Response and row.response.choices) or row.choices
    choices = msgspec.json.decode(text) if text else None
    if not isinstance(choices, list):
        return []
    return [choice for choice in choices if dig(choice, "message") or dig(choice, "finish_reason")]


def cut_off_of(row: Rollout, choices: list[Json]) -> float:
    response, reason = row.response, row.finish_reason
    if type(response) is Response:
        if response.incomplete_details is not UNSET:
            return hit_the_limit(response.incomplete_details)
        reason = response.finish_reason or reason
    if row.is_truncated is not None:
        return float(is_set(row.is_truncated))
    if reason is None and choices:
        reason = dig(choices, "0.finish_reason")
    if reason is None and row.messages and b'"finish_reason"' in bytes(row.messages):
        reason = dig(msgspec.json.decode(row.messages), "-1.finish_reason")
    if reason is not None or choices:
        return as_cut_off(reason)
    if type(response) is Response:
        return 0.0 if bytes(response.status) == b'"completed"' else UNMARKED
    return UNMARKED if response is None else nan
