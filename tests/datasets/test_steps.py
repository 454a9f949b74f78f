"""Figures by step: live, from a finished file, and from a growing one."""

import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollscope.core.errors import InputError
from rollscope.core.records import Record
from rollscope.datasets import LiveProfile, ProfileConfig, profile_rewards
from rollscope.datasets.live import follow
from rollscope.datasets.live.follow import Follower
from rollscope.loggers import MemoryLogger
from tests.datasets.files import as_parquet, jsonl, rollout, verl_rollout, write

ROLLOUT = st.tuples(
    st.sampled_from([0, 1, "a"]),
    st.sampled_from([None, 0, 1, 0.3, 0.1 + 0.2, -2]),
    st.integers(0, 500),
    st.booleans(),
    st.none() | st.floats(-1, 1),
    st.sampled_from([None, "x", 4]),
)


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.lists(st.lists(ROLLOUT, max_size=12), min_size=1, max_size=4), st.sampled_from([None, 0.3]))
def test_live_figures_equal_the_offline_profiles(tmp_path_factory, steps, threshold):
    config, rows, logged = ProfileConfig(pass_threshold=threshold, k=(1, 3)), [], []
    with LiveProfile(config=config) as live:
        for step, rollouts in enumerate(steps):
            rollouts = [(0, 0.5, 1, False, 0, "x"), *rollouts]
            ids, rewards, lengths, cuts, parts, answers = zip(*rollouts, strict=True)
            extras = {"lengths": lengths, "cut_offs": cuts, "components": {"p": parts}, "answers": answers}
            logged.append(live.log(step, ids, rewards, **extras))
            rows += [
                rollout(task, reward, step=step, is_truncated=cut, extracted_answer=answer)
                | {"usage": {"completion_tokens": length}, "reward_components": {"p": part}}
                for task, reward, length, cut, part, answer in rollouts
            ]
    path = tmp_path_factory.getbasetemp() / "steps"
    curves = profile_rewards(write(path, rows), config=config).curves()
    assert [Record(step).add(report).scalars for step, report in curves] == list(map(pytest.approx, logged))
    last = profile_rewards(write(path, [row for row in rows if row["step"] == step]), config=config).report()
    shared = {key: value for key, value in logged[-1].items() if "/progress/" not in key}
    assert {key: last[key] for key in shared} == pytest.approx(shared)


def test_the_figures_of_a_step():
    rewards = np.array(
        [[1, 1, 1, 1], [1, 0, 0, 0], [0, 0, 0, np.nan], [1, np.nan, np.nan, np.nan]], np.float32
    )
    lengths = np.where(rewards == 1, 10, 30)
    with LiveProfile([memory := MemoryLogger()], ProfileConfig(k=(1, 2)), prefix="train") as live:
        figures = live.log(
            5, np.arange(4), rewards, lengths=lengths, cut_offs=lengths > 20, metrics={"loss": 2}
        )
    expected = {
        "no_signal_rate": 2 / 3,
        "pass@1": 2.25 / 4,
        "pass@2": 0.5,
        "unscored": 4,
        "cut_off_rate": 10 / 16,
    }
    expected |= {"avg_output_tokens_passed": 10, "avg_output_tokens_failed": 30}
    assert {name: figures[f"train/{name}"] for name in expected} == pytest.approx(expected)
    assert [(record.step, record.scalars) for record in memory.records] == [(5, figures)]
    assert figures["loss"] == 2


def test_which_tasks_become_solved_and_which_stay_unsolved():
    passes = {"learnt": (0, 1, 2), "easy": (2, 2, 2), "hard": (0, 0, 0), "lost": (0, 2, 1)}
    with LiveProfile([memory := MemoryLogger()]) as live:
        for step in range(3):
            figures = live.log(step, list(passes), [[n[step] > 0, n[step] > 1] for n in passes.values()])
    assert (live.solved, live.unsolved) == ({"learnt": 2}, {"hard": 3})
    names = ("newly_solved", "no_longer_solved", "solved", "unsolved")
    assert [figures[f"profile/progress/{name}"] for name in names] == [1, 1, 1, 1]
    table = memory.records[-1].tables["profile/progress/tasks"]
    assert table.rows == (("learnt", "solved", 2, 3), ("hard", "unsolved", 0, 3))


def test_graded_rewards_without_a_threshold_warn_once_and_still_show_the_signal():
    with LiveProfile() as live, pytest.warns(UserWarning, match="pass_threshold") as caught:
        figures = [live.log(step, [0, 1], [[0.5, 0.5], [0.2, 0.3]]) for step in (0, 1)]
    assert (len(caught), figures[1]["profile/no_signal_rate"], "profile/pass@1" in figures[1]) == (
        1,
        0.5,
        False,
    )


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"step": 0}, "`step` must be a whole number of at least 1"),
        ({"ids": [0]}, "1 ids, rewards"),
        ({"ids": [0, None]}, r"ids\[1\]"),
        ({"rewards": ["good", 1]}, "`rewards` must be an array of numbers"),
        ({"lengths": [[1, 2]]}, "`lengths` has the shape"),
        ({"cut_offs": [512, 0]}, "true or false"),
        ({"components": {"a": [1]}}, "'a'.* has the shape"),
        ({"answers": ["a"]}, "`answers` has the shape"),
    ],
)
def test_a_wrong_call_is_named_and_changes_nothing(wrong, message):
    with LiveProfile() as live:
        live.log(0, [0, 0], [0, 0])
        with pytest.raises(InputError, match=message):
            live.log(**{"step": 1, "ids": [0, 0], "rewards": [0, 0], **wrong})
        live.log(1, [0, 0], [0, 0])
        assert live.unsolved == {0: 2}


def test_a_live_profile_does_not_import_jax():
    script = "import sys, rollscope.datasets as d; d.LiveProfile().log(0, [0], [1])"
    script += "; sys.exit('jax' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def polled(follower, **options):
    return [(step, report["profile/reward/mean"]) for step, report in follower.poll(**options)]


def test_following_a_file_gives_each_step_when_it_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(follow, "QUIET_SECONDS", 1000)
    (path := tmp_path / "r").touch()
    follower = Follower([str(path)], None, ProfileConfig())

    def append(text):
        with path.open("a") as file:
            file.write(text)
        return polled(follower)

    first, second = (jsonl([rollout(0, n, step=step) for n in (1, 0)]) for step in (1, 2))
    assert [polled(follower), append(first), append(second[:9]), append(second[9:])] == [
        [],
        [],
        [],
        [(1, 0.5)],
    ]
    monkeypatch.setattr(follow, "QUIET_SECONDS", 0)
    assert [polled(follower), polled(follower)] == [[(2, 0.5)], []]
    assert append(jsonl([rollout(1, 1, step=1)])) == [(1, 0.75), (2, 0.5)]
    assert follower.profile().summary == profile_rewards(path).summary
    write(path, [rollout(0, 0, step=1)] * 9)
    assert polled(follower) == [(1, 0)]
    assert "has changed" in " ".join(follower.remarks())


def test_following_a_folder_waits_for_a_whole_parquet_file(tmp_path, monkeypatch):
    monkeypatch.setattr(follow, "QUIET_SECONDS", 0)
    follower, path = Follower([str(tmp_path)], None, ProfileConfig()), tmp_path / "2.parquet"
    write(tmp_path / "1.jsonl", [verl_rollout("q", "4", 0, step=1)])
    as_parquet(path, [verl_rollout("q", "4", 1, step=2)])
    path.write_bytes((whole := path.read_bytes())[:100])
    assert polled(follower) == [(1, 0)]
    path.write_bytes(whole)
    assert polled(follower) == [(2, 1)]


def test_a_verl_rollout_that_arrives_in_two_writes_counts_once(tmp_path):
    rows = [verl_rollout("q", "4", part, uid=f"p_0_{part}") for part in (0, 1)]
    follower = Follower([write(tmp_path / "r", rows[:1])], None, ProfileConfig())
    polled(follower)
    write(tmp_path / "r", rows)
    assert polled(follower, is_last=True) == [(1, 1)]
