"""An agent server. `POST /run` takes a task, asks a model, verifies the answer and returns the rollout."""

import re

import httpx
import uvicorn
from conversation import Conversation
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route
from wiring import Json, connect_to_model, own_address, read_config, settings_of


def verify(task: Json, text: str) -> Json:
    """Score the model's text. Whatever this returns is added to the rollout."""
    letters = re.findall(r"(?i:answer)[\s*]*:[\s*(]*([A-Z])\b", text)
    answer = letters[-1] if letters else None
    return {"reward": float(answer == task["expected_answer"]), "extracted_answer": answer}


def create_app(endpoint: httpx.AsyncClient, model: str) -> Starlette:
    async def run(request: Request) -> JSONResponse:
        try:
            task = await request.json()
            conversation = Conversation(endpoint, model, task["responses_create_params"])
            verify(task, "")  # a task that cannot be scored should not cost a request
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise HTTPException(422, f"not a task for this server: {error!r}") from error
        await conversation.ask()
        return JSONResponse({**task, "response": conversation.response(), **verify(task, conversation.text)})

    return Starlette(routes=[Route("/run", run, methods=["POST"])])


if __name__ == "__main__":
    config = read_config()
    settings = settings_of(config)
    app = create_app(connect_to_model(config, settings), settings["model"])
    uvicorn.run(app, **own_address())
