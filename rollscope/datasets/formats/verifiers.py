"""Read verifiers' `results.jsonl`, and its `traces.jsonl`, where a line has a trace for each agent."""

from collections.abc import Iterator
from math import nan

import msgspec

from rollscope.datasets.formats.batch import Rollout
from rollscope.datasets.formats.prompts import prompt_of
from rollscope.datasets.formats.values import (
    EXAMPLE_ID,
    as_count,
    as_cut_off,
    as_id,
    as_label,
    as_reward,
    as_step,
    is_set,
    numbers_in,
)
from rollscope.datasets.read.rows import Json, Row, dig, object_in

FIELDS = (EXAMPLE_ID, "error", "is_truncated", "info.env_id")
RAW_FIELDS = ("completion", "metrics", "task", "traces")

_LIMITS = ("max_turns", "max_input_tokens", "max_output_tokens", "max_total_tokens", "context_length")
_SEVERAL_AGENTS = "several agents in one episode: all count towards its task. The breakdown parts them."


def read(row: Row, line: bytes, rollout: Rollout) -> None:
    """Read a row of `results.jsonl`."""
    if row.get("is_truncated") is not None:
        rollout.cut_off = float(is_set(row["is_truncated"]))
    if row.get(EXAMPLE_ID) is None and "completion" not in row:
        return
    if (task := as_id(row.get(EXAMPLE_ID), EXAMPLE_ID)) is not None:
        # Each env of a group numbers its examples from 0.
        env = object_in(row, "info").get("env_id") or msgspec.json.decode(row.get("task", b"null"))
        rollout.field, rollout.task, rollout.env = EXAMPLE_ID, task, _text(env)
    if "metrics" in row and "completion" in row:
        rollout.components = numbers_in(msgspec.json.decode(row["metrics"]))
    if is_set(row.get("error")):  # the reward beside an error reads 0
        rollout.failure = f"error is {as_label(row['error'])[:300]}"


def is_episode(row: Row) -> bool:
    traces = row.get("traces")
    if not isinstance(traces, list) or "reward" in row:
        return False
    return "ok" in row or any(isinstance(dig(trace, "rewards"), dict) for trace in traces)


def read_episode(episode: Row) -> Iterator[Rollout]:
    """Yield a rollout for each trace that trains the policy, or for each if none does, and at least one."""
    traces = dict(enumerate(_objects(episode["traces"]) or [{}]))
    traces = {at: t for at, t in traces.items() if dig(t, "agent.trainable") is not False} or traces
    agents = {at: _text(dig(trace, "agent.name")) for at, trace in traces.items()}
    task, prompt = episode.get("task") or dig(episode, "traces.0.task"), prompt_of(episode)
    names = (as_id(dig(task, path), f"task.{path}") for path in ("data.idx", "key", "hash"))
    name = next((name for name in names if name is not None), None)
    for at, trace in traces.items():
        rewards = {key: _scored(r) for key, r in object_in(trace, "rewards").items() if r is not None}
        calls = [call for call in _objects(trace.get("calls")) if not call.get("error")]
        is_at_limit, failure = trace.get("stop_condition") in _LIMITS, _failure(episode, at)
        input_tokens, output_tokens = _tokens(calls)
        yield Rollout(
            stated_reward=sum(score * weight for score, weight in rewards.values()) if rewards else None,
            step=as_step(dig(episode, "run.work.step")),
            failure=as_label(failure) if failure else None,
            prompt=msgspec.json.encode(prompt) if prompt else b"",
            field="" if name is None else EXAMPLE_ID,
            task=name,
            group=agents[at],
            env=_text(dig(episode, "env.id")),
            is_evaluation=dig(episode, "run.work.type") == "eval",
            remarks=(_SEVERAL_AGENTS,) if len(set(agents.values())) > 1 else (),
            input_tokens=input_tokens,
            output_tokens=output_tokens,
            cut_off=1.0 if is_at_limit else as_cut_off(dig([*calls], "-1.finish_reason")),
            components=numbers_in({key: score for key, (score, _) in rewards.items()}),
            is_sum=sum(bool(weight) for _, weight in rewards.values()) > 1,
            trace=at,
        )


def _failure(episode: Row, trace: int) -> Json:
    """Return the last error of a trace that failed, or of its episode. Earlier attempts do not count."""
    for part in (*_objects(episode["traces"])[trace : trace + 1], episode):
        if not part.get("ok", not part.get("errors")):
            return dig(part, "errors.-1.message") or "it did not complete"
    return None


def as_chat_row(episode: Row, trace: int) -> Row:
    """Turn the episode into a row with the `messages` of one trace: its last branch, and then the rest."""
    own = dict(next(iter(_objects(episode["traces"])[trace:]), {}))
    nodes, branch = _objects(own.pop("nodes", None)), list[int]()
    at = len(nodes) - 1
    while at >= 0:
        branch.insert(0, at)
        parent = nodes[at].get("parent")
        at = parent if type(parent) is int and parent < at else -1
    messages = [nodes[at].get("message") for at in branch]
    for at in sorted(set(range(len(nodes))) - set(branch)):
        if isinstance(message := nodes[at].get("message"), dict):
            messages.append(message | {"role": f"{message.get('role')}, on another branch"})
    rest = {name: value for name, value in episode.items() if name != "traces"}
    return rest | own | {"messages": messages or prompt_of(episode)}


def _objects(value: Json) -> list[Row]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _text(value: Json) -> str | None:
    return value if isinstance(value, str) else None


def _scored(reward: Json) -> tuple[float, float]:
    """Give a reward's score and its weight. A bare number weighs 1."""
    parts = reward if isinstance(reward, dict) else {"score": reward}
    return as_reward(parts.get("score")), 1.0 if parts.get("weight") is None else as_reward(parts["weight"])


def _tokens(calls: list[Row]) -> tuple[float, float]:
    """Count input and output tokens. A call's prompt repeats the conversation so far, which counts once."""
    usages = _objects([call.get("usage") for call in calls])
    read = written = before = 0.0
    for usage in usages:
        prompt = as_count(usage.get("prompt_tokens")) + as_count(usage.get("cached_input_tokens"), 0)
        answer = as_count(usage.get("completion_tokens"))
        read, written, before = read + max(prompt - before, 0), written + answer, prompt + answer
    return (read, written) if usages else (nan, nan)
