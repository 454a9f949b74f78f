"""RLlib's summary functions, which need no Ray. test_rllib.py holds them to the real ones."""

import math
import subprocess
import sys
from types import SimpleNamespace

import pytest

from rollscope.core.errors import InputError
from rollscope.integrations.rllib import get_learner_stats, summarize_episodes


def episode(reward=0.0, length=1, **fields):
    empty = {name: {} for name in ("agent_rewards", "custom_metrics", "perf_stats", "hist_data", "media")}
    return SimpleNamespace(
        episode_reward=reward, episode_length=length, **{**empty, "episode_faulty": False, **fields}
    )


def test_statistics_cover_the_window_and_counts_the_new_episodes():
    window = [episode(100, 10), episode(1, 2), episode(4, 3)]
    summary = summarize_episodes(window, window[1:])
    for spelling in ("reward", "return"):
        assert [summary[f"episode_{spelling}_{name}"] for name in ("min", "mean", "max")] == [1, 35, 100]
    assert (summary["episode_len_mean"], summary["episodes_timesteps_total"]) == (5, 15)
    assert summary["num_episodes"] == summary["episodes_this_iter"] == 2
    assert summarize_episodes(window)["num_episodes"] == 3
    assert summarize_episodes(window, [])["num_episodes"] == 0


@pytest.mark.filterwarnings("error")
def test_no_episodes_give_nan():
    summary = summarize_episodes([])
    assert math.isnan(summary["episode_reward_max"])
    assert math.isnan(summary["episode_len_mean"])
    assert summary["hist_stats"] == {"episode_reward": [], "episode_lengths": []}


def test_a_faulty_episode_adds_only_its_timings():
    faulty = episode(99, episode_faulty=True, perf_stats={"wait_ms": 3}, custom_metrics={"a": 1})
    summary = summarize_episodes([episode(1, perf_stats={"wait_ms": 1}), faulty])
    assert (summary["num_faulty_episodes"], summary["episode_reward_max"]) == (1, 1)
    assert (summary["sampler_perf"], summary["custom_metrics"]) == ({"wait_ms": 2}, {})


def test_a_policy_pools_its_agents():
    summary = summarize_episodes([episode(agent_rewards={(0, "red"): 1, (1, "red"): 3, (2, "blue"): 7})])
    assert summary["policy_reward_mean"] == {"red": 2, "blue": 7}
    assert summary["hist_stats"]["policy_red_reward"] == [1, 3]


@pytest.mark.filterwarnings("error")
def test_custom_metrics_leave_out_nan():
    episodes = [episode(custom_metrics={"a": value, "never": math.nan}) for value in (1, math.nan, [2, 6])]
    assert summarize_episodes(episodes)["custom_metrics"] == pytest.approx(
        {"a_min": 1, "a_mean": 3, "a_max": 6}
        | {f"never_{name}": math.nan for name in ("min", "mean", "max")},
        nan_ok=True,
    )
    kept = summarize_episodes(episodes, keep_custom_metrics=True)["custom_metrics"]
    assert kept == {"a": [1, [2, 6]], "never": []}


def test_lists_are_joined_and_the_episodes_own_are_left_alone():
    episodes = [episode(hist_data={"x": [1, 2]}, media={"film": "a"}), episode(hist_data={"x": (3,)})]
    summary = summarize_episodes(iter(episodes))
    assert (summary["hist_stats"]["x"], summary["episode_media"]) == ([1, 2, 3], {"film": ["a"]})
    assert episodes[0].hist_data == {"x": [1, 2]}


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"episode_reward": 1}, "this dict lacks episode_length"),
        (episode(agent_rewards={"ab": 1}), "by 'ab'"),
    ],
)
def test_what_is_not_an_episode_is_named(bad, message):
    with pytest.raises(InputError, match=message):
        summarize_episodes([bad])


def test_learner_stats_of_one_policy_or_many():
    one = {"learner_stats": {"vf_loss": 0.5}, "td_error": [1]}
    assert get_learner_stats(one) == {"vf_loss": 0.5}
    assert get_learner_stats({"red": one, "blue": {}, "batch_count": 2}) == {"red": {"vf_loss": 0.5}}


@pytest.mark.heavy
def test_nothing_heavy_is_imported():
    code = """
import sys
import rollscope.integrations.rllib.runner
from rollscope.integrations._rllib_runner import send_episode  # as stored checkpoints name it
assert "jax" not in sys.modules
from rollscope.integrations import brax, nnx_ppo, rllib, sb3
assert not {"ray", "torch", "brax", "nnx_ppo"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True)
