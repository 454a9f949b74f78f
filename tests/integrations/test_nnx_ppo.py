"""`watch` around the installed nnx-ppo's `train_ppo`."""

import dataclasses
import functools
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx, struct

pytest.importorskip("nnx_ppo")

from nnx_ppo.algorithms import ppo as library
from nnx_ppo.algorithms.config import EvalConfig, PPOConfig, TrainConfig, VideoConfig
from nnx_ppo.algorithms.ppo import new_training_state, train_ppo
from nnx_ppo.algorithms.rollout import SlimData
from nnx_ppo.algorithms.types import LoggingLevel
from nnx_ppo.networks.factories import make_mlp_actor_critic

from rollscope import ALL, MetricsCallback
from rollscope.callbacks import HealthConfig
from rollscope.core.errors import InputError
from rollscope.integrations.nnx_ppo import hooks, watch
from rollscope.integrations.shared.coverage import NNX_PPO
from tests.integrations.support import Memory, assert_example_runs, assert_notice_is_true

ENVS, LENGTH, UPDATES = 4, 5, 6
STEPS = ENVS * LENGTH
PPO = PPOConfig(ENVS, LENGTH, UPDATES * STEPS, n_epochs=1, n_minibatches=2)
NO_EVAL = TrainConfig(PPO, EvalConfig(enabled=False))
pytestmark = pytest.mark.filterwarnings("ignore:nnx-ppo gives")


class State(struct.PyTreeNode):
    obs: jax.Array
    reward: jax.Array
    done: jax.Array
    info: dict
    metrics: dict

    @property
    def data(self):
        """What nnx-ppo keeps of each frame for `render`."""
        return SlimData(*[self.obs] * len(SlimData._fields))


class Countdown:
    """Lasts 3 to 9 steps, of which the time limit allows 7. The reward is the step's number plus the action.

    It keeps its own return, and shows it to nnx-ppo as a metric on the last step.
    """

    def __init__(self, broken_step=None):
        self.broken_step = broken_step

    def reset(self, rng):
        zero = jnp.float32(0)
        return self._state(zero, jax.random.randint(rng, (), 3, 10).astype(float), zero, zero)

    def step(self, state, action):
        time, end = state.obs[0] + 1, state.obs[1]
        reward = jnp.where(time == (self.broken_step or -1), jnp.nan, time + action[0])
        return self._state(time, end, reward, state.info["total"] + reward)

    def _state(self, time, end, reward, total):
        done = (time >= end) | (time >= 7)
        info = {"total": total, "truncated": done & (time < end)}
        metrics = {"final_return": done * total, "final_length": done * time, "constant": 2.0}
        return State(jnp.stack([time, end]), reward, done.astype(float), info, metrics)

    def render(self, trajectory, **_):
        return [np.full((6, 8, 3), 20 * index, np.uint8) for index in range(len(trajectory))]


def make_networks():
    return make_mlp_actor_critic(2, 1, [4], [4], nnx.Rngs(0))


def assert_episodes_are_nnx_ppos(record, theirs):
    """Its means over all steps, of values that are zero except at an end, give its sums over episodes."""

    def total(key):
        return sum(float(metrics[key]) * STEPS for metrics in theirs)

    count = round(total("rollout_batch/done_rate"))
    assert record.scalars["episode/count"] == count
    if count:
        for ours, key in [
            ("return/mean", "env/final_return/mean"),
            ("length/mean", "env/final_length/mean"),
            ("truncated_rate", "rollout_batch/truncation_rate"),
        ]:
            assert record.scalars[f"episode/{ours}"] == pytest.approx(total(key) / count, rel=1e-5)


@pytest.fixture(scope="module")
def run():
    memory, theirs, videos = Memory(), {}, []
    config = TrainConfig(
        PPO,
        EvalConfig(every_steps=3 * STEPS, n_envs=2, max_episode_length=8),
        VideoConfig(enabled=True, episode_length=3),
    )
    with pytest.warns(UserWarning, match=r"nnx-ppo gives only part of ACTOR_EXTRA, LAYERS") as notes:
        train = watch(train_ppo, [memory], MetricsCallback(ALL, percentiles=[50], histograms=True))
    assert [note.filename for note in notes] == [__file__]
    result = train(
        Countdown(),
        make_networks(),
        config,
        log_fn=lambda metrics, step: theirs.update({step: metrics}),
        video_fn=videos.append,
    )
    return SimpleNamespace(memory=memory, theirs=theirs, videos=videos, result=result, config=config)


@pytest.mark.heavy
def test_episodes_agree_with_nnx_ppos_own_sums(run):
    records = run.memory.having("episode/count")
    assert [record.step for record in records] == [STEPS * (update + 1) for update in range(UPDATES)]
    for record in records:
        assert_episodes_are_nnx_ppos(record, [run.theirs[record.step]])
    assert records[-1].scalars["episode/total"] == sum(run.memory.values("episode/count")) > 15
    assert records[-1].scalars["episode/constant/mean"] == 2
    assert "episode/return" in records[-1].histograms


def test_the_notice_is_true(run):
    assert_notice_is_true(NNX_PPO, run.memory)


def test_its_values_keep_their_keys_unless_the_meaning_differs(run):
    last, theirs = run.memory.having("episode/count")[-1].scalars, run.theirs[UPDATES * STEPS]
    for key in ("losses/actor/mean", "grad_norm/std", "rollout_batch/obs/mean", "losses/critic_R^2/mean"):
        assert last[key] == theirs[key]
    assert last["losses/normalized_advantages/std"] == theirs["losses/advantages/std"]
    assert last["losses/advantages/std"] != theirs["losses/advantages/std"]
    assert "total_steps" not in run.memory.keys


def test_evaluations_and_videos_arrive_at_their_steps(run):
    history = run.result.eval_history
    assert run.memory.steps("eval/episode/return/mean") == [0, 3 * STEPS, 6 * STEPS]
    assert run.memory.values("eval/episode/return/p50") == [one["eval/episode_reward/p50"] for one in history]
    assert run.memory.steps("throughput/eval_sps") == [3 * STEPS, 6 * STEPS]  # the first one compiled
    video = run.memory.records[0].media["video"]
    assert (video.width, video.height, len(run.videos)) == (8, 6, 1)


def test_the_last_record_has_the_final_weights(run):
    leaves = jax.tree.leaves(nnx.state(run.result.training_state.networks, nnx.Param))
    weights = np.concatenate([np.ravel(leaf) for leaf in leaves])
    assert run.memory.values("weights/mean")[-1] == pytest.approx(weights.mean(), abs=1e-7)
    assert run.memory.values("weights/p50")[-1] == pytest.approx(np.median(weights), abs=1e-7)


def test_the_loggers_get_the_settings_and_are_closed(run):
    assert (run.memory.info.config["ppo"]["n_envs"], run.memory.info.total_steps) == (ENVS, UPDATES * STEPS)
    assert (run.memory.info.config["env"], run.memory.info.config["network"]["class"]) == (
        "Countdown",
        type(make_networks()).__name__,
    )
    assert "'out_features': 4" in str(run.memory.info.config["network"])
    assert run.memory.closed
    assert run.config.ppo.logging_level == LoggingLevel.LOSSES


@pytest.mark.heavy
@pytest.mark.usefixtures("optimised")  # or two programs round the same sum differently
def test_a_resumed_run_trains_as_unwatched_and_drops_episodes_that_lost_their_start():
    env, memory, theirs, start = Countdown(), Memory(), [], 2**25
    state = new_training_state(env, make_networks(), ENVS, seed=0)
    under_way = state.env_states.replace(obs=jnp.tile(jnp.array([2.0, 3.0]), (ENVS, 1)))  # one step is left
    state = state.replace(env_states=under_way, steps_taken=jnp.float32(start))
    level = LoggingLevel.LOSSES | LoggingLevel.ROLLOUT_STATS | LoggingLevel.ENV_METRICS
    config = dataclasses.replace(NO_EVAL, ppo=dataclasses.replace(PPO, logging_level=level))
    twin = nnx.clone(state)
    unwatched = train_ppo(env, twin.networks, config, initial_state=twin, total_steps=start + 5 * STEPS)
    train = functools.partial(train_ppo, env, state.networks, config, initial_state=state)

    watch(train, [memory], MetricsCallback("episodes", report_every=2))(
        total_steps=start + 5 * STEPS, log_fn=lambda metrics, _: theirs.append(metrics)
    )

    assert theirs[-1] == unwatched.final_metrics
    assert [record.step - start for record in memory.records] == [2 * STEPS, 4 * STEPS, 5 * STEPS]
    ends = sum(float(metrics["rollout_batch/done_rate"]) * STEPS for metrics in theirs[:2])
    assert memory.values("episode/count")[0] == round(ends) - ENVS
    assert min(memory.values("episode/length/min")) >= 3
    assert_episodes_are_nnx_ppos(memory.records[1], theirs[2:4])
    assert_episodes_are_nnx_ppos(memory.records[2], theirs[4:])


@pytest.mark.heavy
def test_an_alarm_names_the_reward_and_stops_training():
    memory = Memory()
    train = watch(train_ppo, [memory], MetricsCallback("health", health=HealthConfig(action="stop")))
    result = train(Countdown(broken_step=2), make_networks(), NO_EVAL)
    assert "reward of env 0" in memory.alarms[0].message
    assert (result.total_iterations, NO_EVAL.ppo.total_steps) == (1, UPDATES * STEPS)


@pytest.mark.heavy
def test_the_stages_are_those_of_nnx_ppos_own_arrays():
    memory, ppo = Memory(), PPOConfig(16, 20, 4 * 320, n_epochs=3, n_minibatches=2, learning_rate=0.03)
    watch(train_ppo, [memory], "health")(Countdown(), make_networks(), TrainConfig(ppo, NO_EVAL.eval))
    stages = {each.stage: each for record in memory.records for each in record.stages}
    assert stages.pop("optimiser").detail == "the library does not show what it needs"
    assert [each for each in stages.values() if each.status != "matches"] == []
    assert "γ = 0.99, λ = 0.95" in stages["advantages"].detail
    assert memory.alarms == []


def test_a_loss_that_is_called_from_elsewhere_gives_no_minibatch():
    def ppo_loss():
        return library.gae(), {}

    with mock.patch.object(library, "gae", return_value=1.0):
        assert hooks._ppo_loss(ppo_loss) == (1.0, {})


class Unrewarded(Countdown):
    def step(self, state, action):
        return super().step(state, action).replace(reward=jnp.float32(0))


@pytest.mark.heavy
@pytest.mark.parametrize(("env", "alarms"), [(Countdown, []), (Unrewarded, ["reward_constant"])])
def test_only_an_env_that_loses_its_reward_raises_an_alarm(env, alarms):
    memory = Memory()
    watch(train_ppo, [memory], "health")(env(), make_networks(), NO_EVAL, total_steps=8192)
    assert memory.records[-1].step >= 8192
    assert [alarm.name for alarm in memory.alarms] == alarms


def test_the_loggers_are_closed_when_training_fails():
    memory = Memory()
    with pytest.raises(AttributeError, match="reset"):
        watch(train_ppo, [memory])(object(), make_networks(), NO_EVAL)
    assert memory.closed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((new_training_state, []), "takes nnx-ppo's train_ppo"),
        ((train_ppo, "wandb"), "is not a logger"),
        ((train_ppo, [], LoggingLevel.ALL), "`metrics` must be a Level"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        watch(*arguments)


@pytest.mark.heavy
def test_the_example(tmp_path):
    assert_example_runs("nnx_ppo_point.py", tmp_path, 5_000)
