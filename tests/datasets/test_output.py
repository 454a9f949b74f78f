import json
import os
from pathlib import Path

import pytest

from rollscope.core.errors import InputError
from rollscope.datasets import ProfileConfig, TaskFilter, TaskProfile, profile_rewards, read_profile
from rollscope.datasets.read.output import write_lines
from tests.datasets.files import EXAMPLE_ROLLOUTS, EXAMPLE_TASKS, read, rollout, rollouts_with, task, write

STORED = Path(__file__).parent / "stored"
REWARDS = {0: [1, 1, 1, 1], 1: [1, 0, 0, 0], 2: [0, 0, 0, 0], 3: [1, 1, 1, 0]}


def test_format_1_opens_for_good():
    """Never edit the stored file: it stands for the ones that users have."""
    first, second = read_profile(STORED / "format_1.jsonl")
    assert first.fields == task("2 + 2?", verdict="the task's own")
    assert (first.profile_task, first.verdict, first.avg_reward, first.std_reward) == (0, "mixed", 0.5, 0.5)
    assert (first.pass_rate, first.pass_at_k, first.pass_all_k) == (0.5, {1: 0.5, 2: 1}, {1: 0.5, 2: 0})
    assert (first.avg_output_tokens, first.cut_off_rate) == (30, 0.5)
    assert (second.avg_reward, second.total_samples, second.unscored_samples) == (None, 0, 1)
    assert [first.to_row(), second.to_row()] == read(STORED / "format_1.jsonl")


def test_format_1_with_votes_and_components_opens_for_good():
    (row,) = read_profile(STORED / "format_1_added.jsonl")
    assert row.fields == task("2 + 2?", avg_components="the task's own")
    assert (row.profile_step, row.maj_at_k, row.cut_off_rate) == (7, {3: 0.5}, None)
    assert row.avg_components == {"right": 0.5, "tidy": 1}
    assert [row.to_row()] == read(STORED / "format_1_added.jsonl")


@pytest.mark.parametrize("name", ["profile.jsonl", "new/folder/profile.jsonl.gz"])
def test_a_stored_profile_reads_back_whole(name, profile_of, tmp_path):
    tasks = [{"text": "é \ud83d", "verdict": "guilty", "pass@1": "own", "big": 10**30}]
    profile = profile_of(rollouts_with({0: [0.1, 0.7]}), tasks, pass_threshold=0.5, k=(2,))
    assert profile.write(tmp_path / name) == 1
    (row,) = read_profile(tmp_path / name)
    assert row == next(profile.rows())
    assert row.fields == tasks[0]


def test_profiling_a_profile_leaves_no_stale_figures(profile_of):
    (old,) = profile_of(rollouts_with({0: [1, 0]}), [{"name": "a"}], pass_threshold=1, k=(2,)).rows()
    (new,) = profile_of(rollouts_with({0: [0.5]}), [old.to_row()]).rows()
    assert new.fields == {"name": "a"}
    assert not new.to_row().keys() & {"pass_rate", "pass@2", "profile_shadowed"}


def test_a_newer_format_and_a_file_that_is_no_profile_are_refused(tmp_path):
    newer = write(tmp_path / "newer", [{"avg_reward": 1, "total_samples": 1, "profile_format": 2}])
    with pytest.raises(InputError, match="needs a newer rollscope"):
        list(read_profile(newer))
    with pytest.raises(InputError, match="is not a profile"):
        list(read_profile(write(tmp_path / "rollouts", [rollout(0, 1)])))


@pytest.mark.parametrize(
    ("keep", "kept"),
    [
        (None, [1, 3]),
        (TaskFilter(only=("always_fails", "always_passes")), [0, 2]),
        (TaskFilter(min_pass_rate=0.25, max_pass_rate=0.5), [1]),
        (TaskFilter(max_pass_rate=0), [2]),
        (TaskFilter(only=("mixed",), min_pass_rate=0.75), [3]),
    ],
)
def test_a_subset_copies_task_lines_unchanged(keep, kept, profile_of, tmp_path):
    lines = [f'{{"n":{n},  "price":1.50}}' for n in REWARDS]
    assert profile_of(rollouts_with(REWARDS), lines).write_subset(tmp_path / "subset", keep) == len(kept)
    assert (tmp_path / "subset").read_text().splitlines() == [lines[n] for n in kept]


def test_without_a_task_file_no_rollouts_outcome_enters_a_row(profile_of):
    (row,) = profile_of([rollout(0, 1, response={}, extracted_answer="4", **task("q"))]).rows()
    assert row.fields == task("q", _ng_task_index=0)


def test_an_input_is_never_written_over(tmp_path):
    rollouts, tasks = write(tmp_path / "r", rollouts_with(REWARDS)), write(tmp_path / "t", [{"n": 0}])
    (tmp_path / "soft").symlink_to(rollouts)
    os.link(tasks, tmp_path / "hard")
    profile = profile_rewards(rollouts, tasks, ProfileConfig())
    for name in ("r", "t", "soft", "hard"):
        for method in (profile.write, profile.write_subset):
            with pytest.raises(InputError, match="is an input"):
                method(tmp_path / name)
    assert (read(rollouts), read(tasks)) == (rollouts_with(REWARDS), [{"n": 0}])


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path):
    def lines():
        yield b"new"
        raise KeyboardInterrupt

    (tmp_path / "out").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_lines(tmp_path / "out", lines())
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"out": "old"}


def test_a_file_may_grow_after_it_was_read_but_not_change(tmp_path):
    path = tmp_path / "r"
    profile = profile_rewards(write(path, [rollout(0, 1)]))
    with path.open("a") as file:
        file.write(json.dumps(rollout(1, 1)))
    assert next(profile.rows()).fields == {"_ng_task_index": 0}
    path.write_text("{}")
    with pytest.raises(InputError, match="has changed"):
        next(profile.rows())


def test_added_fields_never_take_over_a_tasks_own(profile_of):
    own = {"maj@2": "mine", "avg_components": {"a": 1}}
    old = {**own, "avg_reward": 1.0, "total_samples": 1, "profile_format": 1}
    assert (TaskProfile.from_row(old).fields, TaskProfile.from_row(old).to_row()) == (own, old)
    rows = [rollout(0, 1, extracted_answer="4", reward_components={"b": 0.5})] * 2
    (row,) = profile_of(rows, [own], k=(2,)).rows()
    assert (row.fields, row.maj_at_k, row.avg_components) == (own, {2: 1}, {"b": 0.5})
    assert TaskProfile.from_row(row.to_row()) == row


def test_a_file_that_is_rewritten_larger_is_not_read_by_its_old_offsets(tmp_path):
    profile = profile_rewards(write(tmp_path / "r", [rollout(0, 1)]))
    write(tmp_path / "r", [rollout(1, 0), rollout(0, 1)])
    with pytest.raises(InputError, match="has changed"):
        next(profile.rows())


@pytest.mark.parametrize("release", ["87903cc", "2bb33f5"])
def test_the_profile_that_a_release_stored_opens_whole(release):
    path = Path(__file__).parent / "stored" / f"release_{release}.jsonl"
    assert [row.to_row() for row in read_profile(path)] == read(path)
    today = profile_rewards(EXAMPLE_ROLLOUTS, EXAMPLE_TASKS, ProfileConfig(pass_threshold=1, k=(1, 4)))
    assert [row.to_row() for row in today.rows()][:2] == read(path)
