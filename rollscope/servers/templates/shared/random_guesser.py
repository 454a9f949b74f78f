"""Not a model: it picks an option or calls a tool at random, so that everything runs with no key."""

import json
import random
import re
import uuid

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route
from wiring import Json, own_address

_MOST_CALLS = 3


async def guess(request: Request) -> JSONResponse:
    body = await request.json()
    message: Json
    if body.get("tools") and sum(message["role"] == "tool" for message in body["messages"]) < _MOST_CALLS:
        message = {"content": None, "tool_calls": [_random_call(random.choice(body["tools"])["function"])]}
    elif options := re.findall(r"\(([A-Z])\)", body["messages"][-1]["content"]):
        message = {"content": f"A random guess. Answer: {random.choice(options)}"}
    else:
        message = {"content": "I have nothing left to guess."}
    ending = "tool_calls" if "tool_calls" in message else "stop"
    choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": ending}
    return JSONResponse({"object": "chat.completion", "model": "random-guesser", "choices": [choice]})


def _random_call(tool: Json) -> Json:
    """Make a call whose arguments are whole numbers within their schema's limits."""
    arguments = {
        name: random.randint(int(schema.get("minimum", 0)), int(schema.get("maximum", 9)))
        for name, schema in tool.get("parameters", {}).get("properties", {}).items()
    }
    function = {"name": tool["name"], "arguments": json.dumps(arguments)}
    return {"id": f"call_{uuid.uuid4().hex[:8]}", "type": "function", "function": function}


app = Starlette(routes=[Route("/v1/chat/completions", guess, methods=["POST"])])

if __name__ == "__main__":
    uvicorn.run(app, **own_address())
