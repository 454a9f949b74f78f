import json
import math

import pytest

from tests.datasets.files import rollout, task


def test_a_failure_is_unscored_and_never_zero(profile_of):
    rows = [rollout(0, 1), rollout(0, 0), {"_ng_task_index": 0}, rollout(0, None)]
    profile = profile_of([*rows, rollout(0, 1, mask_sample=True)])
    (row,) = profile.rows()
    assert (row.avg_reward, row.total_samples, row.unscored_samples) == (0.5, 2, 3)
    assert (profile.summary["rollouts"], profile.summary["unscored"]) == (5, 3)


@pytest.mark.parametrize(
    ("fields", "reward"),
    [
        ({"reward": True}, 1),
        ({"reward": "False"}, 0),
        ({"reward": " -0.25 "}, -0.25),
        ({"reward": math.nan}, None),
        ({"reward": -math.inf}, None),
        ({"reward": 10**400}, None),
        ({"reward": "NaN"}, None),
        ({"reward": ""}, None),
        ({"reward": 0.5, "mask_sample": "false"}, 0.5),
        ({"reward": 0.5, "mask_sample": "True"}, None),
        ({"reward": 0.5, "failure_reason": "timeout", "error": "wrong format"}, 0.5),
        ({"reward": 0.5, "logprob": math.nan, "response": "half an emoji \ud83d"}, 0.5),
        ({"reward": 0.5, "response": {"usage": [1]}, "agent_ref": 3, "responses_create_params": []}, 0.5),
        ({"score": 0.5, **task("q")}, None),
    ],
)
def test_spellings_of_a_reward(fields, reward, profile_of):
    first, _ = profile_of([{"_ng_task_index": 0, **fields}, rollout(1, 1)], strict=True).rows()
    assert first.avg_reward == reward


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (rollout(0, "0,5"), 'the reward is "0,5", not a number'),
        (rollout(0, {"total": 1}), "--reward-key"),
        (rollout(True, 1), "_ng_task_index is true, which is not an index"),
        (rollout(0, 1, response=10**400), "out of range"),
    ],
)
def test_an_ambiguous_value_is_a_bad_line(row, cause, profile_of):
    profile = profile_of([rollout(1, 1), row])
    assert profile.summary["rollouts"] == 1
    assert cause in profile.bad_lines.describe()


def test_spellings_of_an_index(profile_of):
    rows = profile_of([rollout(index, 1) for index in (7, "7", 7.0, " 7", "007")]).rows()
    assert [(row.profile_task, row.total_samples) for row in rows] == [(7, 4), ("007", 1)]


def test_tokens_and_cut_offs(profile_of):
    cut = {"reason": "max_output_tokens"}
    responses = [
        {"usage": {"input_tokens": 10, "output_tokens": 100}, "incomplete_details": cut},
        {"usage": {"prompt_tokens": 20, "completion_tokens": "50"}},
        {"usage": None, "incomplete_details": {"reason": "content_filter"}},
        None,
    ]
    known, unknown = profile_of([*(rollout(0, 1, response=r) for r in responses), rollout(1, 1)]).rows()
    assert (known.avg_input_tokens, known.avg_output_tokens, known.longest_output_tokens) == (15, 75, 100)
    assert (known.cut_off_samples, known.cut_off_rate) == (1, 0.25)
    assert "avg_output_tokens" not in unknown.to_row()


def test_verl_groups_by_input_and_keeps_steps_apart(profile_of):
    rows = [
        {"input": question, "output": "...", "gts": "4", "score": score, "step": step}
        for question, step, score in [("a", 10, 1), ("a", 2, 0), ("b", 2, 1), ("a", 2, 1), ("a", 10, 1)]
    ]
    profile = profile_of([*rows, {"input": "b", "score": 0, "reward": 1, "step": 2}])
    found = [(row.fields["input"], row.profile_step, row.avg_reward) for row in profile.rows()]
    assert found == [("a", 2, 0.5), ("a", 10, 1), ("b", 2, 1)]
    assert (profile.summary["by"], list(profile.summary["breakdown"])) == ("step", ["2", "10"])


def test_a_verl_rollout_of_several_rows_counts_once(profile_of):
    pieces = [("p_0_1", "q, and a turn", 1), ("p_1_0", "q", 0), ("p_0_0", "q", 0), ("plain-uid", "q", 1)]
    profile = profile_of(
        [{"uid": uid, "input": text, "score": score, "step": 1} for uid, text, score in pieces]
    )
    (row,) = profile.rows()
    assert (profile.summary["rollouts"], row.avg_reward) == (3, 2 / 3)


def test_verifiers(profile_of):
    base = {"example_id": 4, "prompt": [{"role": "user", "content": "q"}], "completion": [], "error": None}
    rows = [
        {
            **base,
            "reward": 1.0,
            "is_truncated": True,
            "token_usage": {"input_tokens": 3.0, "output_tokens": 9.0},
        },
        {**base, "reward": 0.0, "is_truncated": False, "error": {"error": "ModelError"}},
    ]
    (row,) = profile_of(rows).rows()
    assert (row.profile_task, row.avg_reward, row.unscored_samples) == (4, 1, 1)
    assert (row.cut_off_rate, row.avg_output_tokens) == (0.5, 9)


def test_any_jsonl_through_dotted_paths(profile_of):
    rows = [
        {"meta": {"id": "a"}, "reward": 9, "response": {"grades": [0, 1]}},
        {"meta.id": "a", "response": {"grades": [0]}},
        {"meta": {"id": "b"}, "reward": 9, "note": math.nan},
        {"meta": {}, "response": {"grades": [1]}},
    ]
    profile = profile_of(rows, task_key="meta.id", reward_key="response.grades.-1")
    assert [(row.profile_task, row.avg_reward) for row in profile.rows()] == [("a", 0.5), ("b", None)]
    assert profile.summary["orphans"] == 1
    assert "1 rollout with no meta.id" in json.dumps(profile.summary["notes"])
