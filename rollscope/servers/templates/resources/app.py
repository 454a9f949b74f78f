"""A resources server: the tools and the verifier of a game in which a model looks for a secret number."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass, field

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route
from wiring import Json, own_address

MOST_GUESSES = 3


@dataclass
class Session:
    """The state of one rollout, from `/seed_session` to `/verify`."""

    secret: int
    guesses: list[int] = field(default_factory=list)


def seed(task: Json) -> Session:
    return Session(task["secret"])


def guess(session: Session, arguments: Json) -> Json:
    """Answer a call of the tool. The model reads the result, so tell it of its mistakes there too."""
    number = arguments.get("number")
    if type(number) is not int:
        return {"error": "number must be a whole number"}
    if len(session.guesses) == MOST_GUESSES:
        return {"error": "no guesses are left"}
    session.guesses.append(number)
    return {
        "secret_is": "found" if number == session.secret else "higher" if number < session.secret else "lower"
    }


def verify(session: Session, rollout: Json) -> Json:
    """Score the task with its `response`. Whatever this returns is added to the rollout."""
    return {"reward": float(session.secret in session.guesses), "guesses": len(session.guesses)}


TOOLS: dict[str, Callable[[Session, Json], Json]] = {"guess": guess}


def create_app() -> Starlette:
    sessions: dict[str, Session] = {}

    async def handle(request: Request) -> JSONResponse:
        route, body, key = request.path_params["route"], await request.json(), request.cookies.get("session")
        status = 200
        if route == "seed_session":
            try:
                sessions[key := uuid.uuid4().hex] = seed(body)
            except KeyError as error:
                return JSONResponse({"error": f"the task has no {error}"}, 422)
            result = {}
        elif key not in sessions:
            return JSONResponse({"error": "no session: post the task to /seed_session first"}, 409)
        elif route == "verify":
            result = body | verify(sessions.pop(key), body)
        elif route in TOOLS:
            result = TOOLS[route](sessions[key], body)
        else:
            result, status = {"error": f"there is no tool called {route}"}, 404
        response = JSONResponse(result, status)
        # Set every time, since NeMo Gym's agents keep only the latest cookies.
        response.set_cookie("session", key)
        return response

    return Starlette(routes=[Route("/{route}", handle, methods=["POST"])])


if __name__ == "__main__":
    uvicorn.run(create_app(), **own_address())
