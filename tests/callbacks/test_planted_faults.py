"""Each alarm, with its fault planted in a real training run; and healthy runs, which raise none."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from rollscope import MetricsCallback, PPOConfig
from rollscope.callbacks import EvalCallback, HealthConfig
from rollscope.envs import make
from rollscope.envs.cartpole import CartPole
from rollscope.envs.env import Batched
from rollscope.envs.pendulum import Pendulum
from rollscope.ppo import rollout as acting
from rollscope.ppo.distributions import Categorical
from tests.helpers import train

BATCH = 64 * 32


def alarms(updates=30, env="cartpole", network=None, **settings):
    config = PPOConfig(total_steps=updates * BATCH, **settings)
    records = train(MetricsCallback("health"), env=env, config=config, network=network)[1]
    found = [(alarm.name, alarm.message) for record in records for alarm in record.alarms]
    print(found)
    assert len(dict(found)) == len(found)
    return dict(found)


class Network(nnx.Module):
    def __init__(self, rngs, activation=jnp.tanh, bias=0.0, value=lambda value: value):
        self.activation, self.value = activation, value
        self.trunk = nnx.Linear(4, 32, bias_init=nnx.initializers.constant(bias), rngs=rngs)
        self.actor, self.critic = nnx.Linear(32, 2, rngs=rngs), nnx.Linear(32, 1, rngs=rngs)

    def __call__(self, obs):
        features = self.activation(self.trunk(obs))
        return Categorical(self.actor(features)), self.value(self.critic(features))


class OneBadEnv(Pendulum):
    def vectorized(self, num_envs, seed, render=False):
        class Faulty(Batched):
            def step(self, key, state, action):
                broken = (jnp.arange(num_envs) == 5) & (state.elapsed == 70)
                state, outcome = super().step(key, state, action)
                return state, outcome.replace(reward=jnp.where(broken, jnp.nan, outcome.reward))

        return Faulty(self, num_envs)


@pytest.mark.heavy
def test_a_nan_from_one_env_is_traced_to_it_and_stops_the_run():
    callback = MetricsCallback("health", health=HealthConfig(action="stop"))
    result, records = train(callback, env=OneBadEnv(), config=PPOConfig())
    (alarm,) = [alarm for record in records for alarm in record.alarms]
    assert f"At step {71 * 64:,}, the first non-finite value appeared in reward of env 5." in alarm.message
    assert (result.stop_reason, result.step <= 4 * BATCH) == ("the alarm nonfinite fired", True)


@pytest.mark.slow
def test_a_nan_born_in_a_layer():
    found = alarms(3, network=lambda rngs: Network(rngs, activation=lambda x: jnp.sqrt(x + 1.5)))
    assert "starting at the layer trunk" in found.pop("nonfinite")
    assert not found


@pytest.mark.slow
def test_a_nan_born_in_the_backward_pass():
    found = alarms(
        3, network=lambda rngs: Network(rngs, activation=lambda x: x + jnp.sqrt(x - jax.lax.stop_gradient(x)))
    )
    assert "the gradient of trunk/bias, trunk/kernel." in found.pop("nonfinite")
    assert not found


@pytest.mark.slow
def test_stale_log_probabilities(monkeypatch):
    collect = acting.collect

    def one_step_late(*arguments):
        position, experience = collect(*arguments)
        return position, experience.replace(log_prob=jnp.roll(experience.log_prob, 1, axis=0))

    monkeypatch.setattr(acting, "collect", one_step_late)
    assert next(iter(alarms(5))) == "first_ratio_error"


@pytest.mark.slow
def test_a_learning_rate_a_hundred_times_too_high():
    assert list(alarms(10, learning_rate=0.1, learning_rate_schedule="constant")) == [
        "kl_spike",
        "entropy_collapse",
    ]


@pytest.mark.slow
def test_a_critic_cut_off_from_its_gradient():
    found = alarms(network=lambda rngs: Network(rngs, value=lambda value: 0 * jax.lax.stop_gradient(value)))
    assert set(found) == {"critic_explains_nothing", "vanishing_gradients"}
    assert "critic/bias among them" in found["vanishing_gradients"]


@pytest.mark.slow
def test_rewards_in_the_millions():
    class Generous(CartPole):
        def step(self, key, state, action):
            return super().step(key, state, action).replace(reward=jnp.float32(1e6))

    assert (
        "The gradient of critic/" in alarms(3, env=Generous(), normalize_rewards=False)["exploding_gradients"]
    )


@pytest.mark.slow
def test_dead_relus():
    found = alarms(network=lambda rngs: Network(rngs, activation=nnx.relu, bias=-20.0))
    assert "100% of the units of trunk" in found["dormant_units"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "steps", "good"), [("cartpole", 300_000, 450), ("pendulum", 1_000_000, -250)]
)
@pytest.mark.usefixtures("optimised")
def test_five_healthy_seeds_learn_and_raise_no_alarm(env, steps, good):
    config = PPOConfig(total_steps=steps, seeds=5)
    records = train(MetricsCallback("health"), EvalCallback(steps, 64), env=make(env), config=config)[1]
    returns = [record.scalars["eval/episode/return/mean"] for record in records[-5:]]
    print(np.round(returns))
    assert [alarm for record in records for alarm in record.alarms] == []
    assert min(returns) > good
