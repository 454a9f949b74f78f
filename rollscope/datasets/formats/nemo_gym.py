"""Read NeMo Gym's rollouts: a task's row, with a Responses API `response` and what the verifier returned."""

from collections.abc import Callable, Set
from functools import lru_cache
from math import nan
from typing import Annotated

import msgspec
from google_crc32c import value as checksum
from msgspec import UNSET, Raw, Struct, UnsetType

from rollscope.datasets.formats.batch import MOST_ATTEMPTS, UNNUMBERED, Context, Packed, Rollout, pack_numbers
from rollscope.datasets.formats.values import (
    NG_INDEX,
    OLD_INDEX,
    as_answer,
    as_attempt,
    as_id,
    as_label,
    is_set,
    numbers_in,
)
from rollscope.datasets.read.lines import Place
from rollscope.datasets.read.rows import Json, Row, dig, object_in

_FAILURES = ("instance_config.mask_sample", "mask_sample", "_ng_no_persist", "_ng_failure_class")

FIELDS = (
    NG_INDEX, OLD_INDEX, "_ng_rollout_index", "_rollout_index", *_FAILURES,
    "agent_ref.name", "response.incomplete_details", "reward_components", "extracted_answer",
)  # fmt: skip
RAW_FIELDS = ()


def read(row: Row, line: bytes, rollout: Rollout) -> None:
    for name in OLD_INDEX, NG_INDEX:
        if name in row and (task := as_id(row[name], name)) is not None:
            rollout.field, rollout.task = name, task
    if rollout.task is not None:
        rollout.attempt = as_attempt(row.get("_ng_rollout_index"), row.get("_rollout_index"))
    if (agent := object_in(row, "agent_ref").get("name")) is not None:
        rollout.group = rollout.source = as_label(agent)
    if "incomplete_details" in (response := object_in(row, "response")):
        rollout.cut_off = _hit_the_limit(response["incomplete_details"])
    if "reward_components" in row and not rollout.components:
        rollout.components = numbers_in(row["reward_components"])
    if "extracted_answer" in row:
        rollout.answer = "" if row["extracted_answer"] is None else row["extracted_answer"]
    if "instance_config" in row or not row.keys().isdisjoint(_FAILURES):
        for name in _FAILURES:
            if is_set(flag := dig(row, name)):
                rollout.failure = f"{name} is {as_label(flag)[:300]}"


def _hit_the_limit(incomplete_details: Json) -> float:
    return float(dig(incomplete_details, "reason") == "max_output_tokens")


_Count = Annotated[int, msgspec.Meta(ge=0, lt=MOST_ATTEMPTS)]
_WITHOUT_EFFECT = {"score", "uid", "gts", "metrics", "task", "info", "output"}  # in a row that has an index


class _Usage(Struct, gc=False):
    input_tokens: _Count
    output_tokens: _Count


class _Response(Struct, gc=False):
    incomplete_details: Row | None
    usage: _Usage | None


class _Request(Struct, gc=False, frozen=True):
    input: Raw = Raw()


class _Agent(Struct, gc=False, frozen=True):
    name: str | None = None


class _Ordinary(Struct, gc=False):
    _ng_task_index: int
    reward: float
    _ng_rollout_index: _Count = UNNUMBERED
    step: int | None = None
    responses_create_params: _Request = _Request()
    response: _Response | UnsetType = UNSET
    agent_ref: _Agent = _Agent()
    mask_sample: bool | None = None
    extracted_answer: str | int | float | UnsetType | None = UNSET


def quick_reader(known_fields: Set[str]) -> Callable[[bytes, int, Place, int, bool], Packed]:
    """Make a reader of ordinary Gym rows, which leaves all checks to the decoder and makes no `Rollout`.

    It raises `msgspec.DecodeError` for a row that has anything else in one of the formats' `known_fields`.
    """
    rare = [(name, None, None) for name in known_fields - {*_Ordinary.__struct_fields__, *_WITHOUT_EFFECT}]
    strict = msgspec.defstruct("Ordinary", rare, bases=(_Ordinary,))
    decode: Callable[[bytes], _Ordinary] = msgspec.json.Decoder(strict).decode  # type: ignore[assignment]

    def read_quickly(line: bytes, number: int, place: Place, line_checksum: int, has_votes: bool) -> Packed:
        row, read, written, cut_off = decode(line), nan, nan, nan
        if (response := row.response) is not UNSET:
            cut_off = _hit_the_limit(response.incomplete_details) if response.incomplete_details else 0.0
            if usage := response.usage:
                read, written = usage.input_tokens, usage.output_tokens
        numbers = pack_numbers(
            nan if row.mask_sample else row.reward, read, written, cut_off,
            row._ng_rollout_index, checksum(row.responses_create_params.input), number, line_checksum,
            0, False, nan, nan, nan, nan,  # the defaults of the other numbers
        )  # fmt: skip
        answer = as_answer(row.extracted_answer) if has_votes and row.extracted_answer is not UNSET else None
        return numbers, _context_of(row.step, row.agent_ref.name), row._ng_task_index, place, answer, None

    return read_quickly


@lru_cache
def _context_of(step: int | None, agent: str | None) -> Context:
    return Context(NG_INDEX, step, agent, agent, None, None, None, ())
