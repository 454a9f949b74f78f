"""Small task and rollout files for the tests of datasets, the viewer and their commands."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "data"
EXAMPLE_ROLLOUTS, EXAMPLE_TASKS = str(EXAMPLE / "rollouts.jsonl"), str(EXAMPLE / "tasks.jsonl")

_samples = os.environ.get("ROLLSCOPE_SAMPLES")
_folders = sorted(file.parent for file in Path(_samples).glob("*/example.jsonl")) if _samples else []
_skipped = pytest.param(None, marks=pytest.mark.skip(reason="ROLLSCOPE_SAMPLES names no NeMo Gym data"))
each_sample = pytest.mark.parametrize(
    "sample", [pytest.param(folder, id=folder.name) for folder in _folders] or [_skipped]
)


def task(question, **fields):
    return {"responses_create_params": {"input": [{"role": "user", "content": question}]}, **fields}


def rollout(index, reward, **fields):
    return {"_ng_task_index": index, "reward": reward, **fields}


def rollouts_with(rewards_by_task):
    return [rollout(index, reward) for index, rewards in rewards_by_task.items() for reward in rewards]


def jsonl(rows):
    """A string among the rows is written as it stands."""
    return "".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows)


def write(path, rows):
    path.write_bytes(jsonl(rows).encode())
    return str(path)


def as_parquet(path, rows):
    import pyarrow as pa
    import pyarrow.parquet as pq

    pq.write_table(pa.Table.from_struct_array(pa.array(rows)), path)
    return str(path)


def read(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def notes(profile):
    return " ".join(profile.summary["notes"])


def verl_task(question, truth, **fields):
    prompt = [{"role": "user", "content": question}]
    return {"prompt": prompt, "reward_model": {"style": "rule", "ground_truth": truth}, **fields}


def verl_rollout(question, truth, score, step=1, **fields):
    """As verl decodes a prompt: the chat template's words stay, and its special tokens go."""
    text = f"system\nYou are a helpful assistant.\nuser\n{question}\nassistant\n"
    return {"input": text, "output": "...", "gts": truth, "score": score, "step": step, **fields}


def trl_rows(step, prompts, scores, weights=None, scale="group"):
    """A step of TRL's GRPOTrainer, in float32. `scores` has a row of rollouts for each prompt."""
    scores = {name: np.array(score, np.float32) for name, score in scores.items()}
    parts = np.array([np.float32((weights or {}).get(name, 1)) * score for name, score in scores.items()])
    rewards = np.where(np.isnan(parts).all(axis=0), np.nan, np.nansum(parts, axis=0))
    advantages = rewards - np.nanmean(rewards, axis=1, keepdims=True)
    if scale != "none":
        advantages /= np.nanstd(rewards, 1 if scale == "group" else None, ddof=1, keepdims=True) + 1e-4
    return [
        {"step": step, "prompt": prompts[at[0]], "completion": f"answer {at}"}
        | {name: float(score[at]) for name, score in scores.items()}
        | {"advantage": float(np.nan_to_num(advantages[at]))}
        for at in np.ndindex(rewards.shape)
    ]


def episode(index, *traces, **fields):
    """A line of verifiers' traces.jsonl."""
    data = {"idx": index, "prompt": f"question {index}"}
    return {"env": {"id": "sums"}, "task": {"data": data}, "ok": True, "traces": list(traces), **fields}


def trace(rewards, **fields):
    scored = {name: {"score": score, "weight": weight} for name, (score, weight) in rewards.items()}
    return {"agent": {"name": "agent", "trainable": True}, "ok": True, "rewards": scored, **fields}
