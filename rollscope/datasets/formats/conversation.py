"""A rollout of any producer as one list of entries, numbered by turn and step."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from pydantic_core import from_json

from rollscope.datasets.formats.prompts import role_of
from rollscope.datasets.formats.verifiers import as_chat_row, is_episode
from rollscope.datasets.read.rows import Json, Row, dig

_SAMPLING = (
    "model", "temperature", "top_p", "max_output_tokens", "reasoning.effort", "tool_choice",
    "parallel_tool_calls", "max_tool_calls", "presence_penalty", "frequency_penalty",
)  # fmt: skip
_MESSAGE_FIELDS = (
    "role", "content", "refusal", "reasoning", "reasoning_content", "tool_calls", "type", "id", "status",
    "finish_reason",
    "prompt_token_ids", "generation_token_ids", "generation_log_probs",  # for the trainer, and thousands long
)  # fmt: skip
_BELOW = "(see below)"
_ROLES = ("user", "assistant", "system", "developer")
_INLINE_IMAGE = re.compile(r"data:image/(png|jpe?g|gif|webp|avif|bmp);base64,[A-Za-z0-9+/=\s]*")


class Part(NamedTuple):
    """An `image` is a `data:` URL of a bitmap. Anything that would have to be fetched stays `json`.

    `code` is a string of several lines from within JSON, and the `label` before it is its key.
    """

    kind: Literal["text", "json", "image", "label", "code"]
    value: str


@dataclass
class Entry:
    """A message, a piece of reasoning, a tool call with its output, or an item of an unknown kind.

    A user message starts a turn, and a tool call adds a step.
    """

    kind: Literal["message", "reasoning", "call", "output", "unknown"]
    name: str
    parts: list[Part]
    call_id: str | None = field(default=None, compare=False)
    output: list[Part] | None = None
    turn: int = 0
    step: int = 0

    @property
    def position(self) -> str:
        return f"Turn {self.turn} · Step {self.step}"


@dataclass
class Conversation:
    """`tools` are names with definitions. `other` has every field of the row that is not shown elsewhere."""

    entries: list[Entry]
    sampling: dict[str, Json] = field(default_factory=dict)
    tools: list[tuple[str, Json]] = field(default_factory=list)
    other: Row = field(default_factory=dict)

    def as_text(self, most_per_part: int = 2000) -> str:
        def text(parts: list[Part]) -> str:
            values = ("[image]" if kind == "image" else value for kind, value in parts)
            return "\n".join(v if len(v) <= most_per_part else f"{v[:most_per_part]} [...]" for v in values)

        blocks = []
        for entry in self.entries:
            blocks.append(f"[{entry.position}] {entry.name}\n{text(entry.parts)}")
            if entry.output is not None:
                blocks[-1] += f"\n-> {text(entry.output)}"
        return "\n\n".join(blocks).encode(errors="replace").decode()


def conversation_of(row: Row, trace: int = 0) -> Conversation:
    other = as_chat_row(row, trace) if is_episode(row) else dict(row)
    asking = "request" if dig(other, "request.messages") else "responses_create_params"
    request, response = _take_object(other, asking), _take_object(other, "response")
    asked = [
        *_items(request.pop("instructions", None), "system"),
        *_items(_take(request, "input", "messages") or _take(other, "prompt", "input", "messages"), "user"),
    ]
    output = _take(response, "output") or _take(other, "completion", "output", "response")
    output = output or _first_choice(response) or _first_choice(other)
    entries = [entry for item in [*asked, *_items(output, "assistant")] for entry in _entries(item)]
    tools = _take(request, "tools") or _take(response, "tools") or _take(other, "tools", "tool_defs")
    sampling: dict[str, Json] = {
        name: value
        for name in _SAMPLING
        for source in (other.get("sampling_args"), response, request)  # what was asked for wins
        if (value := dig(source, name)) is not None
    }
    for name, rest in (asking, request), ("response", response):
        shown = sampling | {"tools": tools}
        if rest := {key: value for key, value in rest.items() if value not in (None, shown.get(key))}:
            other[name] = rest
    tools = tools if isinstance(tools, list) else [tools] if tools else []
    named = [(str(dig(t, "name") or dig(t, "function.name") or dig(t, "type") or "tool"), t) for t in tools]
    return Conversation(_numbered(_with_outputs(entries)), sampling, named, other)


def question_in(prompt: Json) -> str:
    """Give the words of a prompt's last user message, or else of all its messages."""
    entries = conversation_of({"prompt": prompt}).entries
    asked = [entry for entry in entries if entry.name == "user"][-1:] or entries
    return " ".join(part.value for entry in asked for part in entry.parts if part.kind == "text")


def as_json(value: Json) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False)


def _take_object(row: Row, name: str) -> Row:
    return dict(row.pop(name)) if isinstance(row.get(name), dict) else {}


def _take(row: Row, *names: str) -> Json:
    """Remove and return the first of these fields that is not empty."""
    return next((row.pop(name) for name in names if row.get(name)), None)


def _first_choice(completion: Row) -> Json:
    """A chat completion's answer. Other choices stay behind, to be shown as a field."""
    answer = dig(completion, "choices.0.message") or dig(completion, "choices.0.text")
    if answer and len(completion["choices"]) == 1:
        completion["finish_reason"] = dig(completion.pop("choices"), "0.finish_reason")
    return answer


def _items(value: Json, role: str) -> list[Json]:
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    if not isinstance(value, list):
        return [] if value is None else [value]
    items: list[Json] = []
    for item in value:
        inner = _items(item, role)
        # Some agents save the whole conversation so far at each transition.
        is_continuation = isinstance(item, list) and inner[: len(items)] == items
        items = inner if is_continuation else [*items, *inner]
    return items


def _entries(item: Json) -> Iterator[Entry]:
    if not isinstance(item, dict):
        yield Entry("unknown", "item", [Part("json", as_json(item))])
        return
    role = role_of(item)
    match item:
        case {"type": "function_call" | "custom_tool_call"}:
            yield _call(item)
        case {"type": "mcp_call"}:
            call = _call(item)
            call.output = _payload(item.get("error") or item.get("output"))
            yield call
        case {"type": "function_call_output" | "custom_tool_call_output"}:
            yield Entry("output", "tool output", _payload(item.get("output")), _text(item.get("call_id")))
        case {"type": "reasoning"}:
            yield Entry("reasoning", "reasoning", _parts(item.get("summary")) + _parts(item.get("content")))
        case _ if role == "tool":
            yield Entry(
                "output", "tool output", _payload(item.get("content")), _text(item.get("tool_call_id"))
            )
        case _ if role is not None and item.get("type") in (None, "message"):
            yield from _message(role if role in _ROLES else str(item["role"]), item)
        case _:
            yield Entry("unknown", _text(item.get("type")) or "item", [Part("json", as_json(item))])


def _message(role: str, item: Row) -> Iterator[Entry]:
    thoughts = _parts(item.get("reasoning_content") or item.get("reasoning"))
    parts = _parts(item.get("content")) + _parts(item.get("refusal"))
    if role == "assistant" and parts and parts[0].kind == "text" and "</think>" in parts[0].value:
        thought, _, answer = parts[0].value.partition("</think>")
        thoughts += _parts(thought.strip().removeprefix("<think>").strip())
        parts[:1] = _parts(answer.strip())
    if rest := {key: value for key, value in item.items() if value and key not in _MESSAGE_FIELDS}:
        parts.append(Part("json", as_json(rest)))
    calls = item.get("tool_calls") or []
    if thoughts:
        yield Entry("reasoning", "reasoning", thoughts)
    if parts or not calls:
        yield Entry("message", role, parts)
    for call in calls if isinstance(calls, list) else [calls]:
        call = _decoded(call)
        yield _call(call) if isinstance(call, dict) else Entry("call", "tool call", _payload(call))


def _call(call: Row) -> Entry:
    function = call["function"] if isinstance(call.get("function"), dict) else call
    arguments = function.get("arguments", function.get("input"))
    name = _text(function.get("name")) or "tool call"
    return Entry("call", name, _payload(arguments), _text(call.get("call_id") or call.get("id")))


def _parts(content: Json) -> list[Part]:
    match content:
        case None | "":
            return []
        case list():
            return [part for item in content for part in _parts(item)]
        case str(text) | {"text": str(text)} | {"refusal": str(text)}:
            return [Part("text", text)]
        case {"image_url": str(url) | {"url": str(url)}} if _INLINE_IMAGE.fullmatch(url):
            return [Part("image", url)]
        case _:
            return [Part("json", as_json(content))]


def _payload(value: Json) -> list[Part]:
    """A tool's arguments or output, which are usually JSON inside a string."""
    value = _decoded(value)
    is_content = isinstance(value, list) and value and all(_is_content_part(item) for item in value)
    if is_content or not isinstance(value, dict | list):
        return _parts(value)
    code: list[Part] = []
    rest = _without_code(value, "", code)
    is_all_code = isinstance(rest, dict) and code and all(item == _BELOW for item in rest.values())
    return code if is_all_code else [Part("json", as_json(rest)), *code]


def _without_code(value: Json, path: str, code: list[Part]) -> Json:
    """Move the strings that have several lines to `code`. JSON would show each as one line of escapes."""
    if isinstance(value, dict):
        return {key: _without_code(item, f"{path}.{key}", code) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_code(item, f"{path}.{at}", code) for at, item in enumerate(value)]
    if isinstance(value, str) and "\n" in value.strip():
        code += [Part("label", path[1:]), Part("code", value)]
        return _BELOW
    return value


def _is_content_part(item: Json) -> bool:
    return dig(item, "type") in ("text", "input_text", "output_text", "input_image", "image_url")


def _decoded(value: Json) -> Json:
    if isinstance(value, str) and value.startswith(("{", "[")):
        try:
            return from_json(value)
        except (ValueError, TypeError):
            pass
    return value


def _text(value: Json) -> str | None:
    return None if value is None else str(value)


def _with_outputs(entries: list[Entry]) -> list[Entry]:
    """Move each tool output to the call that it answers."""
    kept = []
    waiting: dict[str | None, list[Entry]] = {}
    for entry in entries:
        if entry.kind == "output" and waiting.get(entry.call_id):
            waiting[entry.call_id].pop(0).output = entry.parts
            continue
        if entry.kind == "call" and entry.output is None:
            waiting.setdefault(entry.call_id, []).append(entry)
        kept.append(entry)
    return kept


def _numbered(entries: list[Entry]) -> list[Entry]:
    turn = step = 0
    for entry in entries:
        if entry.kind == "message" and entry.name == "user":
            turn, step = turn + 1, 0
        elif entry.kind == "call" or (entry.kind == "unknown" and entry.name.endswith("_call")):
            step += 1
        entry.turn, entry.step = turn, step
    return entries
