"""Read chat completions, and what any row shares with them: a prompt, token usage and a finish reason."""

from math import nan

import msgspec
from google_crc32c import value as checksum

from rollscope.datasets.formats.batch import UNMARKED, Rollout
from rollscope.datasets.formats.prompts import prompt_of, role_of
from rollscope.datasets.formats.values import as_count, as_cut_off
from rollscope.datasets.read.rows import Json, Row, dig, object_in

FIELDS = ("usage", "token_usage", "finish_reason", "response.usage", "response.finish_reason")
RAW_FIELDS = (
    "prompt", "input", "messages", "request", "choices",
    "responses_create_params.input", "response.choices", "response.status",
)  # fmt: skip

_SEVERAL_CHOICES = (
    "several choices for one reward: output tokens and cut-offs are left out, as `usage` covers all choices. "
    "Write a row for each choice."
)
_EMPTY = (b"", b"null", b'""', b"[]", b"{}")


def read(row: Row, line: bytes, rollout: Rollout) -> None:
    response = object_in(row, "response")
    for prompt in object_in(row, "responses_create_params").get("input"), row.get("prompt"), row.get("input"):
        if prompt and (text := bytes(prompt)) not in _EMPTY:
            rollout.prompt = text
            break
    if not rollout.prompt and ("messages" in row or "request" in row):
        _read_messages(row, rollout)
    if isinstance(usage := response.get("usage") or row.get("token_usage") or row.get("usage"), dict):
        rollout.input_tokens = as_count(usage.get("input_tokens"), usage.get("prompt_tokens"))
        rollout.output_tokens = as_count(usage.get("output_tokens"), usage.get("completion_tokens"))
    choices = _answers_in(text) if (text := response.get("choices") or row.get("choices", b"")) else []
    if len(choices) > 1:
        rollout.output_tokens = nan
        rollout.remarks += (_SEVERAL_CHOICES,)
    elif (reason := response.get("finish_reason") or _finish_reason(row, choices)) is not None or choices:
        rollout.cut_off = as_cut_off(reason)
    elif response or row.get("response", "") in (None, {}):
        rollout.cut_off = 0.0 if bytes(response.get("status", b"")) == b'"completed"' else UNMARKED


def _read_messages(row: Row, rollout: Rollout) -> None:
    chat: Row = {name: msgspec.json.decode(row[name]) for name in ("messages", "request") if name in row}
    if prompt := prompt_of(chat):
        rollout.prompt = msgspec.json.encode(prompt)
    messages = chat.get("messages")
    later = messages[len(prompt) :] if isinstance(prompt, list) and isinstance(messages, list) else []
    if "user" in map(role_of, later):
        rollout.turns = tuple(
            checksum(msgspec.json.encode(message, order="sorted")) * 2 + (role_of(message) == "assistant")
            for message in later
        )


def _answers_in(text: bytes) -> list[Json]:
    """List the choices of a chat completion. Those of a multiple-choice question are no answers."""
    choices = parsed if isinstance(parsed := msgspec.json.decode(text), list) else []
    return [choice for choice in choices if dig(choice, "message") or dig(choice, "finish_reason")]


def _finish_reason(row: Row, choices: list[Json]) -> Json:
    if (reason := row.get("finish_reason")) is None and choices:
        reason = dig(choices[0], "finish_reason")
    if reason is None and "messages" in row and b'"finish_reason"' in bytes(row["messages"]):
        reason = dig(msgspec.json.decode(row["messages"]), "-1.finish_reason")
    return reason
