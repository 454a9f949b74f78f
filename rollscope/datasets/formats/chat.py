"""Chat completions, and what any row shares with them: a prompt, token usage and a finish reason."""

from math import nan

import msgspec
from google_crc32c import value as checksum

from rollscope.datasets.formats.batch import UNMARKED
from rollscope.datasets.formats.fields import Fields, Reading, Request, Response, Usage
from rollscope.datasets.formats.prompts import prompt_of, role_of
from rollscope.datasets.formats.values import as_count, as_cut_off
from rollscope.datasets.read.rows import Json, dig

_SEVERAL_CHOICES = (
    "several choices for one reward: output tokens and cut-offs are left out, as `usage` covers all choices. "
    "Write a row for each choice."
)
_EMPTY = (b"", b"null", b'""', b"[]", b"{}")


def read(row: Fields, reading: Reading) -> None:
    request = row.responses_create_params
    for prompt in request.input if type(request) is Request else b"", row.prompt, row.input:
        if (text := bytes(prompt)) not in _EMPTY:
            reading.prompt = text
            break
    if not reading.prompt and (row.messages or row.request):
        _read_messages(row, reading)
    usage = (row.response.usage if type(row.response) is Response else row.token_usage) or row.usage
    if type(usage) is Usage:
        reading.input_tokens = as_count(usage.input_tokens, usage.prompt_tokens)
        reading.output_tokens = as_count(usage.output_tokens, usage.completion_tokens)
    if len(choices := _choices(row)) > 1:
        reading.output_tokens = nan
        reading.remarks += (_SEVERAL_CHOICES,)
    else:
        reading.cut_off = _cut_off(row, choices)


def _read_messages(row: Fields, reading: Reading) -> None:
    chat = {name: msgspec.json.decode(raw) for name in ("messages", "request") if (raw := getattr(row, name))}
    if prompt := prompt_of(chat):
        reading.prompt = msgspec.json.encode(prompt)
    messages = chat.get("messages")
    if isinstance(prompt, list) and isinstance(messages, list):
        later = messages[len(prompt) :]
        if "user" in map(role_of, later):
            reading.turns = tuple(
                checksum(msgspec.json.encode(message, order="sorted")) * 2 + (role_of(message) == "assistant")
                for message in later
            )


def _choices(row: Fields) -> list[Json]:
    """List the answers of a chat completion. The choices of a multiple-choice question are none."""
    text = (type(row.response) is Response and row.response.choices) or row.choices
    choices = msgspec.json.decode(text) if text else None
    if not isinstance(choices, list):
        return []
    return [choice for choice in choices if dig(choice, "message") or dig(choice, "finish_reason")]


def _cut_off(row: Fields, choices: list[Json]) -> float:
    response = row.response
    reason = (type(response) is Response and response.finish_reason) or row.finish_reason
    if reason is None and choices:
        reason = dig(choices, "0.finish_reason")
    if reason is None and row.messages and b'"finish_reason"' in bytes(row.messages):
        reason = dig(msgspec.json.decode(row.messages), "-1.finish_reason")
    if reason is not None or choices:
        return as_cut_off(reason)
    if type(response) is Response:
        return 0.0 if bytes(response.status) == b'"completed"' else UNMARKED
    return UNMARKED if response is None else nan
