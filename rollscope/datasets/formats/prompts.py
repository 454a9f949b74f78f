"""Recognise a prompt, however a task file or a server spelled it."""

import json
import unicodedata
from hashlib import blake2b

from rollscope.datasets.read.rows import Json, Row, dig

_INCIDENTAL = ("id", "status", "type", "annotations", "logprobs", "detail")


def prompt_of(row: Row) -> Json:
    """A string or a list of items; empty or None when the row has no prompt."""
    request = row.get("responses_create_params")
    if isinstance(request, dict) and request.get("input"):
        return request["input"]
    return row.get("prompt") or row.get("input") or conversation_start(row)[0] or _trace_prompt(row)


def conversation_start(row: Row) -> tuple[Json, bool]:
    """The prompt among a chat row's messages, and whether the user speaks again after it."""
    messages = row.get("messages")
    if not isinstance(messages, list):
        return dig(row, "request.messages"), False
    roles = [role_of(message) for message in messages]
    if "assistant" not in roles or roles[-1] == "user":  # the answer is elsewhere
        return messages, False
    answer = roles.index("assistant")
    return messages[:answer], "user" in roles[answer:]


def role_of(item: Json) -> str | None:
    role = item.get("role") if isinstance(item, dict) else None
    return role.strip().lower() if isinstance(role, str) else None


def _trace_prompt(row: Row) -> Json:
    return dig(row, "task.data.prompt") or dig(row, "traces.0.task.data.prompt")


def prompt_id(prompt: Json) -> str | None:
    """A short name for a prompt, or None for an empty one.

    Servers echo a request with defaults filled in and keys reordered, so only what it says is hashed.
    """
    if not prompt:
        return None
    items: Json = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    text = unicodedata.normalize("NFC", json.dumps(_essence(items), sort_keys=True, ensure_ascii=False))
    return f"prompt-{blake2b(text.encode(errors='replace'), digest_size=8).hexdigest()}"


def _essence(value: Json) -> Json:
    if isinstance(value, list):
        return [_essence(item) for item in value]
    if not isinstance(value, dict):
        return value
    if not value.keys() & {"role", "type"}:  # the user's own structure, in which any key may matter
        return value
    kept = {key: _essence(item) for key, item in value.items() if key not in _INCIDENTAL and item is not None}
    if role := role_of(value):
        kept["role"] = role
    if isinstance(kept.get("content"), str):
        kept["content"] = [{"text": kept["content"]}]
    return kept
