"""Recognise a prompt, however a task file or a server spelled it."""

import json
import unicodedata
from hashlib import blake2b

from rollscope.datasets.rows import Json, Row

_INCIDENTAL = ("id", "status", "type", "annotations", "logprobs", "detail")


def prompt_of(row: Row) -> Json:
    """A string or a list of items; empty or None when the row has no prompt."""
    request = row.get("responses_create_params")
    if isinstance(request, dict) and request.get("input"):
        return request["input"]
    return row.get("prompt") or row.get("input")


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
    if isinstance(kept.get("content"), str):
        kept["content"] = [{"text": kept["content"]}]
    return kept
