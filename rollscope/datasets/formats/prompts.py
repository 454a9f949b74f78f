"""Recognise a prompt, however a task file or a server spelled it."""

import json
import unicodedata
from bisect import bisect_left
from collections.abc import Sequence
from hashlib import blake2b

from rollscope.datasets.read.rows import Json, Row, dig

_INCIDENTAL = ("id", "status", "type", "annotations", "logprobs", "detail")


def prompt_of(row: Row, task: object = None) -> Json:
    """Find a row's prompt: a string or a list of items, or else nothing.

    A chat's prompt ends at its first answer, or at a later one if `task` is the id of that longer prompt.
    """
    request = row.get("responses_create_params")
    if isinstance(request, dict) and request.get("input"):
        return request["input"]
    if prompt := row.get("prompt") or row.get("input"):
        return prompt
    messages = row.get("messages")
    if not (messages and isinstance(messages, list)):
        paths = ("request.messages", "task.data.prompt", "traces.0.task.data.prompt")
        return next(filter(None, (dig(row, path) for path in paths)), None)
    answers = [at for at, message in enumerate(messages) if role_of(message) == "assistant"]
    if not answers or role_of(messages[-1]) == "user":  # the answer is elsewhere
        return messages
    longer = (messages[:at] for at in answers[1:] if task and prompt_id(messages[:at]) == task)
    return next(longer, messages[: answers[0]])


def role_of(item: Json) -> str | None:
    role = item.get("role") if isinstance(item, dict) else None
    return role.strip().lower() if isinstance(role, str) else None


def prompt_id(prompt: Json) -> str | None:
    """Give a prompt a short name, or None to an empty one.

    Servers echo a request with defaults filled in and keys reordered, so only what it says is hashed.
    """
    if not prompt:
        return None
    items: Json = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    text = unicodedata.normalize("NFC", json.dumps(_essence(items), sort_keys=True, ensure_ascii=False))
    return f"prompt-{blake2b(text.encode(errors='replace'), digest_size=8).hexdigest()}"


def shared_length(one: Sequence[str], other: Sequence[str]) -> int:
    """Measure their common start."""
    lengths = range(1, min(len(one), len(other)) + 1)
    return bisect_left(lengths, True, key=lambda length: one[:length] != other[:length])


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
