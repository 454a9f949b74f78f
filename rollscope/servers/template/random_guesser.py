"""Not a model: it picks one of a question's options at random, so that everything runs with no key."""

import os
import random
import re

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route


async def guess(request: Request) -> JSONResponse:
    question = (await request.json())["messages"][-1]["content"]
    options = re.findall(r"\(([A-Z])\)", question)
    text = (
        f"A random guess. Answer: {random.choice(options)}" if options else "I see no options to guess from."
    )
    choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
    return JSONResponse({"object": "chat.completion", "model": "random-guesser", "choices": [choice]})


app = Starlette(routes=[Route("/v1/chat/completions", guess, methods=["POST"])])

if __name__ == "__main__":
    uvicorn.run(app, host=os.environ["ROLLSCOPE_HOST"], port=int(os.environ["ROLLSCOPE_PORT"]))
