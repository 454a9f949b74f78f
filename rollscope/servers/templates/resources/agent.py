"""An agent for any resources server. `POST /run` lets a model call the tools, and has the result verified."""

import json
from collections.abc import Callable

import httpx
import uvicorn
from conversation import Conversation, fetch, post
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route
from wiring import Json, connect_to_model, own_address, read_config, settings_of, url_of

_RESOURCES = "the resources server"


async def call_tool(resources: httpx.AsyncClient, call: Json, offered: set[str]) -> str:
    """Return a tool's result, or the model's mistake. A fault of the server leaves the rollout unscored."""
    if call["name"] not in offered:  # or it could call `verify`
        return json.dumps({"error": f"there is no tool called {call['name']}"})
    try:
        arguments = json.loads(call["arguments"] or "{}")
        json.dumps(arguments, allow_nan=False)  # Python reads NaN, which cannot be sent on
    except ValueError:
        arguments = None
    if not isinstance(arguments, dict):
        return json.dumps({"error": "the arguments must be a JSON object"})
    return (await post(resources, call["name"], arguments, _RESOURCES, 400, 422)).text


def create_app(
    endpoint: httpx.AsyncClient, model: str, new_session: Callable[[], httpx.AsyncClient], max_steps: int
) -> Starlette:
    async def run(request: Request) -> JSONResponse:
        try:
            task = await request.json()
            conversation = Conversation(endpoint, model, task["responses_create_params"])
            offered = {tool["name"] for tool in task["responses_create_params"].get("tools") or []}
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise HTTPException(422, f"not a task for this server: {error!r}") from error

        resources = new_session()
        await fetch(resources, "seed_session", task, _RESOURCES)
        for _ in range(max_steps):
            calls = await conversation.ask()
            if not calls or conversation.cut_off_by:
                break
            for call in calls:
                conversation.answer(call, await call_tool(resources, call, offered))
        rollout = task | {"response": conversation.response()}
        return JSONResponse(rollout | await fetch(resources, "verify", rollout, _RESOURCES))

    return Starlette(routes=[Route("/run", run, methods=["POST"])])


if __name__ == "__main__":
    config = read_config()
    settings = settings_of(config)
    url = url_of(config, settings["resources_server"])
    connections = httpx.AsyncHTTPTransport(limits=httpx.Limits(max_connections=None))

    def new_session() -> httpx.AsyncClient:
        """Make a client for one rollout, since a session is a cookie. Clients share the connections."""
        return httpx.AsyncClient(transport=connections, base_url=url, timeout=600)

    endpoint = connect_to_model(config, settings)
    uvicorn.run(create_app(endpoint, settings["model"], new_session, settings["max_steps"]), **own_address())
