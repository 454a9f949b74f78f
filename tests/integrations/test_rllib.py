"""`watch` and the summary functions, against the installed RLlib on a local cluster."""

import math
import time
from contextlib import suppress
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("ray.rllib", exc_type=ImportError)
pytest.importorskip("torch")

import gymnasium as gym
import ray
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.multi_agent_env import make_multi_agent
from ray.rllib.evaluation import metrics as theirs

from rollscope import ALL, MetricsCallback
from rollscope.callbacks import HealthConfig
from rollscope.core.errors import InputError
from rollscope.integrations import rllib as ours
from rollscope.integrations.shared.coverage import RLLIB
from rollscope.local_ray import start_local_ray
from tests.integrations.support import Memory, assert_example_runs, assert_notice_is_true

pytestmark = [
    pytest.mark.filterwarnings("ignore:RLlib (cannot|gives)", "ignore::DeprecationWarning"),
]
STEPS = 100


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    results = str(tmp_path_factory.mktemp("ray_results"))
    with patch("ray.tune.trainable.trainable.DEFAULT_STORAGE_PATH", results):
        start_local_ray(num_cpus=2)
        yield
        ray.shutdown()


def small_ppo(env="CartPole-v1", **env_config):
    return (
        PPOConfig()
        .environment(env, env_config=env_config)
        .env_runners(num_env_runners=0)
        .training(train_batch_size_per_learner=STEPS, minibatch_size=50, num_epochs=1, entropy_coeff=0.1)
        .rl_module(model_config={"fcnet_hiddens": [4]})
        .debugging(seed=0)
    )


def old_stack_ppo():
    config = PPOConfig().api_stack(
        enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False
    )
    config = config.environment("CartPole-v1").training(
        train_batch_size=STEPS, minibatch_size=50, num_epochs=1
    )
    return config.env_runners(
        num_env_runners=1, create_local_env_runner=True, create_env_on_local_worker=True
    )


numbers = st.floats(-1e6, 1e6)
names = st.sampled_from(["a", "b", "c"])
episodes = st.builds(
    theirs.RolloutMetrics,
    episode_length=st.integers(1, 1000),
    episode_reward=numbers,
    agent_rewards=st.dictionaries(st.tuples(st.integers(0, 2), names), numbers)
    | st.just({"default_policy": 1.0}),
    custom_metrics=st.fixed_dictionaries(
        {}, optional={"one": numbers | st.just(math.nan), "pair": st.tuples(numbers, numbers).map(list)}
    ),
    perf_stats=st.dictionaries(names, numbers),
    hist_data=st.dictionaries(names, st.lists(numbers, max_size=3)),
    media=st.dictionaries(names, names),
    episode_faulty=st.sampled_from([False, False, True]),
    connector_metrics=st.dictionaries(names, st.dictionaries(names, st.dictionaries(names, numbers))),
)


def assert_same(found, expected):
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for key in expected:
            assert_same(found[key], expected[key])
    elif isinstance(expected, list):
        assert found == expected
    else:
        assert found == pytest.approx(expected, nan_ok=True, abs=1e-6)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # RLlib's mean of nothing
@settings(derandomize=True, deadline=None)
@given(st.lists(episodes, max_size=5), st.none() | st.integers(0, 5), st.booleans())
def test_the_summary_is_rllibs(window, earlier, keep):
    options = {"new_episodes": None if earlier is None else window[earlier:], "keep_custom_metrics": keep}
    assert_same(ours.summarize_episodes(window, **options), theirs.summarize_episodes(window, **options))


def test_the_example(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))  # RLlib makes ~/ray_results
    assert_example_runs("rllib_ppo.py", tmp_path, 1000)


@pytest.fixture(scope="module")
def old_stack(cluster):
    algorithm = old_stack_ppo().build_algo()
    yield algorithm
    algorithm.stop()


def test_collecting_from_real_workers_gives_what_rllib_would(old_stack):
    workers = old_stack.env_runner_group
    batches = workers.foreach_env_runner(lambda worker: worker.sample())
    ended = [int((batch["default_policy"]["terminateds"]).sum()) for batch in batches]
    collected = ours.collect_episodes(workers, remote_worker_ids=[1], timeout_seconds=60)
    assert len(collected) == sum(ended) > max(ended)
    assert_same(ours.summarize_episodes(collected), theirs.summarize_episodes(collected))
    assert theirs.collect_episodes(workers) == []


def test_learner_stats_of_a_real_update(old_stack):
    info = old_stack.train()["info"]["learner"]
    for grad_info in (info, info["default_policy"]):
        assert ours.get_learner_stats(grad_info) == theirs.get_learner_stats(grad_info) != {}


def test_a_slow_worker_is_dropped_and_silence_is_warned_of(old_stack, caplog, monkeypatch):
    workers = old_stack.env_runner_group
    ended_locally = workers.local_env_runner.sample()["default_policy"]["terminateds"].sum()
    workers.foreach_env_runner(lambda worker: worker.sample(), local_env_runner=False)
    workers.foreach_env_runner_async(lambda _: time.sleep(5))
    assert ours.collect_metrics(workers, timeout_seconds=0.2)["num_episodes"] == ended_locally > 0
    assert "No worker answered" not in caplog.text
    monkeypatch.setattr(workers, "_local_env_runner", None)
    assert ours.collect_episodes(workers, timeout_seconds=0.2) == []
    assert "No worker answered within 0.2 s" in caplog.text
    assert workers.num_env_runners_dropped_lifetime() == 2


@pytest.fixture(scope="module")
def run(cluster, tmp_path_factory):
    def count_episode(*, metrics_logger, **_):
        metrics_logger.log_value("ended", 1, reduce="sum")

    memory = Memory()
    config = small_ppo().env_runners(num_env_runners=1, rollout_fragment_length=10)  # cuts most episodes
    config.callbacks(on_episode_end=count_episode).evaluation(evaluation_interval=2, evaluation_duration=3)
    with pytest.warns(UserWarning, match="RLlib cannot give CRITIC_EXTRA, ROLLOUT_STATS"):
        watching = ours.watch(config, [memory], ALL)
    with watching as algorithm:
        results = [algorithm.train() for _ in range(3)]
        algorithm.evaluate()
        algorithm.save_to_path(tmp_path_factory.mktemp("checkpoint"))
        weights = algorithm.learner_group.get_weights()["default_policy"]
        with pytest.raises(InputError, match="new API stack"):
            ours.collect_episodes(algorithm.env_runner_group)
    assert config.callbacks_on_episode_end is count_episode
    return SimpleNamespace(memory=memory, results=results, weights=weights)


def test_episodes_agree_with_rllibs_own_count(run):
    assert run.memory.steps("episode/count") == [STEPS, 2 * STEPS, 3 * STEPS]
    for record, result in zip(run.memory.having("episode/count"), run.results, strict=True):
        runners, scalars = result["env_runners"], record.scalars
        assert scalars["episode/count"] == runners["num_episodes"] == scalars["env_runners/ended"] > 0
        for name in ("mean", "min", "max"):
            assert scalars[f"episode/return/{name}"] == pytest.approx(runners[f"episode_return_{name}"])
        assert scalars["episode/length/mean"] == pytest.approx(runners["episode_len_mean"])
        assert "rollscope" not in str(result["env_runners"]) + str(result.get("evaluation"))


def test_the_notice_is_true(run):
    assert_notice_is_true(RLLIB, run.memory)


def test_the_last_record_has_the_last_losses_and_weights(run):
    last, learner = (
        run.memory.having("episode/count")[-1].scalars,
        run.results[-1]["learners"]["default_policy"],
    )
    assert last["losses/actor/mean"] == learner["policy_loss"]
    assert last["losses/regularization/mean"] == pytest.approx(-0.1 * learner["entropy"])
    assert last["learners/default_policy/mean_kl_loss"] == learner["mean_kl_loss"]
    weights = np.concatenate([np.ravel(array) for array in run.weights.values()])
    assert last["weights/std"] == pytest.approx(weights.std(), rel=1e-5)
    assert (run.memory.info.config["algorithm"], run.memory.closed) == ("PPO", True)
    assert run.memory.info.config["model_config"]["fcnet_hiddens"] == [4]


def test_each_evaluation_is_logged_once_at_its_step(run):
    assert run.memory.steps("eval/episode/count") == [2 * STEPS, 3 * STEPS]
    assert run.memory.values("eval/episode/count") == [3, 3]
    first = run.results[1]["evaluation"]["env_runners"]["episode_return_mean"]
    assert run.memory.values("eval/episode/return/mean")[0] == pytest.approx(first)


def test_returns_by_agent_and_policy_agree_with_rllibs(cluster):
    env = make_multi_agent(lambda _: gym.make("CartPole-v1", max_episode_steps=25))
    memory, config = Memory(), small_ppo(env, num_agents=3).env_runners(rollout_fragment_length=10)
    config.multi_agent(
        policies={"red", "blue"}, policy_mapping_fn=lambda agent, *_, **__: "red" if agent else "blue"
    )
    with ours.watch(config, [memory], MetricsCallback(report_every=2)) as algorithm:
        result = [algorithm.train() for _ in range(3)][-1]
    (_, record), runners = memory.records, result["env_runners"]  # the third update is reported on leaving
    assert record.scalars["episode/count"] == runners["num_episodes"] >= 4
    assert record.scalars["episode/return/mean"] == pytest.approx(runners["episode_return_mean"])
    by_agent = {agent: record.scalars[f"episode/return/{agent}/mean"] for agent in "012"}
    assert by_agent == pytest.approx(runners["agent_episode_returns_mean"])
    assert record.scalars["episode/return/policy/red/mean"] == pytest.approx(
        (by_agent["1"] + by_agent["2"]) / 2
    )
    assert record.scalars["losses/critic/red/mean"] == result["learners"]["red"]["vf_loss"]


def test_a_lone_episode_across_two_iterations_of_a_local_runner(cluster):
    memory = Memory()
    with ours.watch(small_ppo("Pendulum-v1"), [memory], "episodes") as algorithm:
        returns = [algorithm.train()["env_runners"].get("episode_return_mean", math.nan) for _ in range(3)]
    assert sum(memory.values("episode/count")) == 1
    assert memory.values("episode/length/mean") == [200]
    assert memory.values("episode/return/mean") == pytest.approx([next(filter(math.isfinite, returns))])


def test_impalas_losses_are_its_means_and_not_its_sums(cluster):
    config = IMPALAConfig().environment("CartPole-v1").env_runners(num_env_runners=0).learners(num_learners=0)
    config.training(train_batch_size_per_learner=STEPS).reporting(min_time_s_per_iteration=1)
    memory, learner = Memory(), {}
    with ours.watch(config, [memory], "losses") as algorithm:
        for _ in range(30):
            learner = algorithm.train().get("learners", {}).get("default_policy", {})
            if learner.get("num_module_steps_trained", 0) > 0:
                break
    assert memory.values("losses/actor/mean")[-1] == learner["mean_pi_loss"] != learner["pi_loss"]
    assert memory.values("losses/critic/mean")[-1] == learner["mean_vf_loss"] != learner["vf_loss"]


def test_an_alarm_marks_the_result_done_and_an_interrupt_closes_the_loggers(cluster):
    memory, config = Memory(), small_ppo().training(lr=math.inf, minibatch_size=None)
    metrics = MetricsCallback("health", health=HealthConfig(action="stop"))
    with suppress(KeyboardInterrupt), ours.watch(config, [memory], metrics) as algorithm:
        assert algorithm.train()["done"]
        raise KeyboardInterrupt
    assert "non-finite value appeared in the parameters default_policy/" in memory.alarms[0].message
    assert memory.closed


def test_what_cannot_be_watched_is_named():
    with pytest.raises(InputError, match="takes an AlgorithmConfig"):
        ours.watch({"env": "CartPole-v1"}, [])
    with pytest.raises(InputError, match="needs RLlib's new API stack"):
        ours.watch(old_stack_ppo(), [])


def test_the_config_has_the_envs_options_and_schedules():
    from rollscope.integrations.rllib.callback import settings_of

    settings = settings_of(small_ppo(gravity=1).training(lr=[[0, 1e-3], [100, 0]]))
    assert (settings["env_options"], settings["lr"]) == ({"gravity": 1}, [[0, 1e-3], [100, 0]])
