import asyncio
import json
from pathlib import Path

import httpx
import pytest
import random_guesser
from app import create_app, verify
from wiring import Json

TASKS = [
    json.loads(line) for line in (Path(__file__).parents[1] / "data/example.jsonl").read_bytes().splitlines()
]


def run(task: Json, model: httpx.AsyncBaseTransport) -> httpx.Response:
    app = create_app(httpx.AsyncClient(transport=model, base_url="http://model/v1"), "any-model")
    agent = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://agent")
    return asyncio.run(agent.post("/run", json=task))


@pytest.mark.parametrize(
    ("text", "reward"),
    [
        ("Answer: B", 1),
        ("Answer: A. No, wait. **Answer:** (B)", 1),
        ("Answer: A", 0),
        ("Answer: Both", 0),
        ("", 0),
    ],
)
def test_the_last_answer_is_scored(text: str, reward: float) -> None:
    assert verify({"expected_answer": "B"}, text)["reward"] == reward


@pytest.mark.parametrize("task", TASKS)
def test_each_example_gets_a_scored_rollout(task: Json) -> None:
    rollout = run(task, httpx.ASGITransport(random_guesser.app)).json()
    assert rollout["extracted_answer"] in rollout["response"]["output"][0]["content"][0]["text"]
    assert rollout["reward"] == (rollout["extracted_answer"] == task["expected_answer"])


def test_a_failing_model_gives_an_error_and_no_reward() -> None:
    response = run(TASKS[0], httpx.MockTransport(lambda _: httpx.Response(503, text="overloaded")))
    assert (response.status_code, response.text) == (503, "the model refused: overloaded")
