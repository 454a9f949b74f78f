"""Tasks and rollouts use the Responses format, but Chat Completions is what every endpoint speaks."""

import time
import uuid
from collections import Counter

import httpx
from starlette.exceptions import HTTPException
from wiring import Json

_SETTINGS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "max_output_tokens": "max_tokens",
    "parallel_tool_calls": "parallel_tool_calls",
    "tool_choice": "tool_choice",
}
_CUT_OFF_BY = {"length": "max_output_tokens", "content_filter": "content_filter"}


async def post(client: httpx.AsyncClient, path: str, body: Json, who: str, *allowed: int) -> httpx.Response:
    """Post a request. An error whose status is not `allowed` goes to the caller, who gets no score."""
    try:
        reply = await client.post(path, json=body)
    except httpx.RequestError as error:
        raise HTTPException(502, f"{who} is unreachable: {error!r}") from error
    if reply.is_success or reply.status_code in allowed:
        return reply
    retry_after = {name: value for name, value in reply.headers.items() if name == "retry-after"}
    raise HTTPException(reply.status_code, f"{who} refused: {reply.text}", retry_after)


async def fetch(client: httpx.AsyncClient, path: str, body: Json, who: str) -> Json:
    reply = await post(client, path, body, who)
    try:
        return reply.json()
    except ValueError:
        raise HTTPException(502, f"{who} did not answer in JSON: {reply.text}") from None


class Conversation:
    """One rollout's exchange with a model. `output` gathers all that was said after the task's input."""

    def __init__(self, endpoint: httpx.AsyncClient, model: str, params: Json) -> None:
        self._endpoint, self._params, self._model = endpoint, params, model
        self._request = to_chat_request(params, model)
        self._usage: Counter[str] = Counter()
        self.output: list[Json] = []
        self.text = ""
        self.cut_off_by: str | None = None

    async def ask(self) -> list[Json]:
        """Let the model speak once. Return its tool calls."""
        completion = await fetch(self._endpoint, "chat/completions", self._request, "the model")
        choice = _finished_choice(completion)
        message, items = choice["message"], to_items(choice["message"])
        self._request["messages"].append(message | {"role": "assistant"})
        self._model = completion.get("model") or self._model
        self._usage.update(_token_counts(completion.get("usage") or {}))
        self.output += items
        self.text = text_of(message.get("content") or "")
        self.cut_off_by = _CUT_OFF_BY.get(choice.get("finish_reason", ""))
        return [item for item in items if item["type"] == "function_call"]

    def answer(self, call: Json, result: str) -> None:
        item = {"type": "function_call_output", "call_id": call["call_id"], "output": result}
        self.output.append(item)
        _append(self._request["messages"], item)

    def response(self) -> Json:
        usage = self._usage and {
            "input_tokens": self._usage["input"],
            "input_tokens_details": {"cached_tokens": self._usage["cached"]},
            "output_tokens": self._usage["output"],
            "output_tokens_details": {"reasoning_tokens": self._usage["reasoning"]},
            "total_tokens": self._usage["input"] + self._usage["output"],
        }
        return {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": self._model,
            "output": self.output,
            "usage": usage or None,
            "incomplete_details": {"reason": self.cut_off_by} if self.cut_off_by else None,
            "tools": self._params.get("tools") or [],
            "tool_choice": self._params.get("tool_choice") or "auto",
            "parallel_tool_calls": self._params.get("parallel_tool_calls") is not False,
        }


def to_chat_request(params: Json, model: str) -> Json:
    messages = [{"role": "system", "content": params["instructions"]}] if params.get("instructions") else []
    given = params["input"]
    for item in [{"role": "user", "content": given}] if isinstance(given, str) else given:
        _append(messages, item)
    request = {new: params[old] for old, new in _SETTINGS.items() if params.get(old) is not None}
    if isinstance(request.get("tool_choice"), dict):
        request["tool_choice"] = _nested(request["tool_choice"])
    if params.get("tools"):
        request["tools"] = list(map(_nested, params["tools"]))
    else:  # endpoints refuse these without tools
        request = {key: value for key, value in request.items() if "tool" not in key}
    return {"model": model, "messages": messages, **request}


def to_items(message: Json) -> list[Json]:
    items: list[Json] = []
    if reasoning := message.get("reasoning_content") or message.get("reasoning"):
        summary = [{"type": "summary_text", "text": reasoning}]
        items.append({"type": "reasoning", "id": _new_id("rs"), "summary": summary})
    calls = message.get("tool_calls") or []
    text = text_of(message.get("content") or message.get("refusal") or "")
    if text or not calls:
        content = [{"type": "output_text", "text": text, "annotations": []}]
        items.append({"type": "message", "id": _new_id("msg"), "role": "assistant", "content": content})
    return items + [{"type": "function_call", "call_id": call["id"], **call["function"]} for call in calls]


def text_of(content: str | list[Json]) -> str:
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def _append(messages: list[Json], item: Json) -> None:
    kind = item.get("type", "message")
    if kind == "function_call_output":
        messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": item["output"]})
    elif kind == "function_call":
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": None})
        function = {"name": item["name"], "arguments": item["arguments"]}
        call = {"id": item["call_id"], "type": "function", "function": function}
        messages[-1].setdefault("tool_calls", []).append(call)
    elif kind != "reasoning":  # Chat Completions has no place for the reasoning of earlier turns
        messages.append({"role": item["role"], "content": text_of(item["content"])})


def _nested(tool: Json) -> Json:
    if tool.get("type", "function") != "function":
        raise ValueError(f"Chat Completions has no tool of type {tool['type']}")
    fields = {key: value for key, value in tool.items() if key != "type" and value is not None}
    return {"type": "function", "function": tool.get("function", fields)}


def _finished_choice(completion: Json) -> Json:
    """Give the reply's choice, unless the endpoint failed midway, as it may even with status 200."""
    choice = (completion.get("choices") or [{}])[0]
    if error := completion.get("error") or choice.get("error"):
        raise HTTPException(502, f"the model failed: {error}")
    if choice.get("finish_reason") in ("abort", "aborted", "cancelled", "error"):
        raise HTTPException(502, f"the model's reply ended with finish_reason {choice['finish_reason']}")
    if choice.get("message") is None:
        raise HTTPException(502, f"the model's reply has no message: {completion}")
    return choice


def _token_counts(usage: Json) -> dict[str, int]:
    counts = {
        "input": usage.get("prompt_tokens"),
        "output": usage.get("completion_tokens"),
        "cached": (usage.get("prompt_tokens_details") or {}).get("cached_tokens"),
        "reasoning": (usage.get("completion_tokens_details") or {}).get("reasoning_tokens"),
    }
    return {name: count for name, count in counts.items() if count is not None}


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"
