"""`watch` around the installed RSL-RL."""

from types import SimpleNamespace

import numpy as np
import pytest

pytest.importorskip("rsl_rl")

import torch

from benchmarks.rsl_rl_task import make_runner
from rollscope import ALL, MetricsCallback
from rollscope.callbacks import HealthConfig
from rollscope.core.errors import InputError
from rollscope.integrations.rsl_rl import watch
from rollscope.integrations.shared.coverage import RSL_RL
from tests.integrations.support import Memory, assert_notice_is_true

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore:.* (cannot give|gives only part)")]
torch.set_num_threads(1)
STEPS = 32 * 24


def weights(runner):
    return torch.cat([each.ravel() for each in runner.alg.optimizer.param_groups[0]["params"]])


@pytest.fixture(scope="module")
def run():
    memory, runner = Memory(), make_runner()
    watch(runner.learn, [memory], ALL)(8, init_at_random_ep_len=True)
    return SimpleNamespace(memory=memory, runner=runner)


def test_episodes_are_the_envs_own_without_the_shortened_first_ones(run):
    returns, lengths, time_outs = np.array(run.runner.env.episodes).T
    counts = run.memory.values("episode/count")
    assert sum(counts) == len(returns)
    assert 0 < time_outs.mean() < 1
    for key, expected in [("return/mean", returns), ("length/mean", lengths), ("truncated_rate", time_outs)]:
        assert np.dot(counts, run.memory.values(f"episode/{key}")) == pytest.approx(expected.sum(), rel=1e-5)


def test_the_notice_is_true_and_the_reward_terms_are_logged(run):
    assert_notice_is_true(RSL_RL, run.memory)
    rewards = run.memory.values("rollout_batch/reward/mean")
    assert run.memory.values("env/Episode_Reward/near/mean") == pytest.approx(rewards, rel=1e-5)
    assert run.memory.values("env/Curriculum/level/mean") == [3] * 8
    assert run.memory.values("learning_rate")[-1] == pytest.approx(run.runner.alg.learning_rate)
    assert (run.memory.info.config["env"], run.memory.info.config["num_envs"]) == ("Balance", 32)


def test_no_alarm_fires_and_every_stage_matches(run):
    assert run.memory.alarms == []
    stages = {each.stage: each for record in run.memory.records for each in record.stages}
    assert [each.status for each in stages.values()] == ["matches"] * 9
    assert "γ = 0.99, λ = 0.95" in stages["advantages"].detail


def test_training_and_the_runner_are_as_without_rollscope(run):
    unwatched = make_runner()
    unwatched.learn(8, init_at_random_ep_len=True)
    assert torch.equal(weights(unwatched), weights(run.runner))
    for part in (lambda alg: alg, lambda alg: alg.storage, lambda alg: alg.actor, lambda alg: alg.critic):
        assert vars(part(run.runner.alg)).keys() == vars(part(unwatched.alg)).keys()


def test_a_recurrent_policy_and_a_second_call_that_continues_the_run():
    memory, runner = Memory(), make_runner(model={"class_name": "RNNModel", "rnn_hidden_dim": 8})
    learn = watch(runner.learn, [memory], "actor_extra")
    learn(1)
    first = memory.info
    learn(num_learning_iterations=1)
    assert (memory.steps("policy/approx_kl/mean"), memory.info.id) == ([STEPS, 2 * STEPS], first.id)
    assert max(memory.values("policy/first_ratio_error")) < 1e-4


def test_an_alarm_stops_training():
    memory, runner = Memory(), make_runner(counts=False)
    health = HealthConfig(action="stop", max_grad_norm=1e-3)
    watch(runner.learn, [memory], MetricsCallback("health", health=health))(1000)
    assert memory.alarms[0].name == "exploding_gradients"
    assert runner.current_learning_iteration < 200
    assert memory.closed


def test_a_normaliser_that_moves_while_acting_is_named_and_stops_no_run():
    memory, runner = Memory(), make_runner(counts=False, model={"obs_normalization": True})

    class AsInVersion5(type(runner.alg)):
        def process_env_step(self, obs, *rest):
            self.actor.update_normalization(obs)
            return super().process_env_step(obs, *rest)

    runner.alg.__class__ = AsInVersion5
    with pytest.warns(UserWarning, match="changes its observation normaliser at each env step"):
        watch(runner.learn, [memory], MetricsCallback("health", health=HealthConfig(action="raise")))(1)
    assert memory.alarms == []

    health = HealthConfig(max_kl=1e-9)
    with pytest.warns(UserWarning, match="first_ratio_error is off"):
        watch(runner.learn, [memory := Memory()], MetricsCallback("health", health=health))(1)
    (spike,) = memory.alarms
    assert spike.name == "kl_spike"
    assert "follows from" not in spike.message


def test_the_runner_itself_is_refused():
    with pytest.raises(InputError, match=r"takes `runner\.learn`"):
        watch(make_runner(), [])
