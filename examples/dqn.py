"""DQN as one jitted scan, with a sweep over the learning rate. The lines marked `# +` add the metrics."""

import os

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.training.train_state import TrainState

from rollscope import ALL, MetricsCallback, Minibatch, Monitor, Reporter, Rollout, monitored_scan
from rollscope.envs import make
from rollscope.loggers import ConsoleLogger, TensorBoardLogger

ENVS, SLOTS, BATCH, WARM_UP = 8, 4096, 128, 100
UPDATES = int(os.environ.get("TOTAL_STEPS", 120_000)) // ENVS
RATES = jnp.array([3e-4, 2e-3])
envs = make("cartpole").vectorized(ENVS, seed=0)
network = nn.Sequential([nn.Dense(64), nn.relu, nn.Dense(64), nn.relu, nn.Dense(2)])


def act(params, env_state, obs, epsilon, key):
    coin_key, action_key, env_key = jax.random.split(key, 3)
    explores = jax.random.bernoulli(coin_key, epsilon, (ENVS,))
    greedy = network.apply(params, obs).argmax(-1)
    action = jnp.where(explores, jax.random.randint(action_key, (ENVS,), 0, 2), greedy)
    env_state, outcome = envs.step(env_key, env_state, action)
    step = {"obs": obs, "action": action, "reward": outcome.reward, "next_obs": outcome.final_obs}
    return env_state, outcome.obs, step | {"terminated": outcome.terminated, "truncated": outcome.truncated}


def loss(params, target, batch):
    q = network.apply(params, batch["obs"])[jnp.arange(BATCH), batch["action"]]
    later = jnp.where(batch["terminated"], 0, network.apply(target, batch["next_obs"]).max(-1))
    error = batch["reward"] + 0.99 * later - q
    total = optax.huber_loss(error).mean()
    return total, Minibatch({"td": total}, metrics={"q": q, "td_error": error})  # +


def update(runner, index):
    learner, target, buffer, env_state, obs, key = runner
    key, act_key, slot_key, env_key = jax.random.split(key, 4)
    epsilon = jnp.maximum(1 - 4 * index / UPDATES, 0.05)
    env_state, obs, step = act(learner.params, env_state, obs, epsilon, act_key)
    buffer = jax.tree.map(lambda stored, new: stored.at[index % SLOTS].set(new), buffer, step)

    slots = jax.random.randint(slot_key, (BATCH,), 0, jnp.minimum(index + 1, SLOTS))
    columns = jax.random.randint(env_key, (BATCH,), 0, ENVS)
    batch = jax.tree.map(lambda stored: stored[slots, columns], buffer)
    grads, minibatch = jax.grad(loss, has_aux=True)(learner.params, target, batch)
    learns = index >= WARM_UP
    learner = jax.lax.cond(learns, lambda: learner.apply_gradients(grads=grads), lambda: learner)
    target = optax.incremental_update(learner.params, target, 0.02)

    rollout = Rollout.of(jax.tree.map(lambda leaf: leaf[None], step))  # + with a time axis of one step
    signals = {"rollout": rollout, "minibatch": minibatch.replace(grads=grads, valid=learns)}  # +
    return (learner, target, buffer, env_state, obs, key), signals


def train(rate):
    env_key, network_key, key = jax.random.split(jax.random.key(0), 3)
    env_state, obs = envs.reset(env_key)
    params = network.init(network_key, obs)
    learner = TrainState.create(apply_fn=network.apply, params=params, tx=optax.adam(rate))
    step = jax.eval_shape(act, params, env_state, obs, 1.0, key)[2]
    buffer = jax.tree.map(lambda leaf: jnp.zeros((SLOTS, *leaf.shape), leaf.dtype), step)
    runner = (learner, params, buffer, env_state, obs, key)
    monitored_scan(monitor, update, runner, jnp.arange(UPDATES), minibatch_axes=0, stream=reporter)  # +


monitor = Monitor([MetricsCallback(level=ALL, report_every=250)])  # +
loggers = [TensorBoardLogger("runs/dqn"), ConsoleLogger()]  # +
with Reporter(monitor, loggers, runs=[{"learning_rate": rate} for rate in RATES]) as reporter:  # +
    jax.jit(jax.vmap(train))(RATES)
