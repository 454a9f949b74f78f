"""NeMo Gym's rollouts: a task's row, with a Responses API `response` and what the verifier returned."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from math import nan
from typing import Annotated, Any

import msgspec
from google_crc32c import value as checksum
from msgspec import UNSET, Struct, UnsetType

from rollscope.datasets.formats.batch import MOST_ATTEMPTS, UNNUMBERED, Context, Extra
from rollscope.datasets.formats.fields import Agent, Fields, Instance, Reading, Request, Response
from rollscope.datasets.formats.values import (
    NG_INDEX,
    OLD_INDEX,
    as_answer,
    as_id,
    as_label,
    is_set,
    numbers_in,
)
from rollscope.datasets.read.lines import RowError
from rollscope.datasets.read.rows import Json, dig


def read(row: Fields, reading: Reading) -> None:
    for name, value in (OLD_INDEX, row.old_index), (NG_INDEX, row.index):
        if value is not None and (task := as_id(value, name)) is not None:
            reading.field, reading.task = name, task
    reading.attempt = row.old_attempt if row.attempt is None else row.attempt
    if type(row.agent_ref) is Agent and row.agent_ref.name is not None:
        reading.agent = reading.source = as_label(row.agent_ref.name)
    if type(row.response) is Response and row.response.incomplete_details is not UNSET:
        reading.cut_off = _hit_the_limit(row.response.incomplete_details)
    if row.reward_components and not reading.components:
        reading.components = numbers_in(row.reward_components)
    if row.extracted_answer is not UNSET:
        reading.answer = row.extracted_answer
    masked = type(row.instance_config) is Instance and row.instance_config.mask_sample
    if not (masked or row.mask_sample or row.no_persist or row.failure_class):
        return
    for name, flag in (
        ("instance_config.mask_sample", masked),
        ("mask_sample", row.mask_sample),
        ("_ng_no_persist", row.no_persist),
        ("_ng_failure_class", row.failure_class),
    ):
        if is_set(flag):
            reading.failure = f"{name} is {as_label(flag)[:300]}"


def _hit_the_limit(incomplete_details: Json) -> float:
    return float(dig(incomplete_details, "reason") == "max_output_tokens")


_Count = Annotated[int, msgspec.Meta(ge=0, lt=MOST_ATTEMPTS)]


class _Usage(Struct, gc=False):
    input_tokens: _Count
    output_tokens: _Count


class _Response(Struct, gc=False):
    incomplete_details: Any
    usage: _Usage | None


class _Agent(Struct, gc=False, frozen=True):
    name: str | None = None


_ORDINARY: dict[str, tuple[Any, object]] = {  # each field's type and default
    "index": (int, msgspec.NODEFAULT),
    "reward": (float, msgspec.NODEFAULT),
    "attempt": (_Count, UNNUMBERED),
    "responses_create_params": (Request | None, None),
    "response": (_Response | UnsetType, UNSET),
    "agent_ref": (_Agent, _Agent()),
    "mask_sample": (bool | None, None),
    "extracted_answer": (Any, UNSET),
}
_IGNORED = ("task_idx", "task_id", "problem_id", "score", "uid", "gts", "metrics", "task", "info", "output")

_Ordinary = msgspec.defstruct(
    "_Ordinary",
    [(name, *_ORDINARY.get(name, (None, None))) for name in Fields.__struct_fields__ if name not in _IGNORED],
    rename={field.name: field.encode_name for field in msgspec.structs.fields(Fields)},
    kw_only=True,
    gc=False,
)
"""A Gym row with nothing rare in it. Its decoder refuses others, so Python has little to check."""
_decode_ordinary: Callable[[Any], Any] = msgspec.json.Decoder(_Ordinary).decode


def read_ordinary(lines: Sequence[bytes | RowError], with_answers: bool) -> tuple[list[Any], ...] | None:
    """Read ordinary Gym rows by the column, without the general lookup. Give None if any row is another.

    The columns are those of `Sample` up to `prompt_checksum`, and then `extra`.
    """
    try:
        rows = list(map(_decode_ordinary, lines))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, TypeError):
        return None
    responses = [row.response for row in rows]
    usages = [response and response.usage for response in responses]
    endings = [response and response.incomplete_details for response in responses]
    answers = [row.extracted_answer for row in rows] if with_answers else [UNSET] * len(rows)
    return (
        list(map(_context_of, [row.agent_ref.name for row in rows])),
        [row.index for row in rows],
        [nan if row.mask_sample else row.reward for row in rows],
        [usage.input_tokens if usage else nan for usage in usages],
        [usage.output_tokens if usage else nan for usage in usages],
        [0.0 if ending is None else nan if ending is UNSET else _hit_the_limit(ending) for ending in endings],
        [row.attempt for row in rows],
        [checksum(request.input) if (request := row.responses_create_params) else 0 for row in rows],
        [None if answer is UNSET else Extra(answer=as_answer(answer)) for answer in answers],
    )


@lru_cache
def _context_of(agent: str | None) -> Context:
    return Context(NG_INDEX, group=agent, source=agent)
