"""`watch` around the installed brax's `ppo.train`."""

import functools
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

pytest.importorskip("brax")
if not hasattr(jax, "device_put_replicated"):
    pytest.skip("brax's trainer needs jax below 0.10", allow_module_level=True)

from brax import envs
from brax.training import acting
from brax.training.agents.ppo import networks
from brax.training.agents.ppo import train as ppo
from brax.training.agents.sac import train as sac

from rollscope import ALL, MetricsCallback
from rollscope.callbacks import HealthConfig
from rollscope.core.errors import InputError
from rollscope.integrations.brax import watch
from rollscope.integrations.shared.coverage import BRAX
from tests.integrations.support import ROOT, Memory, assert_example_runs, assert_notice_is_true
from tests.lowering import operations_for_cuda

pytestmark = [
    pytest.mark.filterwarnings("ignore:brax (cannot|gives)"),
]
ENVS, LENGTH = 4, 6  # two unrolls of 3 steps make an update
STEPS = ENVS * LENGTH
train = functools.partial(
    ppo.train,
    num_envs=ENVS,
    unroll_length=3,
    batch_size=4,
    num_minibatches=2,
    num_updates_per_batch=1,
    episode_length=8,
    num_eval_envs=2,
    network_factory=functools.partial(
        networks.make_ppo_networks, policy_hidden_layer_sizes=[4], value_hidden_layer_sizes=[4]
    ),
)


class Gamble(envs.Env):
    """The reward is the step's number plus the action, and an action above `limit` ends the episode."""

    observation_size, action_size, backend = 1, 1, "none"

    def __init__(self, limit=0.6, broken_step=-1):
        self.limit, self.broken_step = limit, broken_step

    def reset(self, rng):
        zero = jnp.float32(0)
        return envs.State(zero, jnp.zeros(1), zero, zero, {"effort": zero})

    def step(self, state, action):
        time = state.pipeline_state + 1
        return state.replace(
            pipeline_state=time,
            obs=time[None],
            reward=jnp.where(time == self.broken_step, jnp.nan, time + action[0]),
            done=(action[0] > self.limit).astype(float),
            metrics={**state.metrics, "effort": abs(action[0])},
        )


class Ledger(envs.Wrapper):
    """Notes the totals that brax's own wrapper has for each episode as it ends."""

    def __init__(self, env, entries):
        super().__init__(env)
        self.entries = entries

    def step(self, state, action):
        assert "rollscope" not in state.info  # Playground's `full_reset` merges it with a fresh one
        state = self.env.step(state, action)
        jax.debug.callback(self.note, state.done > 0, state.info["episode_metrics"])
        return state

    def note(self, done, totals):
        for env in np.flatnonzero(done):
            self.entries.append({name: np.asarray(values)[env] for name, values in totals.items()})


def mean_over_all_episodes(memory, name):
    counts = [record.scalars["episode/count"] for record in memory.having("episode/return/mean")]
    return np.average(memory.values(f"episode/{name}/mean"), weights=counts)


@pytest.fixture(scope="module")
def run():
    memory, theirs, params_steps = Memory(), [], []
    with pytest.warns(UserWarning, match="brax cannot give CRITIC_EXTRA, NETWORK_METRICS, GRAD_NORM, and"):
        watched = watch(train, [memory], MetricsCallback(ALL, episode_metrics={"effort": "sum"}))
    _, params, metrics = watched(
        Gamble(),
        4 * STEPS,
        num_evals=3,
        log_training_metrics=True,
        progress_fn=lambda step, metrics: theirs.append(metrics),
        policy_params_fn=lambda step, *_: params_steps.append(step),
    )
    return SimpleNamespace(
        memory=memory, theirs=theirs, params_steps=params_steps, params=params, last=metrics
    )


def test_episodes_agree_with_braxs_own_count(run):
    assert run.memory.steps("episode/count") == [STEPS, 2 * STEPS, 3 * STEPS, 4 * STEPS]
    assert 5 < run.memory.values("episode/total")[-1] < 100  # brax's means are over its last 100 episodes
    last = [metrics for metrics in run.theirs if "episode/length" in metrics][-1]
    for ours, theirs in {"return": "sum_reward", "length": "length", "effort": "effort"}.items():
        assert mean_over_all_episodes(run.memory, ours) == pytest.approx(last[f"episode/{theirs}"], rel=1e-5)


def test_the_config_has_the_env_and_the_network(run):
    config = run.memory.info.config
    assert (config["env"], config["env_options"]) == ("Gamble", {"limit": 0.6, "broken_step": -1})
    assert config["network_factory"]["policy_hidden_layer_sizes"] == [4]


def test_the_notice_is_true(run):
    assert_notice_is_true(BRAX, run.memory)


def test_losses_weights_and_evaluations_arrive_with_each_evaluation(run):
    memory = run.memory
    assert memory.steps("eval/episode/return/mean") == run.params_steps == [0, 2 * STEPS, 4 * STEPS]
    assert memory.steps("losses/actor/mean") == memory.steps("weights/std") == [2 * STEPS, 4 * STEPS]
    assert memory.values("eval/episode/return/mean")[-1] == run.last["eval/episode_reward"]
    assert memory.values("losses/critic/mean")[-1] == run.last["training/v_loss"]
    assert memory.values("policy/entropy/mean")[-1] == pytest.approx(
        -run.last["training/entropy_loss"] / 1e-4
    )
    weights = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(run.params[1:])])
    assert memory.values("weights/std")[-1] == pytest.approx(weights.std(), rel=1e-5)
    assert "layers/critic/hidden_0/kernel/weight_norm" in memory.keys
    assert (memory.info.total_steps, memory.info.config["num_envs"], memory.closed) == (4 * STEPS, ENVS, True)


def test_training_is_as_without_rollscope(run):
    _, params, _ = train(Gamble(), 4 * STEPS, num_evals=3, run_evals=False)
    for watched, unwatched in zip(jax.tree.leaves(run.params), jax.tree.leaves(params), strict=True):
        np.testing.assert_allclose(watched, unwatched, atol=1e-7)


def test_auto_takes_its_interval_from_the_length_and_no_env_step_holds_a_cond():
    memory, unroll, seen = Memory(), acting.generate_unroll, []

    def spy(env, state, *arguments, **options):
        seen.append(operations_for_cuda(jax.jit(env.step).trace(state, jnp.zeros((len(state.done), 1)))))
        return unroll(env, state, *arguments, **options)

    with (
        mock.patch.object(acting, "generate_unroll", spy),
        pytest.warns(UserWarning, match="so it is 2 here"),
    ):
        watch(train, [memory], MetricsCallback("episodes", report_every="auto"))(
            Gamble(), 102 * STEPS, run_evals=False
        )
    assert memory.steps("episode/count")[:51] == [2 * STEPS * report for report in range(1, 52)]
    assert [{name for name, _ in found} - {"loop"} for found in seen] == [set()]


def test_repeated_actions_and_forced_resets_on_every_device():
    memory, entries = Memory(), []
    watch(train, [memory], MetricsCallback(report_every=2))(
        Gamble(),
        12 * STEPS,
        action_repeat=2,
        num_resets_per_eval=2,
        run_evals=False,
        wrap_env_fn=lambda env, **options: Ledger(envs.training.wrap(env, **options), entries),
    )
    # Two epochs of three updates, each of which ends with a report.
    assert memory.steps("episode/count") == [2 * STEPS * update for update in (2, 3, 5, 6)]
    assert memory.steps("losses/actor/mean") == [12 * STEPS]
    assert memory.values("episode/total")[-1] == len(entries) > 5
    for ours, theirs in {"return": "sum_reward", "length": "length"}.items():
        expected = np.mean([entry[theirs] for entry in entries])
        assert mean_over_all_episodes(memory, ours) == pytest.approx(expected, rel=1e-5)


def test_the_same_on_two_devices():
    test = f"{__file__}::{test_repeated_actions_and_forced_resets_on_every_device.__name__}"
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", test]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert "1 passed" in done.stdout, done.stdout


def test_an_alarm_from_an_env_that_came_wrapped_stops_training_and_returns_the_policy():
    memory, env = Memory(), envs.training.wrap(Gamble(limit=1, broken_step=3), episode_length=8)
    watched = watch(train, [memory], MetricsCallback("basic,health", health=HealthConfig(action="stop")))
    make_policy, params, metrics = watched(env, 9 * STEPS, wrap_env=False, num_evals=4)
    assert f"At step {3 * ENVS}, the first non-finite value appeared in reward" in memory.alarms[0].message
    assert memory.records[-1].step == 3 * STEPS
    assert make_policy(params)(jnp.zeros(1), jax.random.key(0))[0].shape == (1,)
    assert "eval/episode_reward" in metrics


class Puck(envs.Env):
    """Slides along a line, and the action times `grip` pushes it."""

    observation_size, action_size, backend = 2, 1, "none"

    def __init__(self, grip):
        self.grip = grip

    def reset(self, rng):
        obs, zero = jax.random.normal(rng, (2,)), jnp.float32(0)
        return envs.State(obs, obs, zero, zero, {})

    def step(self, state, action):
        place, speed = state.pipeline_state
        obs = jnp.stack([place + 0.1 * speed, speed + 0.1 * (self.grip * action[0] - place)])
        return state.replace(pipeline_state=obs, obs=obs, reward=-abs(place))


@pytest.mark.parametrize(("grip", "alarms"), [(1, []), (0, ["action_ignored"])])
def test_only_an_env_that_ignores_the_action_raises_an_alarm(grip, alarms):
    memory = Memory()
    sizes = {"num_envs": 16, "batch_size": 16, "unroll_length": 16, "episode_length": 50}
    watch(train, [memory], "health")(Puck(grip), 8 * 512, run_evals=False, **sizes)
    states = {check.alarm: check.status for record in memory.records for check in record.checks}
    stages = {each.stage: each.status for record in memory.records for each in record.stages}
    assert stages["rollout"] == ("departs" if alarms else "matches")
    assert [alarm.name for alarm in memory.alarms] == alarms
    assert "observation_constant" not in states  # so it ran


def test_the_loggers_are_closed_when_training_fails():
    memory = Memory()
    with pytest.raises(ValueError, match="episode_length"):
        watch(train, [memory])(Gamble(), STEPS, episode_length=None)
    assert memory.closed


def test_what_brax_cannot_do_is_named():
    with pytest.raises(InputError, match="brax cannot give GRAD_NORM"):
        watch(ppo.train, [], "losses,grad_norm")
    with pytest.raises(InputError, match=r"takes brax's ppo\.train"):
        watch(sac.train, [])


def test_the_example(tmp_path):
    assert_example_runs("brax_ppo.py", tmp_path, 5000)
