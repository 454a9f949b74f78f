import logging

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from rollscope import ALL, NONE, Callback, MetricsCallback, PPOConfig, Trainer
from rollscope.envs import Box, Discrete, Env, Step, make
from rollscope.envs.cartpole import CartPole
from rollscope.envs.env import Batched
from rollscope.loggers import MemoryLogger, TensorBoardLogger, WandbLogger
from rollscope.loggers.glossary import description_of
from rollscope.ppo.distributions import Categorical, Gaussian
from rollscope.ppo.normalizers import Normalizer
from rollscope.ppo.rollout import advantages
from rollscope.ppo.shuffle import shuffles
from tests.helpers import curves, tiny_config, train
from tests.readback import read_tensorboard, read_wandb


@pytest.fixture(scope="module")
def full_run(tmp_path_factory):
    folder, memory, compiled = tmp_path_factory.mktemp("run"), MemoryLogger(), []
    loggers = [memory, TensorBoardLogger(folder / "tb"), WandbLogger(dir=folder)]
    trainer = Trainer(make("cartpole"), tiny_config(updates=7), loggers=loggers)
    trainer.add_callback(
        MetricsCallback(level=ALL, percentiles=(0, 50, 99.9), histograms=True, report_every=5)
    )

    def note(event, duration, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            compiled.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(note)
    result = trainer.fit()
    jax.monitoring.unregister_event_duration_listener(note)
    return result, memory.records, folder, compiled


@pytest.mark.heavy
def test_both_trackers_hold_the_records(full_run):
    _, records, folder, _ = full_run
    for tracker in (read_tensorboard(folder / "tb"), read_wandb(folder)):
        assert set(tracker.scalars) == {key for record in records for key in record.scalars}
        for record in records:
            found = {key: dict(tracker.scalars[key])[record.step] for key in record.scalars}
            assert found == pytest.approx(record.scalars, rel=1e-6)
        assert sum(tracker.histograms["losses/advantages"][0][1].counts) == 5 * 128
        assert tracker.config["num_envs"] == 8


def test_the_last_updates_are_reported_and_the_update_compiles_once(full_run):
    result, records, _, compiled = full_run
    assert [record.step for record in records] == [5 * 128, 7 * 128] == [640, result.step]
    assert sum("_learn" in name for name in compiled) == 1
    assert compiled.count("jit(observe)") == 2  # acting and learning
    assert len(compiled) - 1 == len(set(compiled)) <= 5


def test_every_key_is_in_the_manual_and_every_flag_gives_keys(full_run):
    keys = full_run[1][-1].scalars.keys()
    groups = {key.split("/")[0] for key in keys}
    assert groups >= {"losses", "policy", "critic", "rollout_batch", "env", "net", "grad_norm", "weights"}
    assert groups >= {"layers", "episode", "throughput", "loglikelihood", "learning_rate"}
    assert [key for key in keys if not description_of(key)] == []


@pytest.mark.heavy
def test_logging_does_not_change_training(full_run):
    bare, records = train(MetricsCallback(NONE), config=tiny_config(updates=7))
    for ours, theirs in zip(*map(jax.tree.leaves, (full_run[0].policy, bare.policy)), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-6)
    assert curves(records) == {}


@pytest.mark.heavy
def test_reports_of_single_updates_add_up_to_a_report_of_five(full_run):
    _, singles = train(MetricsCallback(ALL, percentiles=(0, 50)), config=tiny_config(updates=7))
    whole = full_run[1][0].scalars
    merges = {
        "episode/count": sum,
        "losses/critic/mean": np.mean,
        "grad_norm/p0": min,
        "weights/mean": np.mean,
    }
    for key, merge in merges.items():
        assert merge([record.scalars[key] for record in singles[:5]]) == pytest.approx(whole[key], rel=1e-3)
    assert singles[4].scalars["episode/total"] == whole["episode/total"]


@pytest.mark.heavy
def test_the_last_step_of_a_lost_episode_owes_nothing_to_the_steps_after_it():
    class LosesItsThirdStep(Batched):
        def step(self, key, state, action):
            lost = state.elapsed == 2
            state, outcome = super().step(key, state, action)
            return state, outcome.replace(valid=~lost, abandoned=lost, ended=outcome.ended | lost)

    class Lossy(CartPole):
        def vectorized(self, num_envs, seed):
            return LosesItsThirdStep(self, num_envs)

    class Excess(Callback):
        needs = ("rollout.advantage",)

        def measure(self, signals):
            value, advantage = signals.rollout.value, signals.rollout.advantage
            excess = abs(advantage[:-1] - (1 + 0.99 * value[1:] - value[:-1]))
            return {"first": excess[0], "last": excess[1]}

    found = train(Excess(), env=Lossy(), config=tiny_config(1, gamma=0.99, normalize_rewards=False))[
        0
    ].scalars
    assert found["last/mean"] < 1e-5 < 0.5 < found["first/mean"]


def test_advantages_equal_a_plain_loop():
    rng = np.random.default_rng(0)
    reward, value, next_value = rng.normal(size=(3, 40))
    terminated = rng.random(40) < 0.1
    restart = terminated | (rng.random(40) < 0.1)
    expected = np.zeros(40)
    for start in range(40):
        for offset, time in enumerate(range(start, 40)):
            error = reward[time] + 0.9 * next_value[time] * (not terminated[time]) - value[time]
            expected[start] += (0.9 * 0.8) ** offset * error
            if restart[time]:
                break
    found = advantages(*map(jnp.asarray, (reward, value, next_value, terminated, restart)), 0.9, 0.8)
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("shape", [(20, 12), (2, 120)])
def test_a_shuffle_visits_each_sample_once_and_mixes_like_a_uniform_one(shape):
    orders = np.asarray(shuffles(jax.random.key(0), 2000, *shape))
    assert (np.sort(orders) == np.arange(240)).all()
    minibatch = np.argsort(orders) // 60
    for other in (1, 12, 13, 239):  # the next env, the next step, both, and a far one
        assert (minibatch[:, 0] == minibatch[:, other]).mean() == pytest.approx(59 / 239, abs=0.035)
    assert np.abs((minibatch == 0).mean(axis=0) - 0.25).max() < 0.045


class Counting(Env):
    """The observation counts steps, in a pytree. The reward has two terms that cancel."""

    action_space = Box(-1.0, np.ones((2, 1)))
    max_steps = 3

    def reset(self, key):
        return 0, {"count": 0.0, "image": jnp.zeros((2, 2), jnp.uint8)}

    def step(self, key, state, action):
        obs = {"count": state + 1.0, "image": jnp.zeros((2, 2), jnp.uint8)}
        return Step(state + 1, obs, {"gain": 1.0, "cost": -1.0}, False, metrics={"sent": abs(action).max()})


class ValueIsCount(nnx.Module):
    def __init__(self, rngs):
        self.mean = nnx.Param(jnp.zeros((2, 1)))

    def __call__(self, obs):
        self.sow(nnx.Intermediate, "constant", jnp.float32(7))
        return Gaussian(jnp.broadcast_to(self.mean[...], (len(obs["count"]), 2, 1)), jnp.ones(())), obs[
            "count"
        ]


@pytest.mark.heavy
def test_own_network_and_optimiser_and_the_bootstrap_at_a_time_limit():
    config = tiny_config(
        2, gamma=1, gae_lambda=1, rollout_length=6, normalize_obs=False, normalize_rewards=False
    )
    optimizer = optax.inject_hyperparams(optax.sgd)(learning_rate=0.125)
    callback = MetricsCallback(
        "losses,critic_extra,env_metrics,network_metrics,episodes", percentiles=[0, 100]
    )
    result, _ = train(callback, env=Counting(), config=config, network=ValueIsCount, optimizer=optimizer)
    found = result.scalars
    # Every target is the final observation's value, 3. The next episode's first value would make it 0.
    assert (found["losses/advantages/p0"], found["losses/advantages/p100"]) == (1, 3)
    assert (found["learning_rate"], found["net/constant/mean"], found["env/sent/p100"]) == (0.125, 7, 1)
    assert (found["episode/return/gain/mean"], found["episode/return/mean"]) == (3, 0)
    assert result.policy.act({"count": jnp.zeros(()), "image": jnp.zeros((2, 2))})[0].shape == (2, 1)


class Recall(Env):
    """A cue is shown on the first step, and must be repeated on the third."""

    action_space = Discrete(2)

    def reset(self, key):
        cue = jax.random.bernoulli(key)
        return (cue, 0), jnp.array([2.0 * cue - 1])

    def step(self, key, state, action):
        cue, time = state
        return Step((cue, time + 1), jnp.zeros(1), (time == 2) * (action == cue) * 1.0, time == 2)


@pytest.mark.heavy
@pytest.mark.parametrize("cell", ["gru", pytest.param("lstm", marks=pytest.mark.slow)])
def test_a_recurrent_policy_remembers_with_all_metrics(cell):
    config = tiny_config(40, recurrent=cell, num_envs=16, learning_rate=0.01)
    result, records = train(MetricsCallback(ALL), env=Recall(), config=config)
    assert result.scalars["episode/return/mean"] > 0.9
    assert max(record.scalars["policy/first_ratio_error"] for record in records) < 1e-4
    assert {key.split("/")[1] for key in result.scalars if key.endswith("effective_rank")} == {
        "actor",
        "critic",
    }


def test_an_action_mask_is_not_normalised():
    batch = {"action_mask": jnp.ones((2, 3)), "x": jnp.array([1.0, 3.0])}
    found = Normalizer.of(batch).updated(batch, None)(batch)
    assert (found["action_mask"].tolist(), found["x"].tolist()) == ([[1, 1, 1]] * 2, [-1, 1])


class Truncating(Recall):
    def reset(self, key):
        return (True, 0), jnp.array([0])


def test_the_learning_rate_follows_its_schedule(full_run):
    assert [record.scalars["learning_rate"] for record in full_run[1]] == pytest.approx(
        [3e-3 / 7, 1e-3 / 7], rel=1e-5
    )


def test_distributions_equal_scipys():
    from scipy import stats

    mean, log_std, action = np.random.default_rng(0).normal(size=(3, 4, 2))
    gaussian, normal = Gaussian(jnp.asarray(mean), jnp.asarray(log_std)), stats.norm(mean, np.exp(log_std))
    np.testing.assert_allclose(gaussian.log_prob(action), normal.logpdf(action).sum(axis=1), rtol=1e-5)
    np.testing.assert_allclose(gaussian.entropy(), normal.entropy().sum(axis=1), rtol=1e-5)
    masked = Categorical(jnp.log(jnp.array([[0.2, 0.0, 0.8]])))
    assert masked.entropy().item() == pytest.approx(stats.entropy([0.2, 0.8]))
    assert masked.log_prob(jnp.array([2])).item() == pytest.approx(np.log(0.8))


class StopOnce(Callback):
    stopped = False

    def on_report(self, record, reporter):
        if not self.stopped:
            self.stopped = True
            reporter.stop("once")


@pytest.mark.heavy
def test_a_second_fit_goes_on_and_a_third_says_that_it_is_done(full_run, tmp_path):
    trainer = Trainer(make("cartpole"), tiny_config(updates=7), loggers=[TensorBoardLogger(tmp_path)])
    trainer.add_callback(MetricsCallback("episodes"))
    trainer.add_callback(StopOnce())
    first, second = trainer.fit(), trainer.fit()
    assert (first.stop_reason, second.stop_reason, second.step) == ("once", None, 7 * 128)
    assert second.scalars["episode/total"] == full_run[0].scalars["episode/total"]
    assert read_tensorboard(tmp_path).steps("episode/count") == list(range(128, 897, 128))
    with pytest.warns(UserWarning, match="fit did nothing"):
        assert trainer.fit().step == second.step


def test_add_callback_during_fit_is_refused():
    class Greedy(Callback):
        def on_start(self, reporter):
            trainer.add_callback(MetricsCallback())

    trainer = Trainer(make("cartpole"), tiny_config(), loggers=[], callbacks=[Greedy()])
    with pytest.raises(ValueError, match="during fit"):
        trainer.fit()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda _: PPOConfig(num_envs=5, rollout_length=3), r"num_minibatches \(4\) must divide"),
        (lambda _: PPOConfig(num_env=5), "num_env"),
        (lambda _: Trainer("cartpole"), "rollscope.envs.make"),
        (lambda _: train(config=tiny_config(recurrent="gru", num_envs=3)), r"must divide num_envs \(3\)"),
        (lambda _: train(MetricsCallback("episodes"), MetricsCallback("episodes")), "both log"),
        (
            lambda _: train(network=lambda rngs: nnx.Linear(4, 2, rngs=rngs)),
            r"must return \(distribution, value\)",
        ),
        (lambda _: train(env=Truncating()), "obs is int32 after `reset` and float32 after `step`"),
        (lambda folder: train(resume=folder), "holds no checkpoint"),
        (
            lambda folder: Trainer(make("cartpole"), loggers=[TensorBoardLogger(folder / "file")]).fit(),
            "file",
        ),
    ],
)
def test_bad_input_is_named_before_anything_compiles(build, message, tmp_path, caplog):
    (tmp_path / "file").touch()
    with caplog.at_level(logging.WARNING), jax.log_compiles(), pytest.raises(ValueError, match=message):
        build(tmp_path)
    assert "XLA compilation" not in caplog.text


@pytest.mark.slow
def test_it_trains_with_x64_on():
    with jax.enable_x64():
        result, records = train(MetricsCallback(ALL, percentiles=[50]), env="pendulum")
    assert all(np.isfinite(value) for value in result.scalars.values())
    assert not any(record.alarms for record in records)
