"""verifiers' `traces.jsonl`: a line is an episode, with a trace for each agent that took part."""

from collections.abc import Iterator
from math import nan
from typing import Any, NamedTuple

from rollscope.datasets.formats.batch import TaskId
from rollscope.datasets.formats.prompts import prompt_id, prompt_of
from rollscope.datasets.formats.values import (
    EXAMPLE_ID,
    PROMPT,
    as_count,
    as_cut_off,
    as_id,
    as_reward,
    numbers_in,
)
from rollscope.datasets.read.rows import Json, Row, dig

_LIMITS = ("max_turns", "max_input_tokens", "max_output_tokens", "max_total_tokens", "context_length")


class Outcome(NamedTuple):
    """`reward` is the weighted sum of the `components`, which are the scores before their weights."""

    trace: int
    agent: str | None
    failed: bool
    reward: float
    components: dict[str, float]
    input_tokens: float
    output_tokens: float
    cut_off: float


def is_episode(row: Row) -> bool:
    traces = row.get("traces")
    if not isinstance(traces, list) or "reward" in row:
        return False
    return "ok" in row or any(isinstance(dig(trace, "rewards"), dict) for trace in traces)


def task_of(episode: Row) -> tuple[str, TaskId | None, str | None]:
    """The field that names the episode's task, the task's id, and its prompt's."""
    task, prompt = episode.get("task") or dig(episode, "traces.0.task"), prompt_id(prompt_of(episode))
    for path in ("data.idx", "key", "hash"):
        if (name := as_id(dig(task, path), f"task.{path}")) is not None:
            return EXAMPLE_ID, name, prompt
    return PROMPT, prompt, prompt


def outcomes_of(episode: Row) -> Iterator[Outcome]:
    """One for each trace that trains the policy, or for each if none does. An episode has at least one."""
    traces = dict(enumerate(_objects(episode["traces"]) or [{}]))
    trained = {at: trace for at, trace in traces.items() if dig(trace, "agent.trainable") is not False}
    for at, trace in (trained or traces).items():
        rewards = trace["rewards"] if isinstance(trace.get("rewards"), dict) else {}
        given = {name: reward for name, reward in rewards.items() if reward is not None}
        scores = {name: as_reward(_score(reward)) for name, reward in given.items()}
        total = sum(scores[name] * _weight(reward) for name, reward in given.items())
        failed = bool(failure_of(episode, at))
        calls = [call for call in _objects(trace.get("calls")) if not call.get("error")]
        cut_off = (
            1.0 if trace.get("stop_condition") in _LIMITS else as_cut_off(dig([*calls], "-1.finish_reason"))
        )
        agent = dig(trace, "agent.name")
        yield Outcome(
            at,
            agent if isinstance(agent, str) else None,
            failed,
            nan if failed or not given else total,
            numbers_in({**scores}),
            *_tokens(calls),
            cut_off,
        )


def doubt_about(episode: Row, outcomes: list[Outcome]) -> str | None:
    """What the figures pool here, though the user may want it apart."""
    if len({outcome.agent for outcome in outcomes}) > 1:
        return "several agents in one episode: all count towards its task. The breakdown parts them."
    if dig(episode, "run.work.type") == "eval":
        return "run.work.type eval: pooled with any training rollouts. --by run.work.type shows them apart."
    return None


def failure_of(episode: Row, trace: int) -> Json:
    """The last error of a trace that failed, or of its episode. Errors of earlier attempts do not count."""
    for part in (*_objects(episode["traces"])[trace : trace + 1], episode):
        if not part.get("ok", not part.get("errors")):
            return dig(part, "errors.-1.message") or "it did not complete"
    return None


def as_chat_row(episode: Row, trace: int) -> Row:
    """The episode as a row with the `messages` of one trace's last branch."""
    own = dict(next(iter(_objects(episode["traces"])[trace:]), {}))
    nodes, messages = _objects(own.pop("nodes", None)), list[Json]()
    at: Any = len(nodes) - 1
    while at >= 0:
        messages.append(nodes[at].get("message"))
        parent = nodes[at].get("parent")
        at = parent if type(parent) is int and parent < at else -1
    rest = {name: value for name, value in episode.items() if name != "traces"}
    return rest | own | {"messages": messages[::-1] or prompt_of(episode)}


def _objects(value: Json) -> list[Row]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _score(reward: Json) -> Json:
    return reward.get("score") if isinstance(reward, dict) else reward


def _weight(reward: Json) -> float:
    weight = dig(reward, "weight")
    return 1.0 if weight is None else as_reward(weight)


def _tokens(calls: list[Row]) -> tuple[float, float]:
    """Input and output tokens. Each call's prompt repeats the conversation so far, which counts once."""
    usages = _objects([call.get("usage") for call in calls])
    read = written = before = 0.0
    for usage in usages:
        prompt = as_count(usage.get("prompt_tokens")) + as_count(usage.get("cached_input_tokens"), 0)
        answer = as_count(usage.get("completion_tokens"))
        read, written, before = read + max(prompt - before, 0), written + answer, prompt + answer
    return (read, written) if usages else (nan, nan)
