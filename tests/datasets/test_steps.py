"""Figures by step: live, from a finished file, and from a growing one."""

import shutil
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
from rollscope.datasets.profile.summary import breakdown_table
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


def test_each_row_of_rewards_is_a_group_though_two_have_one_id():
    with LiveProfile() as live:
        figures = live.log(2, [7, 7], [[1] * 8, [0] * 8])
        assert (figures["profile/no_signal_rate"], live.solved, live.unsolved) == (1, {}, {})


def test_the_table_of_steps_spans_the_run(profile_of):
    table = breakdown_table(profile_of([rollout(0, 1, step=step) for step in range(60)]).summary, 30)
    assert (len(table.rows), table.rows[0][0], table.rows[-1][0]) == (30, "0", "59")
    assert "30 of 60 steps" in table.note


def test_each_data_source_has_its_own_curves(profile_of):
    rows = [verl_rollout(name, "4", score, data_source=name) for name, score in (("math", 1), ("code", 0))]
    ((_, report),) = profile_of(rows * 2).curves()
    assert [report[f"profile/source/{name}/pass@1"] for name in ("math", "code")] == [1, 0]


def rotate_by_copy(path):
    shutil.copy(path, path.with_name("r-1.jsonl"))
    path.write_text("")


@pytest.mark.parametrize("follows_folder", [False, True])
@pytest.mark.parametrize("step", [lambda n: n, lambda n: None], ids=["steps", "no steps"])
@pytest.mark.parametrize("rotate", [lambda path: path.rename(path.with_name("old.jsonl")), rotate_by_copy])
def test_following_goes_on_through_a_rotation(rotate, step, follows_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(follow, "QUIET_SECONDS", 0)
    rows = [rollout(0, n, step=step(n)) for n in (1, 2, 3)]
    write(path := tmp_path / "r.jsonl", rows[:1])
    follower = Follower([str(tmp_path if follows_folder else path)], None, ProfileConfig())
    points = polled(follower)
    with path.open("a") as file:
        file.write(jsonl(rows[1:2]))
    rotate(path)
    points += polled(follower) + polled(follower)
    write(path, rows[2:])
    points += polled(follower)
    assert [at for at, _ in points] == [1, 2, 3]
    assert sum(row.total_samples for row in follower.profile().rows()) == 3


def test_following_keeps_the_files_that_a_folder_has_dropped(tmp_path, monkeypatch):
    monkeypatch.setattr(follow, "QUIET_SECONDS", 1000)
    follower, points = Follower([str(tmp_path)], None, ProfileConfig()), []
    for step in range(8):
        write(
            tmp_path / f"{step}.jsonl", [verl_rollout("q", "4", step, step, uid=f"p_{n}_0") for n in (0, 1)]
        )
        (tmp_path / f"{step - 3}.jsonl").unlink(missing_ok=True)
        points += polled(follower, is_last=step == 7)
    assert points == [(step, step) for step in range(8)]
    assert [(row.total_samples, row.fields["gts"]) for row in follower.profile().rows()] == [(2, "4")] * 8


@pytest.mark.parametrize("size", [2, 100])
def test_a_parquet_file_that_is_half_written_at_the_end_is_skipped_and_named(size, tmp_path):
    write(tmp_path / "1.jsonl", [verl_rollout("q", "4", 0)])
    as_parquet(path := tmp_path / "2.parquet", [verl_rollout("q", "4", 1, step=2)])
    path.write_bytes(path.read_bytes()[:size])
    follower = Follower([str(tmp_path)], None, ProfileConfig())
    assert polled(follower) + polled(follower, is_last=True) == [(1, 0)]
    assert "2.parquet:1: the whole file" in follower.profile().bad_lines.describe()


def test_following_works_out_each_step_once(tmp_path, monkeypatch):
    monkeypatch.setattr(follow, "QUIET_SECONDS", 0)
    seen, point = [], follow.Curves.point
    monkeypatch.setattr(follow.Curves, "point", lambda *given: seen.append(given[1]) or point(*given))
    (path := tmp_path / "r").touch()
    follower, reports = Follower([str(path)], None, ProfileConfig()), {}
    for step, reward in (0, 0), (1, 1), (1, 0), (2, 1):
        with path.open("a") as file:
            file.write(jsonl([rollout(0, reward, step=step)]))
        reports |= follower.poll()
    assert seen == [0, 1, 1, 2]
    assert [reports[step]["profile/progress/newly_solved"] for step in range(3)] == [0, 0, 1]
