"""An agent server. `POST /run` takes a task, asks a model, verifies the answer and returns the rollout."""

import json
import os
import re
from pathlib import Path
from typing import Any

import httpx
import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

Json = dict[str, Any]


def verify(task: Json, text: str) -> Json:
    """Score the model's text. Whatever this returns is added to the rollout."""
    letters = re.findall(r"(?i:answer)[\s*]*:[\s*(]*([A-Z])\b", text)
    answer = letters[-1] if letters else None
    return {"reward": float(answer == task["expected_answer"]), "extracted_answer": answer}


def to_chat_request(params: Json, model: str) -> Json:
    """Tasks use the Responses format, but Chat Completions is what every compatible endpoint speaks."""
    items = (
        [{"role": "user", "content": params["input"]}]
        if isinstance(params["input"], str)
        else params["input"]
    )
    if params.get("instructions"):
        items = [{"role": "system", "content": params["instructions"]}, *items]
    messages = [{"role": item["role"], "content": text_of(item["content"])} for item in items]
    renamed = {"temperature": "temperature", "top_p": "top_p", "max_output_tokens": "max_tokens"}
    sampling = {new: params[old] for old, new in renamed.items() if params.get(old) is not None}
    return {"model": model, "messages": messages, **sampling}


def text_of(content: str | list[Json]) -> str:
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def to_response(completion: Json, text: str) -> Json:
    cut_off = completion["choices"][0].get("finish_reason") == "length"
    return {
        "model": completion.get("model"),
        "output": [
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}
        ],
        "usage": completion.get("usage"),
        "incomplete_details": {"reason": "max_output_tokens"} if cut_off else None,
    }


def create_app(endpoint: httpx.AsyncClient, model: str) -> Starlette:
    async def run(request: Request) -> JSONResponse:
        try:
            task = await request.json()
            chat_request = to_chat_request(task["responses_create_params"], model)
            verify(task, "")  # a task that cannot be scored should not cost a request
        except (KeyError, TypeError, ValueError) as error:
            return JSONResponse({"error": f"not a task for this server: {error!r}"}, 422)

        try:
            reply = await endpoint.post("chat/completions", json=chat_request)
        except httpx.RequestError as error:
            return JSONResponse({"error": f"the model is unreachable: {error!r}"}, 502)
        if not reply.is_success:  # `collect` retries a 429 or a 5xx, and records the rest as unscored
            return JSONResponse({"error": f"the model refused: {reply.text}"}, reply.status_code)

        completion = reply.json()
        text = completion["choices"][0]["message"].get("content") or ""
        return JSONResponse({**task, "response": to_response(completion, text), **verify(task, text)})

    return Starlette(routes=[Route("/run", run, methods=["POST"])])


def settings_of(config: Json, instance: str) -> Json:
    """An instance's settings stand under its type and its folder."""
    (folders,) = config[instance].values()
    (settings,) = folders.values()
    return settings


def connect(config: Json, settings: Json) -> httpx.AsyncClient:
    """A client for `base_url`, or without one for the instance that `model_server` names."""
    local = settings_of(config, settings["model_server"]["name"])
    url = httpx.URL(settings["base_url"] or f"http://{local['host']}:{local['port']}/v1")
    return httpx.AsyncClient(
        base_url=url,
        headers={"Authorization": f"Bearer {settings['api_key']}"} if settings["api_key"] else None,
        timeout=600,
        limits=httpx.Limits(max_connections=None),  # `collect --concurrency` sets the limit
        trust_env=url.host not in ("127.0.0.1", "localhost"),  # a proxy cannot reach our loopback
    )


if __name__ == "__main__":
    config = json.loads(Path(os.environ["ROLLSCOPE_CONFIG"]).read_bytes())
    settings = settings_of(config, os.environ["ROLLSCOPE_SERVER"])
    app = create_app(connect(config, settings), settings["model"])
    uvicorn.run(app, host=os.environ["ROLLSCOPE_HOST"], port=int(os.environ["ROLLSCOPE_PORT"]))
