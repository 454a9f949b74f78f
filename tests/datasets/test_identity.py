"""Which rollouts are of one task, and which are one rollout."""

import json
import math

import pytest

from rollscope.datasets import ProfileConfig, profile_rewards
from rollscope.datasets.formats import scan
from tests.datasets.files import episode, notes, rollout, task, trace, verl_rollout, write


def verdicts(profile):
    return [row.verdict for row in profile.rows()]


def group(question, *rewards, **fields):
    return [rollout(0, x, _ng_rollout_index=n, **task(question), **fields) for n, x in enumerate(rewards)]


@pytest.fixture
def of_files(tmp_path):
    def run(*files, **settings):
        paths = [write(tmp_path / str(number), rows) for number, rows in enumerate(files)]
        return profile_rewards(paths, config=ProfileConfig(**settings))

    return run


def test_one_id_for_two_prompts_in_two_files_is_two_tasks(of_files):
    profile = of_files(group("a", 1, 1), group("b", 0, 0))
    assert [(row.profile_task, row.verdict) for row in profile.rows()] == [
        (0, "always_passes"),
        ("0#2", "always_fails"),
    ]
    assert "different prompts" in notes(profile)
    assert verdicts(of_files(group("a", 1, 1), group("b", 0, 0), task_key="_ng_task_index")) == ["mixed"]


@pytest.mark.parametrize("by", [None, "level"])
def test_one_id_for_two_prompts_of_two_agents_is_two_tasks(by, profile_of):
    first, second = ({"agent_ref": {"name": name}, "level": 1} for name in "xy")
    assert verdicts(profile_of(group("a", 1, 1, **first) + group("b", 0, 0, **second), by=by)) == [
        "always_passes",
        "always_fails",
    ]
    (shared,) = profile_of(group("a", 1, 1, **first) + group("a", 0, 0, **second), by=by).rows()
    assert shared.total_samples == 4


def test_another_spelling_of_a_prompt_or_none_is_the_same_task(of_files):
    respelled = {"responses_create_params": {"input": "a"}}
    profile = of_files([rollout(0, 1)], group("a", 1), [rollout(0, 0, **respelled)])
    assert (verdicts(profile), notes(profile)) == (["mixed"], "")


def test_within_a_file_the_id_holds_and_other_prompts_are_pointed_out(profile_of):
    profile = profile_of(group("a", 1, 1, level=1) + group("b", 0, 0, level=2), by="level")
    assert [row.total_samples for row in profile.rows()] == [4]
    profile = profile_of(group("a", 1, 1) + group("b", 0, 0))
    assert (profile.summary["rollouts"], "different prompts in one file" in notes(profile)) == (4, True)


def test_verl_rows_that_differ_in_gts_or_uid_prefix_are_two_tasks(profile_of):
    by_truth = [verl_rollout("q", truth, score) for truth, score in (("3", 1), ("5", 0)) * 2]
    by_uid = [
        verl_rollout("q", "3", score, uid=f"{p}_{n}_0") for n in (0, 1) for p, score in (("a", 1), ("b", 0))
    ]
    for rows in by_truth, by_uid:
        assert verdicts(profile_of(rows)) == ["always_passes", "always_fails"]


def test_a_verl_task_keeps_its_name_from_step_to_step(profile_of):
    draws = [(1, "3", "a"), (1, "5", "b"), (2, "5", "c"), (2, "3", "d")]
    rows = profile_of([verl_rollout("q", truth, 1, step, uid=f"{p}_0_0") for step, truth, p in draws]).rows()
    assert len({(row.profile_task, row.fields["gts"]) for row in rows}) == 2


@pytest.mark.parametrize("name", [{"_ng_task_index": 0}, {"example_id": 0}, {"prompt": "q"}])
def test_steps_are_kept_apart_in_any_format(name, profile_of):
    rows = [{**name, "step": step, "at": {"n": step}, "reward": step} for step in (0, 0, 1, 1)]
    for key in None, "at.n":
        profile = profile_of(rows, step_key=key)
        assert (verdicts(profile), "--step-key none" in notes(profile)) == (
            ["always_fails", "always_passes"],
            True,
        )
    assert verdicts(profile_of(rows, step_key="none")) == ["mixed"]


@pytest.mark.parametrize("span_bytes", [300, 2**20])
def test_a_rollout_that_appears_twice_counts_once(span_bytes, profile_of, monkeypatch):
    monkeypatch.setattr(scan, "SPAN_BYTES", span_bytes)
    rows = group("a", math.nan, *[0, 1] * 20)
    respelled = json.dumps(rows[2], separators=(",", ":"))
    profile = profile_of([*rows, rows[0], respelled, rows[40], rows[1] | {"reward": 1}])
    expected = {"rollouts": 41, "unscored": 1, "duplicates": 4, "avg_reward": 0.5}
    assert expected.items() <= profile.summary.items()
    assert "4 duplicate rollouts" in notes(profile)


def test_a_retry_is_not_lost_to_its_failed_attempt(profile_of):
    (row,) = profile_of(group("a", 0, _ng_failure_class="timeout") + group("a", 1)).rows()
    assert (row.avg_reward, row.total_samples, row.unscored_samples) == (1, 1, 1)


def test_shards_that_overlap_count_once_and_two_runs_count_twice(of_files):
    run, other_run = group("a", 1, 0, response="x"), group("a", 1, 0, response="y")
    assert of_files(run, run[1:]).summary["rollouts"] == 2
    assert of_files(run, other_run).summary["rollouts"] == 4


def test_a_coarser_task_key_makes_no_duplicates(profile_of):
    rows = [rollout(index, 1, _ng_rollout_index=0, topic="t") for index in (0, 1, 1)]
    assert profile_of(rows, task_key="topic").summary["rollouts"] == 2


@pytest.mark.parametrize(
    "row",
    [
        lambda step, n: rollout(0, step - 1, _ng_rollout_index=n, step=step),
        lambda step, n: verl_rollout("q", "4", step - 1, step, uid=f"drawn-at-{step}_{n}_0"),
    ],
)
def test_pooled_steps_lose_no_rollout_and_split_no_task(row, profile_of):
    rows = [row(step, n) for step in (1, 2) for n in (0, 1)]
    (pooled,) = profile_of(rows, step_key="none").rows()
    assert (pooled.total_samples, pooled.verdict) == (4, "mixed")


@pytest.mark.parametrize("field", ["task_id", "problem_id", "uid"])
@pytest.mark.parametrize("row", [lambda text: task(text, reward=1), lambda text: verl_rollout(text, "4", 1)])
def test_an_id_names_the_task_though_each_prompt_has_its_own_sandbox(row, field, of_files):
    rows = [row(f"Fix bug {n % 3} in /tmp/box-{n}") | {field: f"bug-{n % 3}"} for n in range(12)]
    for files in [rows], [rows[:6], rows[6:]]:
        assert [found.total_samples for found in of_files(*files).rows()] == [4, 4, 4]


@pytest.mark.parametrize("name", [lambda n: f"rollout {n}", lambda n: "sums"])
@pytest.mark.parametrize("field", ["task_id", "uid"])
def test_an_id_of_each_rollout_or_of_a_whole_set_names_no_task(field, name, profile_of):
    rows = [task(f"question {n % 3}", reward=1, **{field: name(n)}) for n in range(12)]
    assert [row.total_samples for row in profile_of(rows).rows()] == [4, 4, 4]


@pytest.mark.parametrize(
    "row",
    [
        lambda env, score: episode(0, trace({"right": (score, 1)}), env={"id": env}),
        lambda env, score: {"example_id": 0, "task": env, "prompt": env, "completion": [], "reward": score},
        lambda env, score: {"example_id": 0, "info": {"env_id": env}, "completion": [], "reward": score},
    ],
)
def test_two_envs_that_count_from_zero_have_their_own_tasks(row, profile_of):
    profile = profile_of([row("sums", 1), row("code", 0)] * 2)
    assert (verdicts(profile), list(profile.summary["breakdown"])) == (
        ["always_passes", "always_fails"],
        ["code", "sums"],
    )
