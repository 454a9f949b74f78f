import pytest

from rollscope.core.errors import InputError
from rollscope.datasets import compare_profiles
from tests.datasets.files import rollouts_with, task, write


def test_changes_are_paired_by_task(profile_of):
    before = profile_of(rollouts_with({0: [0, 0], 1: [1, 0], 2: [1, 1], 3: [1, 1], 5: [None]}))
    after = profile_of(rollouts_with({4: [0, 0], 2: [1, 1], 1: [0, 0], 0: [1, 1], 5: [1]}))
    comparison = compare_profiles(before, after)
    assert [(task.task, task.change) for task in comparison.tasks] == [("0", 1), ("1", -0.5), ("2", 0)]
    summary = comparison.summary
    assert {summary[name] for name in ("improved", "worsened", "unchanged", "only_before", "only_after")} == {
        1
    }
    assert summary["changes"]["pass@1"]["change"] == pytest.approx(1 / 6)
    assert {"before": "mixed", "after": "always_fails", "tasks": 1} in summary["verdict_changes"]
    assert "Left out 1 task" in summary["notes"][0]


def test_a_subset_is_matched_by_prompt_although_it_is_renumbered(profile_of):
    before = profile_of(rollouts_with({0: [1], 1: [0], 2: [0]}), [task(name) for name in "abc"])
    after = profile_of(rollouts_with({0: [1], 1: [1]}), [task("c"), task("new")])
    assert [(task.task, task.change) for task in compare_profiles(before, after).tasks] == [("2", 1)]


def test_the_same_tasks_under_a_new_template_are_matched_by_id(profile_of):
    before, after = (profile_of(rollouts_with({0: [n]}), [task(f"Template {n}: q")]) for n in (0, 1))
    summary = compare_profiles(before, after).summary
    assert summary["improved"] == 1
    assert "paired by id" in summary["notes"][0]


def test_two_verl_steps_are_matched(profile_of):
    before, after = (profile_of([{"input": "q", "score": step, "step": step}]) for step in (0, 1))
    assert compare_profiles(before, after).summary["improved"] == 1


def test_pass_figures_of_different_thresholds_are_not_compared(profile_of):
    before, after = (profile_of(rollouts_with({0: [0.4, 0.6]}), pass_threshold=level) for level in (0.3, 0.5))
    summary = compare_profiles(before, after).summary
    assert list(summary["changes"]) == ["avg_reward"]
    assert "thresholds differ" in summary["notes"][0]


def test_a_profile_that_nemo_gym_wrote(profile_of, tmp_path):
    theirs = write(tmp_path / "theirs", [task("q", avg_reward=0.25, total_samples=4)])
    assert compare_profiles(theirs, profile_of([task("q", reward=1)])).tasks[0].change == 0.75
    with pytest.raises(InputError, match="no scored task in common"):
        compare_profiles(theirs, profile_of([task("other", reward=1)]))
