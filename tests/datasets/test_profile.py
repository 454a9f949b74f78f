import json
import random
import statistics
from itertools import combinations

import numpy as np
import pytest
from scipy import stats

from rollscope.core.errors import InputError
from rollscope.datasets import TaskFilter, profile_rewards
from rollscope.datasets.profile.estimates import interval_of_mean, pass_chances
from tests.datasets.files import each_sample, read, rollout, rollouts_with


def test_a_row_has_its_own_fields_and_unrounded_figures(profile_of):
    own = {"question": "q", "nested": {"a": [1, None]}}
    (row,) = profile_of(rollouts_with({0: [1, 0.25, 0.5]}), [own], pass_threshold=0.5, k=(1, 2, 4)).rows()
    assert row.to_row() == {
        **own,
        "profile_task": 0,
        "verdict": "mixed",
        "avg_reward": 1.75 / 3,
        "std_reward": pytest.approx(statistics.pstdev([1, 0.25, 0.5]), rel=1e-14),
        "min_reward": 0.25,
        "max_reward": 1,
        "total_samples": 3,
        "unscored_samples": 0,
        "pass_rate": 2 / 3,
        "pass_rate_total": 3,
        "pass_rate_passed": 2,
        "pass_threshold": 0.5,
        "cut_off_samples": None,
        "cut_off_rate": None,
        "pass@1": 2 / 3,
        "pass@2": 1,
        "pass^1": 2 / 3,
        "pass^2": 1 / 3,
        "profile_format": 1,
    }


def test_pass_at_k_outside_its_domain(profile_of):
    profile = profile_of(rollouts_with({0: [1, 0, 0, 0]}), k=(2, 5))
    assert next(profile.rows()).pass_at_k == {2: 0.5}
    expected = {"pass@2": 0.5, "pass@2_ineligible": 0, "pass@5": None, "pass@5_ineligible": 1}
    assert expected.items() <= profile.summary.items()
    assert "profile/pass@5" not in profile.report()


def test_pass_chances_agree_with_trying_every_draw():
    for scored in range(1, 8):
        for passes in range(scored + 1):
            for k in range(1, scored + 1):
                draws = list(combinations([True] * passes + [False] * (scored - passes), k))
                expected = statistics.fmean(map(any, draws)), statistics.fmean(map(all, draws))
                assert pass_chances(scored, passes, k) == pytest.approx(expected)
    assert pass_chances(5000, 1, 2500) == (0.5, 0)


@pytest.mark.parametrize(
    ("rewards", "settings", "verdicts"),
    [
        ([[0, 1], [1, 1], [0, 0], [1, None], [None]], {}, "mixed always_passes always_fails too_few too_few"),
        ([[0.2, 0.6], [0.1] * 3, [1, 1]], {}, "mixed constant constant"),
        ([[0.2, 0.5], [0.1] * 3, [0.5, 2]], {"pass_threshold": 0.5}, "mixed always_fails always_passes"),
        ([[0, 0], [-1, 0]], {"pass_threshold": 0}, "always_passes mixed"),
        ([[0, 1], [0, 1, 1]], {"min_rollouts": 3}, "too_few mixed"),
    ],
)
def test_verdicts(rewards, settings, verdicts, profile_of):
    profile, verdicts = profile_of(rollouts_with(dict(enumerate(rewards))), **settings), verdicts.split()
    assert [row.verdict for row in profile.rows()] == verdicts
    for name, share in profile.summary["verdicts"].items():
        assert share == verdicts.count(name) / len(verdicts)
        assert profile.report()[f"profile/verdict/{name}"] == share
    json.dumps([profile.summary, *(row.to_row() for row in profile.rows())], allow_nan=False)


def test_graded_rewards_get_no_pass_figures_without_a_threshold(profile_of):
    rows = rollouts_with({0: [0.5, 2]})
    unasked = profile_of(rows)
    assert not [name for name in next(unasked.rows()).to_row() if name.startswith("pass")]
    with pytest.raises(InputError, match="--pass-threshold"):
        unasked.rows(TaskFilter(min_pass_rate=0.1))
    asked = profile_of(rows, k=(1,)).summary
    assert (asked["pass@1"], "--pass-threshold" in asked["notes"][0]) == (None, True)


def test_no_cancellation_and_no_drift(profile_of):
    rng = random.Random(0)
    large = [1e9 + rng.gauss(0, 0.01) for _ in range(200)]
    varied, equal = profile_of(rollouts_with({0: large, 1: [0.1] * 3})).rows()
    assert varied.std_reward == pytest.approx(statistics.pstdev(large), rel=1e-5)
    assert (equal.avg_reward, equal.std_reward) == (0.1, 0)


def test_means_and_intervals_are_over_tasks_not_pooled_rollouts(profile_of):
    summary = profile_of(rollouts_with({0: [1] * 900, 1: [0] * 100})).summary
    assert (summary["pass@1"], summary["pass@1_interval"]) == (0.5, [0, 1])


@pytest.mark.parametrize("size", [60, 1500])
def test_intervals_agree_with_scipy(size):
    values = np.random.default_rng(0).beta(1, 3, size)
    low, high = stats.bootstrap(
        [values], np.mean, method="percentile", n_resamples=2000, rng=0
    ).confidence_interval
    assert interval_of_mean(values) == pytest.approx([low, high], abs=0.06 * (high - low))


def test_breakdown_by_agent_splits_a_shared_task(profile_of):
    runs = [("a", 0, 1), ("a", 0, 1), ("b", 0, 0), ("b", 1, 1), ("b", 0, 0)]
    summary = profile_of([rollout(n, reward, agent_ref={"name": name}) for name, n, reward in runs]).summary
    found = {name: (group["tasks"], group["pass@1"]) for name, group in summary["breakdown"].items()}
    assert (summary["tasks"], summary["by"], found) == (2, "agent", {"a": (1, 1), "b": (2, 0.5)})


def test_breakdown_by_a_column_of_the_task_file(profile_of):
    rows, tasks = rollouts_with({0: [1], 1: [0], 2: [1]}), [{"info": {"level": n}} for n in (10, 9, None)]
    groups = profile_of(rows, tasks, by="info.level").summary["breakdown"]
    assert [(name, group["avg_reward"]) for name, group in groups.items()] == [
        ("9", 0),
        ("10", 1),
        ("(none)", 1),
    ]
    with pytest.raises(InputError, match=r"(?s)'levl'.*info\.level"):
        profile_of(rows, tasks, by="levl")


@each_sample
def test_every_sample_profiles(sample):
    path = sample / "example_rollouts.jsonl"
    profile, rewards = profile_rewards(path), sorted(row["reward"] for row in read(path))
    assert sorted(row.avg_reward for row in profile.rows()) == rewards
    if sample.name in ("workplace_assistant", "math_advanced_calculations"):  # rollouts of other tasks
        with pytest.raises(InputError, match="no scored rollout matches"):
            profile_rewards(path, sample / "example.jsonl")
    else:
        joined = profile_rewards(path, sample / "example.jsonl")
        assert [row.fields for row in joined.rows()] == read(sample / "example.jsonl")
        assert sorted(row.avg_reward for row in joined.rows()) == rewards


@pytest.mark.parametrize(
    ("rewards", "threshold", "verdict"),
    [
        ([0.1 + 0.2, 0.3], None, "constant"),
        ([0.1 + 0.2 - 0.3, 0, 0.5 - 0.5], None, "always_fails"),
        ([float(np.cumsum([0.1] * 10)[-1]), 1], 1, "always_passes"),
        ([float(np.float32(0.7)), 0.7], 0.7, "always_passes"),
        ([0.9999999, 1], 1, "mixed"),
        ([1e-9, 2e-9], None, "mixed"),
        ([1e7, 1e7 + 1], None, "mixed"),
    ],
)
def test_rounding_is_no_difference_and_a_small_difference_is_one(rewards, threshold, verdict, profile_of):
    profile = profile_of(rollouts_with({0: rewards}), pass_threshold=threshold)
    assert next(profile.rows()).verdict == verdict
    assert profile.summary["no_signal_rate"] == (verdict != "mixed")
    assert profile.summary.get("pass@1") == {"always_passes": 1, "always_fails": 0}.get(
        verdict, threshold and 0.5
    )


def test_k_does_not_change_the_verdicts_of_graded_rewards(profile_of):
    rows = rollouts_with({0: [0.2, 0.6], 1: [0.5, 0.5]})
    profile = profile_of(rows, k=(2,))
    assert [row.verdict for row in profile.rows()] == ["mixed", "constant"]
    assert profile.report()["profile/verdict/mixed"] == 0.5


def test_maj_at_k_agrees_with_trying_every_draw(profile_of):
    rng, ks = random.Random(0), (2, 3, 4, 7)
    tasks = [rng.choices(["right", "also right", "a", "b", "c", None], k=7) for _ in range(40)]
    rows = [
        rollout(n, "right" in (answer or ""), extracted_answer=answer)
        for n, answers in enumerate(tasks)
        for answer in answers
    ]

    def vote(draw):
        winners = statistics.multimode(filter(None, draw))
        return sum("right" in winner for winner in winners) / max(len(winners), 1)

    profile = profile_of(rows, k=(1, *ks, 8))
    expected = [{k: statistics.fmean(map(vote, combinations(answers, k))) for k in ks} for answers in tasks]
    assert [row.maj_at_k for row in profile.rows()] == [pytest.approx(chances) for chances in expected]
    assert profile.summary["maj@4"] == pytest.approx(statistics.fmean(chances[4] for chances in expected))
    assert profile.summary["maj@8"] is None


def test_maj_at_k_needs_answers(profile_of):
    rows = [rollout(0, n, out={"final": n}) for n in (1, 1, 0)]
    assert "maj@3" not in profile_of(rows, k=(3,)).summary
    assert profile_of(rows, k=(3,), answer_key="out.final").summary["maj@3"] == 1
    mistyped = profile_of(rows, k=(3,), answer_key="out.finl")
    assert (mistyped.summary.get("maj@3"), next(mistyped.rows()).maj_at_k) == (None, {})
    assert "out.finl" in mistyped.summary["notes"][0]
