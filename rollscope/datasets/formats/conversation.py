"""Present a rollout of any producer as one list of entries, numbered by turn and step."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from rollscope.datasets.formats.payloads import Part, content_parts, decoded, json_parts, payload_parts
from rollscope.datasets.formats.prompts import role_of
from rollscope.datasets.formats.verifiers import as_chat_row, is_episode
from rollscope.datasets.read.rows import Json, Row, dig, object_in

_SAMPLING = (
    "model", "temperature", "top_p", "max_output_tokens", "reasoning.effort", "tool_choice",
    "parallel_tool_calls", "max_tool_calls", "presence_penalty", "frequency_penalty",
)  # fmt: skip
_MESSAGE_FIELDS = (
    "role", "content", "refusal", "reasoning", "reasoning_content", "tool_calls", "type", "id", "status",
    "finish_reason",
    "prompt_token_ids", "generation_token_ids", "generation_log_probs",  # for the trainer, and thousands long
)  # fmt: skip
_ROLES = ("user", "assistant", "system", "developer")


@dataclass
class Entry:
    """Holds a message, a piece of reasoning, a tool call with its output, or an item of an unknown kind.

    A user message starts a turn, and a tool call adds a step. `written` has the strings that the parts were
    taken out of, such as an answer with its `</think>`.
    """

    kind: Literal["message", "reasoning", "call", "output", "unknown"]
    name: str
    parts: list[Part]
    call_id: str | None = field(default=None, compare=False)
    output: list[Part] | None = None
    written: list[str] = field(default_factory=list, compare=False)
    turn: int = 0
    step: int = 0

    @property
    def position(self) -> str:
        return f"Turn {self.turn} · Step {self.step}"


@dataclass
class Conversation:
    """Holds the entries, the `tools` by name, and in `other` every field that is not shown elsewhere."""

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
    output = output or _choices(response) or _choices(other)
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


def _take_object(row: Row, name: str) -> Row:
    return dict(row.pop(name)) if isinstance(row.get(name), dict) else {}


def _take(row: Row, *names: str) -> Json:
    """Remove and return the first of these fields that is not empty."""
    return next((row.pop(name) for name in names if row.get(name)), None)


def _choices(completion: Row) -> list[Json]:
    """Take the answers out of a chat completion. Where there are several, each role has its number."""
    choices = completion["choices"] if isinstance(completion.get("choices"), list) else []
    answers = _items([dig(choice, "message") or dig(choice, "text") for choice in choices], "assistant")
    if answers:
        reasons = [dig(choice, "finish_reason") for choice in completion.pop("choices")]
        completion["finish_reason"] = reasons if len(reasons) > 1 else reasons[0]
    return [
        answer | {"role": f"assistant, choice {at}"}
        if len(answers) > 1 and isinstance(answer, dict)
        else answer
        for at, answer in enumerate(answers, 1)
    ]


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
        yield Entry("unknown", "item", json_parts(item))
        return
    role = role_of(item)
    match item:
        case {"type": "function_call" | "custom_tool_call"}:
            yield _call(item)
        case {"type": "mcp_call"}:
            call, output = _call(item), _output(item.get("error") or item.get("output"), None)
            call.output, call.written = output.parts, call.written + output.written
            yield call
        case {"type": "function_call_output" | "custom_tool_call_output"}:
            yield _output(item.get("output"), item.get("call_id"))
        case {"type": "reasoning"}:
            yield Entry("reasoning", "reasoning", content_parts([item.get("summary"), item.get("content")]))
        case _ if role == "tool":
            yield _output(item.get("content"), item.get("tool_call_id"))
        case _ if role is not None and item.get("type") in (None, "message"):
            yield from _message(role if role in _ROLES else str(item["role"]), item)
        case _:
            yield Entry("unknown", _text(item.get("type")) or "item", json_parts(item))


def _message(role: str, item: Row) -> Iterator[Entry]:
    thoughts = content_parts(item.get("reasoning_content") or item.get("reasoning"))
    parts = content_parts(item.get("content")) + content_parts(item.get("refusal"))
    written = [part.value for part in parts[:1] if part.kind == "text" and "</think>" in part.value]
    if role.startswith("assistant") and written:
        thought, _, answer = parts[0].value.partition("</think>")
        thoughts += content_parts(thought.strip().removeprefix("<think>").strip())
        parts[:1] = content_parts(answer.strip())
    if rest := {key: value for key, value in item.items() if value and key not in _MESSAGE_FIELDS}:
        parts += json_parts(rest)
    calls = item.get("tool_calls") or []
    if thoughts:
        yield Entry("reasoning", "reasoning", thoughts, written=written)
    if parts or not calls:
        yield Entry("message", role, parts, written=written)
    for call in calls if isinstance(calls, list) else [calls]:
        call = decoded(call)
        yield _call(call) if isinstance(call, dict) else Entry("call", "tool call", payload_parts(call))


def _call(call: Row) -> Entry:
    function = object_in(call, "function") or call
    arguments = function.get("arguments", function.get("input"))
    name, call_id = _text(function.get("name")) or "tool call", _text(call.get("call_id") or call.get("id"))
    written = [arguments] if isinstance(arguments, str) else []
    return Entry("call", name, payload_parts(arguments), call_id, written=written)


def _output(output: Json, call_id: Json) -> Entry:
    written = [output] if isinstance(output, str) else []
    return Entry("output", "tool output", payload_parts(output), _text(call_id), written=written)


def _text(value: Json) -> str | None:
    return None if value is None else str(value)


def _with_outputs(entries: list[Entry]) -> list[Entry]:
    """Move each tool output to the call that it answers."""
    kept = []
    waiting: dict[str | None, list[Entry]] = {}
    for entry in entries:
        if entry.kind == "output" and waiting.get(entry.call_id):
            call = waiting[entry.call_id].pop(0)
            call.output, call.written = entry.parts, call.written + entry.written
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
