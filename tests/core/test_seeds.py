"""Statistics over seeds, and the final score. `python -m tests.core.test_seeds` prints the coverage."""

import math

import numpy as np
import pytest
from scipy import stats

from rollscope.core.host.scores import RETURN, Scoreboard, Tail, estimate, final_score
from rollscope.core.host.seeds import interquartile_mean, interval, summarize_seeds
from rollscope.core.records import Record

SEEDS = (2, 3, 5, 10)
SHAPES = {
    "normal": lambda rng, size: rng.normal(size=size),
    "exponential": lambda rng, size: rng.exponential(size=size),
    "log-normal": lambda rng, size: rng.lognormal(size=size),
    "30% fail": lambda rng, size: rng.normal(rng.random(size) > 0.3, 0.15),
}


def records_of(*scalars, step=5, **labels):
    return [Record(step, own, run=run, num_runs=len(scalars), **labels) for run, own in enumerate(scalars)]


def coverage(shape, seeds, trials=4000):
    rng = np.random.default_rng(0)
    truth = stats.trim_mean(SHAPES[shape](rng, 200_000), 0.25)
    scalars = [
        dict(zip(map(str, range(trials)), row, strict=True)) for row in SHAPES[shape](rng, (seeds, trials))
    ]
    summary = summarize_seeds(records_of(*scalars)).scalars
    return np.mean([summary[f"{key}/ci_low"] <= truth <= summary[f"{key}/ci_high"] for key in scalars[0]])


def coverage_across_envs(shape, seeds, trials):
    rng = np.random.default_rng(0)

    def draw(count):
        return (SHAPES[shape](rng, (count, 3)) * [1, 0.5, 2] + [0, 0.5, 1]).ravel()

    truth = stats.trim_mean(draw(100_000), 0.25)
    intervals = (interval(draw(seeds), [0, 1, 2] * seeds) for _ in range(trials))
    return np.mean([low <= truth <= high for low, high in intervals])


@pytest.mark.parametrize("seeds", SEEDS)
@pytest.mark.parametrize("shape", SHAPES)
def test_the_interval_covers_the_truth_about_95_times_in_100(shape, seeds):
    assert (0.9 if shape == "30% fail" else 0.92) <= coverage(shape, seeds) <= 0.975


@pytest.mark.parametrize(("shape", "seeds"), [("normal", 3), ("log-normal", 5)])
def test_the_interval_holds_across_envs(shape, seeds):
    assert 0.9 <= coverage_across_envs(shape, seeds, 150) < 1


@pytest.mark.parametrize("seeds", [2, 3])
def test_with_too_few_seeds_to_trim_the_interval_is_students(seeds):
    values = np.random.default_rng(seeds).normal(size=seeds)
    expected = np.array(stats.ttest_1samp(values, 0).confidence_interval())
    assert interval(values) - values.mean() == pytest.approx(expected - values.mean(), rel=0.02)


@pytest.mark.parametrize("size", [1, 2, 3, 4, 7, 12, 15])
def test_the_iqm_is_scipys_trimmed_mean(size):
    values = np.random.default_rng(size).normal(size=(size, 3))
    assert interquartile_mean(values) == pytest.approx(stats.trim_mean(values, 0.25))
    assert interquartile_mean(values.ravel(), [0, 1, 2] * size) == pytest.approx(
        stats.trim_mean(values.ravel(), 0.25)
    )


def test_more_seeds_on_an_easy_env_gain_nothing():
    assert interquartile_mean(np.array([0.0] * 2 + [1.0] * 10), [0] * 2 + [1] * 10) == pytest.approx(0.5)


@pytest.mark.parametrize("weak", [{}, {"x": math.nan}, {"x": math.inf}])
def test_a_summary_stands_for_all_its_seeds_or_is_left_out(weak):
    summary = summarize_seeds(records_of({"x": 500, "y": 3}, {"x": 500, "y": 3}, {**weak, "y": 3}))
    assert summary.scalars == {"y": 3, "y/ci_low": 3, "y/ci_high": 3}
    assert summarize_seeds(records_of(weak, {"x": 500})).scalars == {}


def test_a_diverged_seed_counts_as_the_worst():
    assert estimate([500, -math.inf, -math.inf, -math.inf]) == (-math.inf, None)
    score, (low, high) = estimate([1, 2, 3, 4, -math.inf])
    assert (score, low, 2 < high < 8) == (pytest.approx(2), -math.inf, True)


def test_a_tail_keeps_little_and_scores_as_the_whole_curve():
    rng, tail = np.random.default_rng(0), Tail()
    steps, values = rng.integers(1, 9, 1000).cumsum(), rng.normal(size=1000)
    for step, value in zip(steps.tolist(), values.tolist(), strict=True):
        tail.add(step, value)
    dense = np.interp(np.linspace(0.9 * steps[-1], steps[-1], 100_001), steps, values).mean()
    assert tail.score(steps[-1]) == final_score(steps, values, steps[-1]) == pytest.approx(dense, abs=1e-4)
    assert len(tail.steps) < 120


def board_of(groups, steps=range(10, 101, 10), resume_step=None):
    board = Scoreboard(resume_step)
    for step in steps:
        for group, scalars in groups.items():
            for record in records_of(*scalars(step), step=step, group=group):
                record.seed = record.run
                board.add(record)
    return board.outcomes()


def test_the_scoreboard_ranks_a_setting_whose_rewards_turn_nan_last():
    best, broken = board_of(
        {
            "a": lambda step: [{RETURN: 500}, {RETURN: 500} if step < 70 else {"episode/faulty": 2}],
            "b": lambda step: [{RETURN: step}, {RETURN: step + 2}],
        }
    )
    assert (best.group, best.score, best.seeds) == ("b", 96, 2)
    assert (broken.score, broken.diverged_at) == (-math.inf, {1: 70})


def test_the_scoreboard_gives_no_score_from_a_part_of_the_seeds_or_of_the_steps():
    assert board_of({"a": lambda step: [{RETURN: 500}, {}]})[0].score is None
    rising = {"a": lambda step: [{RETURN: step}] * 2}
    assert board_of(rising, [95, 100], resume_step=92)[0].score is None
    assert board_of(rising, [85, 100], resume_step=80)[0].score == 95


if __name__ == "__main__":
    for name in SHAPES:
        cells = (f"{coverage(name, n, 20_000):.0%}, {coverage_across_envs(name, n, 400):.0%}" for n in SEEDS)
        print(f"| {name} | {' | '.join(cells)} |")
