"""PPO as one jitted scan, in linen, with four seeds under vmap. Statements marked `# +` add the metrics."""

import os

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.training.train_state import TrainState

from rollscope import ALL, MetricsCallback, Minibatch, Monitor, Reporter, Rollout, monitored_scan
from rollscope.envs import make
from rollscope.integrations.optax import watch
from rollscope.loggers import ConsoleLogger, TensorBoardLogger

ENVS, STEPS, EPOCHS, CLIP = 32, 64, 8, 0.2
UPDATES = max(1, int(os.environ.get("TOTAL_STEPS", 100_000)) // (ENVS * STEPS))
envs = make("cartpole").vectorized(ENVS, seed=0)  # stands in for any env library that resets by itself


class ActorCritic(nn.Module):
    @nn.compact
    def __call__(self, obs):
        logits = nn.Sequential([nn.Dense(64), nn.tanh, nn.Dense(2)])(obs)
        value = nn.Sequential([nn.Dense(64), nn.tanh, nn.Dense(1)])(obs)
        return nn.log_softmax(logits), value[..., 0]


def pick(log_probs, action):
    return jnp.take_along_axis(log_probs, action[..., None], -1)[..., 0]


def update(runner, key):
    learner, env_state, obs = runner

    def act(carry, key):
        env_state, obs = carry
        log_probs, value = learner.apply_fn(learner.params, obs)
        act_key, env_key = jax.random.split(key)
        action = jax.random.categorical(act_key, log_probs)
        env_state, outcome = envs.step(env_key, env_state, action)
        return (env_state, outcome.obs), (obs, action, pick(log_probs, action), value, outcome)

    (env_state, obs), batch = jax.lax.scan(act, (env_state, obs), jax.random.split(key, STEPS))
    seen, action, log_prob, value, outcome = batch
    next_value = jnp.where(outcome.terminated, 0, learner.apply_fn(learner.params, outcome.final_obs)[1])

    def discount(later, now):
        advantage = now[0] + 0.99 * 0.95 * jnp.where(now[1], 0, later)
        return advantage, advantage

    errors = 0.05 * outcome.reward + 0.99 * next_value - value
    advantage = jax.lax.scan(discount, jnp.zeros(ENVS), (errors, outcome.ended), reverse=True)[1]
    target = value + advantage

    def loss(params):
        log_probs, prediction = learner.apply_fn(params, seen)
        new_log_prob = pick(log_probs, action)
        ratio = jnp.exp(new_log_prob - log_prob)
        scaled = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        actor = -jnp.minimum(ratio * scaled, ratio.clip(1 - CLIP, 1 + CLIP) * scaled).mean()
        critic = 0.5 * jnp.square(prediction - target).mean()
        minibatch = Minibatch(  # +
            {"actor": actor, "critic": critic},
            log_ratio=new_log_prob - log_prob,
            log_prob=new_log_prob,
            clip_range=CLIP,
            entropy=-(jnp.exp(log_probs) * log_probs).sum(-1),
            value=prediction,
            old_value=value,
            value_target=target,
            advantage=scaled,
        )
        return actor + critic, minibatch

    def learn(learner, _):
        grads, minibatch = jax.grad(loss, has_aux=True)(learner.params)
        return learner.apply_gradients(grads=grads), minibatch

    learner, minibatches = jax.lax.scan(learn, learner, length=EPOCHS)
    rollout = Rollout(  # +
        outcome.reward,
        outcome.terminated,
        outcome.truncated,
        obs=seen,
        action=action,
        log_prob=log_prob,
        value=value,
        value_target=target,
        advantage=advantage,
    )
    signals = {"rollout": rollout, "minibatch": minibatches, "optimizer": learner.opt_state}  # +
    return (learner, env_state, obs), {**signals, "params": learner.params}  # +


def train(key):
    env_key, network_key, key = jax.random.split(key, 3)
    env_state, obs = envs.reset(env_key)
    optimizer = watch(optax.chain(optax.clip_by_global_norm(0.5), optax.adam(3e-3)))  # + watch(...)
    learner = TrainState.create(
        apply_fn=ActorCritic().apply, params=ActorCritic().init(network_key, obs), tx=optimizer
    )
    keys = jax.random.split(key, UPDATES)
    runner = (learner, env_state, obs)
    return monitored_scan(monitor, update, runner, keys, minibatch_axes=1, stream=reporter)[0]  # +


monitor = Monitor([MetricsCallback(level=ALL)])  # +
with Reporter(monitor, [TensorBoardLogger("runs/own_loop"), ConsoleLogger()]) as reporter:  # +
    jax.jit(jax.vmap(train))(jax.random.split(jax.random.key(0), 4))
