import math

import jax
import numpy as np
import pytest
from flax import serialization

from rollscope import Episode, MetricsCallback, Monitor, Rollout, summarize_episodes
from rollscope.loggers import Histogram, Video
from tests.helpers import one_env, reports, scalars

REDUCTIONS = {"sum": sum, "mean": np.mean, "max": max, "min": min, "last": lambda values: values[-1]}
POLICIES = {"ann": "red", "bo": "red", "cy": "blue"}
LEVELS = (0, 30, 50, 100)


def extremes(found, key):
    return found[f"{key}/min"], found[f"{key}/max"]


def test_no_return_is_logged_before_an_episode_ends():
    first, second = reports("episodes", one_env([1, 1, 1]), one_env([1], [0]))
    assert first.scalars == {"episode/count": 0, "episode/total": 0}
    assert second.scalars["episode/return/mean"] == 4


def test_totals_cross_the_edge_of_a_rollout():
    found = scalars("episodes", [one_env([1, 1, 1]), one_env([1, 1, 1], [1])])
    assert [found[f"episode/{key}"] for key in ("count", "return/mean", "length/mean")] == [1, 5, 5]


@pytest.mark.parametrize("convention", ["same step", "dummy step masked", "next_step"])
def test_later_episodes_neither_lose_nor_gain_a_step(convention):
    rollout = one_env([1, 2, 3, 10, 20, 30], [2, 5])
    if convention != "same step":
        valid = {"valid": np.arange(7) != 3} if convention == "dummy step masked" else {}
        rollout = one_env([1, 2, 3, 99, 10, 20, 30], [2, 6], **valid)
    monitor = Monitor(
        [MetricsCallback("episodes")], autoreset="next_step" if convention == "next_step" else "same_step"
    )
    found = reports(None, rollout, monitor=monitor)[0].scalars
    assert (extremes(found, "episode/return"), extremes(found, "episode/length")) == ((6, 60), (3, 3))


def test_a_time_limit_ends_an_episode_and_termination_wins_a_tie():
    found = scalars("episodes", one_env([1] * 5, [4], [1]))
    assert (extremes(found, "episode/return"), found["episode/truncated_rate"]) == ((2, 3), 0.5)
    tie = scalars("episodes", one_env([1], [0], [0]))
    assert (tie["episode/count"], tie["episode/truncated_rate"]) == (1, 0)


def test_a_window_tops_up_from_history_and_never_discards_new_episodes():
    rollouts = [one_env([reward, 0, 0], [0]) for reward in (100, 1, 2)] + [one_env([3, 4, 8], [0, 1, 2])]
    *_, third, fourth = reports(MetricsCallback("episodes", episode_window=2), *rollouts)
    assert (third.scalars["episode/return/mean"], *extremes(third.scalars, "episode/return")) == (1.5, 1, 2)
    assert (third.scalars["episode/count"], fourth.scalars["episode/return/mean"]) == (1, 5)


def test_each_env_metric_has_its_own_reduction():
    metrics = dict.fromkeys([*REDUCTIONS, "plain", "skipped", "length"], (0, 3, 0, 1))
    callback = MetricsCallback(
        "episodes", episode_metrics={**{name: name for name in REDUCTIONS}, "skip*": None}
    )
    found = scalars(callback, one_env([0] * 4, [3], env_metrics=metrics))
    assert [found[f"episode/{name}/mean"] for name in (*REDUCTIONS, "plain")] == [4, 1, 3, 0, 1, 1]
    assert (found["episode/length/mean"], found["episode/env/length/mean"]) == (4, 1)
    assert "episode/skipped/mean" not in found


def test_an_env_metric_covers_its_finite_steps():
    metrics = {"x": [np.nan, 3, np.nan, 1, np.nan]}
    found = scalars("episodes", one_env([0] * 5, [3, 4], env_metrics=metrics))
    assert (found["episode/x/mean"], found["episode/x/nonfinite"]) == (2, 1)


def test_counters_survive_a_restore():
    monitor, before = Monitor([MetricsCallback("episodes")]), one_env([0] * 99 + [2])
    saved = serialization.to_bytes(monitor.observe(monitor.init(rollout=before), rollout=before).carry)
    monitor, after = Monitor([MetricsCallback("episodes")]), one_env([0] * 49 + [3], [49])
    fresh = monitor.init(rollout=after)
    state = fresh.replace(carry=serialization.from_bytes(fresh.carry, saved))
    (record,) = monitor.decode(monitor.drain(monitor.observe(state, rollout=after))[1])
    assert (record.step, record.scalars["episode/return/mean"]) == (150, 5)


@pytest.mark.heavy
@pytest.mark.parametrize(("rollouts", "length"), [(1, 1_000_000), (1000, 1000), (20, 1_000_000)])
def test_a_long_episode_does_not_gather_rounding(rollouts, length):
    monitor, reward = Monitor([MetricsCallback("episodes")]), np.full(length, 0.1, "float32")
    going_on, last = (one_env(reward, ends, env_metrics={"x": reward}) for ends in ([], [length - 1]))
    found = reports(None, [going_on] * (rollouts - 1) + [last], monitor=monitor)[0].scalars
    assert found["episode/length/mean"] == rollouts * length
    assert (found["episode/return/mean"], found["episode/x/mean"]) == pytest.approx(
        (rollouts * length / 10, 0.1)
    )


def test_a_faulty_episode_is_counted_apart_and_does_not_touch_the_next():
    found = scalars("episodes", one_env([1, np.nan, 1, 2, 3], [2, 4]))
    assert [found[f"episode/{key}"] for key in ("faulty", "count", "return/mean", "length/mean")] == [
        1,
        1,
        5,
        2,
    ]


def test_the_whole_envs_flag_decides_and_a_third_axis_is_terms():
    ends = {"a": np.array([[True], [False], [False]]), "__all__": np.array([[False], [False], [True]])}
    found = scalars("episodes", Rollout(np.ones((3, 1, 2)) * [1, 10], ends))
    assert [found[f"episode/{key}/mean"] for key in ("return", "return/0", "return/1")] == [33, 3, 30]


def random_stream(rng, length, envs, convention):
    """Arrays `[time, env]`, and the episodes that a plain loop makes of them, each with its last step."""
    shape = (length, envs)
    reward = {agent: np.float32(rng.integers(-5, 6, shape)) for agent in POLICIES}
    reward["bo"][rng.random(shape) < 0.01] = rng.choice([np.nan, np.inf])
    terminated, truncated = ({agent: np.zeros(shape, bool) for agent in POLICIES} for _ in range(2))
    valid = {agent: np.ones(shape, bool) for agent in POLICIES}
    metric, episodes = np.float32(rng.integers(-9, 10, shape)), []
    for env in range(envs):
        alive, steps, returns, dummy = set(POLICIES), [], dict.fromkeys(POLICIES, 0.0), False
        for time in range(length):
            if dummy:
                dummy = False
                for agent in POLICIES if convention == "masked" else ():
                    valid[agent][time, env] = False
                continue
            steps.append(metric[time, env].item())
            together, cut, was_cut = rng.random() < 0.15, rng.random() < 0.08, False
            for agent in POLICIES:
                valid[agent][time, env] = agent in alive
                if agent in alive:
                    returns[agent] += reward[agent][time, env].item()
                    dies = together or rng.random() < 0.1
                    terminated[agent][time, env], truncated[agent][time, env] = dies, cut
                    was_cut |= cut and not dies
                    alive -= {agent} if dies or cut else set()
            if not alive:
                metrics = {name: reduce(steps) for name, reduce in REDUCTIONS.items()}
                details = {"returns": returns, "policies": POLICIES, "metrics": metrics, "truncated": was_cut}
                episodes.append((time, Episode(reward=sum(returns.values()), length=len(steps), **details)))
                alive, steps, returns = set(POLICIES), [], dict.fromkeys(POLICIES, 0.0)
                dummy = convention != "same_step"
    rollout = Rollout(reward, terminated, truncated, valid, env_metrics=dict.fromkeys(REDUCTIONS, metric))
    return rollout, sorted(episodes, key=lambda pair: pair[0])


@pytest.mark.heavy
@pytest.mark.parametrize(("convention", "window"), [("same_step", 0), ("masked", 6), ("next_step", 0)])
def test_the_jitted_accounting_equals_a_plain_loop(convention, window):
    reductions = {name: name for name in REDUCTIONS}
    callback = MetricsCallback(
        "episodes", percentiles=LEVELS, episode_metrics=reductions, policies=POLICIES, episode_window=window
    )
    monitor = Monitor([callback], autoreset="next_step" if convention == "next_step" else "same_step")
    first, faulty = monitor.init(rollout=random_stream(np.random.default_rng(0), 7, 4, convention)[0]), 0
    for seed in range(12):
        rng = np.random.default_rng(seed)
        stream, episodes = random_stream(rng, 70, 4, convention)
        state, start, reported, history = first, 0, 0, []
        while start < 63:
            stop = start + rng.choice([1, 7])
            state = monitor.observe(
                state, rollout=jax.tree.map(lambda leaf, cut=slice(start, stop): leaf[cut], stream)
            )
            start = stop
            if rng.random() < 0.5:
                state, packet = monitor.drain(state)
                new = [episode for time, episode in episodes if reported <= time < stop]
                total = sum(math.isfinite(episode.reward) for episode in history)
                expected = summarize_episodes(
                    new, percentiles=LEVELS, history=history, window=window, previous_total=total
                )
                assert monitor.decode(packet)[0].scalars == pytest.approx(expected, rel=1e-5, abs=1e-5)
                reported, history, faulty = stop, history + new, faulty + expected.get("episode/faulty", 0)
    assert faulty > 0


def test_the_host_summary_has_timings_histograms_and_media():
    video = Video.of([np.zeros((2, 2, 3), np.uint8)])
    summary = summarize_episodes(
        [
            Episode(
                reward=1, length=2, timings={"step": 1}, histograms={"jump": [1, 2]}, media={"film": video}
            ),
            Episode(reward=3, length=4, metrics={"a": {"b": math.nan}}, histograms={"jump": [3]}),
            Episode(reward=90, length=1, timings={"step": 3}, faulty=True),
        ],
        percentiles=[25],
        histograms=True,
    )
    expected = {
        "count": 2,
        "faulty": 1,
        "return/std": 1,
        "return/p25": 1.5,
        "timings/step": 2,
        "a/b/nonfinite": 1,
    }
    assert {key: summary[f"episode/{key}"] for key in expected} == expected
    assert summary["episode/histograms/jump"] == Histogram.of([1, 2, 3])
    assert summary["episode/return"] == Histogram.of([1, 3])
    assert summary["episode/media/film"] == video
    assert summarize_episodes([]) == {"episode/count": 0, "episode/total": 0}


def test_returns_are_profiled_by_task():
    rollout = one_env([1, 1, 0, 1, 0, 0, 5, 1], range(8), task_id=[0, 0, 1, 1, 2, 2, 3, 9])
    (record,) = reports(MetricsCallback("episodes", num_tasks=5, pass_threshold=1), rollout)
    assert record.tables["tasks/per_task"].rows == (
        (0, "always_passes", 2, 1, 0, 1, 1, 1),
        (1, "mixed", 2, 0.5, 0.5, 0, 1, 0.5),
        (2, "always_fails", 2, 0, 0, 0, 0, 0),
        (3, "too_few", 1, 5, 0, 5, 5, 1),
    )
    assert (record.scalars["tasks/verdict/mixed"], record.scalars["tasks/id_out_of_range"]) == (0.25, 1)
