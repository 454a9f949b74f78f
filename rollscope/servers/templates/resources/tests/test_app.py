import asyncio
import json
from pathlib import Path

import agent
import httpx
import pytest
import random_guesser
from app import Session, create_app, guess, verify
from starlette.applications import Starlette
from wiring import Json

TASKS = [
    json.loads(line) for line in (Path(__file__).parents[1] / "data/example.jsonl").read_bytes().splitlines()
]


def client(app: Starlette, path: str = "") -> httpx.AsyncClient:
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url=f"http://server.test{path}")


def test_a_guess_is_told_which_way_to_go() -> None:
    session = Session(secret=5)
    assert [guess(session, {"number": n})["secret_is"] for n in (4, 6, 5)] == ["higher", "lower", "found"]
    assert verify(session, {})["reward"] == 1


def test_a_fourth_guess_does_not_count() -> None:
    session = Session(secret=5, guesses=[1, 2, 3])
    assert "error" in guess(session, {"number": 5})
    assert verify(session, {})["reward"] == 0


@pytest.mark.parametrize("task", TASKS)
def test_each_example_gets_a_scored_rollout(task: Json) -> None:
    resources, model = create_app(), client(random_guesser.app, "/v1")
    app = agent.create_app(model, "any-model", lambda: client(resources), max_steps=10)
    rollout = asyncio.run(client(app).post("/run", json=task)).json()
    calls = [item for item in rollout["response"]["output"] if item["type"] == "function_call"]
    guesses = [json.loads(call["arguments"])["number"] for call in calls]
    assert (rollout["reward"], rollout["guesses"]) == (task["secret"] in guesses, 3)
