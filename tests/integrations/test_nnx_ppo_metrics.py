"""The keys that rollscope shares with nnx-ppo, against its functions on the same arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

pytest.importorskip("nnx_ppo")

from nnx_ppo.algorithms import metrics as theirs
from nnx_ppo.algorithms.types import LoggingLevel, Transition
from nnx_ppo.networks.factories import make_mlp_actor_critic
from nnx_ppo.networks.types import PPONetworkOutput

from rollscope import ALL, Level, MetricsCallback, Minibatch, Monitor, Rollout
from rollscope.core.errors import InputError
from rollscope.integrations.nnx_ppo import compute_metrics, log_weight_stats

EVERYTHING = LoggingLevel.ALL | LoggingLevel.ROLLOUT_OBS
PERCENTILES = (0, 25, 50, 75, 100)
TIME, ENVS, MINIBATCHES, CLIP = 6, 4, 3, 0.2
rng = np.random.default_rng(0)


def normal(*shape):
    return rng.normal(1, 2, shape).astype(np.float32)


DONE = rng.random((TIME, ENVS)) < 0.4
TRANSITION = Transition(
    obs={"joints": normal(TIME, ENVS, 3), "goal": normal(TIME, ENVS, 2)},
    network_output=PPONetworkOutput(normal(TIME, ENVS, 2), normal(TIME, ENVS), normal(TIME, ENVS)),
    rewards={"speed": normal(TIME, ENVS), "effort": normal(TIME, ENVS)},
    done=DONE,
    truncated=DONE & (rng.random((TIME, ENVS)) < 0.5),
    next_obs=None,
    metrics={
        "env": {"fell": DONE, "body": {"height": normal(TIME, ENVS)}},
        "net": {0: {"sigma": normal(TIME, ENVS, 2)}},
    },
)
ADVANTAGES = normal(TIME, ENVS)
MINIBATCH = Minibatch(
    losses={name: normal(MINIBATCHES) for name in ("actor", "critic", "regularization")},
    log_ratio=normal(MINIBATCHES, 8) / 10,
    value=normal(MINIBATCHES, 8),
    value_target=normal(MINIBATCHES, 8),
    grads={"a": normal(MINIBATCHES, 5), "b": normal(MINIBATCHES, 2)},
)
# What nnx-ppo's update hands to `compute_metrics`: one value for each minibatch.
LOSS_METRICS = {
    **{f"losses/{name}": values for name, values in MINIBATCH.losses.items()},
    "losses/clipping_fraction": (abs(np.exp(MINIBATCH.log_ratio) - 1) > CLIP).mean(axis=1),
    "losses/advantages": ADVANTAGES,
    "losses/critic_R^2": 1
    - ((MINIBATCH.value - MINIBATCH.value_target) ** 2).mean(axis=1) / MINIBATCH.value_target.var(axis=1),
    "grad_norm": np.linalg.norm(np.hstack(list(MINIBATCH.grads.values())), axis=1),
}


def floats(metrics):
    return {key: float(value) for key, value in metrics.items()}


def close_to(metrics):
    return pytest.approx(floats(metrics), rel=1e-5, abs=1e-6)


@pytest.fixture(scope="module")
def networks():
    return make_mlp_actor_critic(3, 2, [4], [4], nnx.Rngs(0))  # its normaliser's variables are not weights


@pytest.fixture(scope="module")
def expected(networks):
    """nnx-ppo gives either moments or percentiles, and rollscope both."""

    @nnx.jit
    def both(networks):
        metrics = {}
        for percentiles in (None, PERCENTILES):
            metrics |= theirs.compute_metrics(LOSS_METRICS, TRANSITION, EVERYTHING, percentiles)
            theirs.log_weight_stats(metrics, networks, percentiles)
        return metrics

    return both(networks)


@pytest.mark.heavy
def test_a_monitor_gives_every_key_of_nnx_ppo_with_the_same_value(networks, expected):
    output = TRANSITION.network_output
    rollout = Rollout(
        reward=TRANSITION.rewards,
        terminated=DONE & ~TRANSITION.truncated,
        truncated=TRANSITION.truncated,
        obs=TRANSITION.obs,
        action=output.actions,
        log_prob=output.loglikelihoods,
        value=output.value_estimates,
        advantage=ADVANTAGES,
        env_metrics=TRANSITION.metrics["env"],
        net_metrics=TRANSITION.metrics["net"],
    )
    minibatches = [
        jax.tree.map(lambda leaf, index=index: leaf[index], MINIBATCH).replace(clip_range=CLIP)
        for index in range(MINIBATCHES)
    ]
    level = ALL & ~(Level.HEALTH | Level.LAYERS | Level.EPISODES)
    monitor = Monitor([MetricsCallback(level, percentiles=PERCENTILES)])
    with pytest.warns(UserWarning, match="Not logged"):
        state = monitor.init(rollout=rollout, minibatch=minibatches[0], params=networks)
    state = monitor.observe(state, rollout=rollout, params=networks)
    for minibatch in minibatches:
        state = monitor.observe(state, minibatch=minibatch)
    (record,) = monitor.decode(monitor.drain(state)[1])

    assert {key: record.scalars.get(key) for key in expected} == close_to(expected)


@pytest.mark.heavy
def test_the_functions_give_nnx_ppos_keys_and_no_others(networks, expected):
    metrics = compute_metrics(LOSS_METRICS, TRANSITION, EVERYTHING, PERCENTILES)
    assert log_weight_stats(metrics, networks, PERCENTILES) is None
    assert floats(metrics) == close_to(expected)


@pytest.mark.parametrize("flag", [*LoggingLevel, LoggingLevel.NONE, LoggingLevel.ALL], ids=str)
def test_each_flag_gives_the_keys_that_it_gives_in_nnx_ppo(flag):
    def keys(function, level):
        found = jax.eval_shape(lambda data: function({}, data, logging_level=level), TRANSITION)
        return {key for key in found if not key.endswith("/nonfinite")}

    assert keys(compute_metrics, flag) == keys(theirs.compute_metrics, flag)


@pytest.mark.parametrize("level", [Level.ACTOR_EXTRA, "actor_extra", LoggingLevel.ACTOR_EXTRA])
def test_either_librarys_level_will_do(level):
    assert set(compute_metrics({}, TRANSITION, level)) == {"loglikelihood/mean", "loglikelihood/std"}


def test_a_level_of_another_type_is_refused():
    with pytest.raises(InputError, match="`logging_level` must be"):
        compute_metrics({}, TRANSITION, 3)


def test_a_nan_is_counted_and_hides_nothing():
    metrics = compute_metrics({"loss": jnp.array([1, 2, jnp.nan])}, TRANSITION, LoggingLevel.LOSSES)
    assert floats(metrics) == {"loss/mean": 1.5, "loss/std": 0.5, "loss/nonfinite": 1}


def test_weights_can_be_logged_under_jit(networks, expected):
    @nnx.jit
    def logged(networks):
        metrics = {}
        log_weight_stats(metrics, networks)
        return metrics

    wanted = {key: expected[key] for key in ("weights/mean", "weights/std")}
    assert floats(logged(networks)) == close_to(wanted | {"weights/nonfinite": 0})


def test_a_network_without_weights_gives_a_warning_and_no_keys():
    metrics = {}
    with pytest.warns(UserWarning, match=r"no nnx\.Param"):
        log_weight_stats(metrics, nnx.Dropout(0.5))
    assert metrics == {}
