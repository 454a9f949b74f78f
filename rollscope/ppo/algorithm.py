"""PPO as pure functions: the first state, and one update."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import jax
import jax.numpy as jnp
import optax
from flax import nnx, struct
from jax import lax
from jax.typing import ArrayLike

from rollscope.core.errors import InputError
from rollscope.core.signals import Minibatch, Rollout
from rollscope.core.signals.activations import Activations, capture_activations
from rollscope.core.signals.parameters import Gradients
from rollscope.envs.types import Memory
from rollscope.envs.vector import VectorEnv, along
from rollscope.ppo import rollout as acting
from rollscope.ppo.config import PPOConfig, Schedule
from rollscope.ppo.loss import Batch, ppo_loss
from rollscope.ppo.networks import default_network
from rollscope.ppo.normalizers import RewardScale
from rollscope.ppo.policy import Policy
from rollscope.ppo.shuffle import shuffles
from rollscope.reducers.tree import Tree

Network = nnx.Module | Callable[[nnx.Rngs], nnx.Module]
Optimizer: TypeAlias = optax.GradientTransformation | Callable[[optax.Schedule], optax.GradientTransformation]
Learner = tuple[nnx.State, optax.OptState]

_PROBE_SIZE = 256


class TrainState(struct.PyTreeNode):
    policy: Policy
    optimizer: optax.OptState
    position: acting.Position
    reward_scale: RewardScale | None
    key: jax.Array
    updates: jax.Array


@dataclass(frozen=True)
class PPO:
    """Holds the parts of a run that never change.

    Attributes:
        spread: Splits the leading axis of a tree's arrays over the devices.
    """

    envs: VectorEnv
    config: PPOConfig
    network: Network | None
    optimizer: Optimizer | None
    spread: Callable[[Tree], Tree]

    def init(self, seed: jax.Array) -> TrainState:
        config = self.config
        env_key, network_key, key = jax.random.split(jax.random.key(seed), 3)
        envs, obs = self.envs.reset(env_key)
        network, obs = self.network, acting.as_rows(obs, self.envs)
        if network is None:
            network = default_network(obs, self.envs.action_space, config, nnx.Rngs(network_key))
        elif not isinstance(network, nnx.Module):
            network = network(nnx.Rngs(network_key))
        policy = Policy.of(network, obs, config.normalize_obs)
        position = acting.Position(envs, obs, policy.initial_memory(self.envs.batch_shape))
        if position.memory is not None and config.num_envs % config.num_minibatches:
            raise InputError(
                f"A recurrent network learns from whole sequences, so num_minibatches "
                f"({config.num_minibatches}) must divide num_envs ({config.num_envs})."
            )
        reward_scale = RewardScale.of(len(jax.tree.leaves(obs)[0])) if config.normalize_rewards else None
        optimizer = self._transform().init(policy.params)
        return TrainState(policy, optimizer, position, reward_scale, key, jnp.int32(0))

    def update(self, state: TrainState) -> tuple[TrainState, dict[str, Tree]]:
        """Act and learn, and give the signals for a `Monitor`, with the gradient steps stacked."""
        config, policy = self.config, state.policy
        key, act_key, shuffle_key = jax.random.split(state.key, 3)
        position, experience = acting.collect(
            self.envs, policy, state.position, act_key, config.rollout_length
        )
        reward_scale, batch = self._targets(state, position, experience)
        (params, optimizer), (minibatches, gradients) = self._learn(state, batch, shuffle_key)
        signals = {
            "rollout": self._rollout(experience, batch),
            "activations": self._activations(policy, batch, experience, state.position.memory),
            "minibatch": minibatches,
            "gradients": jax.tree.map(lambda steps: steps[:, :, 0].T, gradients),
            "params": params,
        }

        # Only now: acting and learning must share one normaliser, or the first ratio would not be 1.
        normalizer = policy.normalizer and policy.normalizer.updated(*_merged((experience.obs, batch.valid)))
        policy = policy.replace(params=params, normalizer=normalizer)
        return TrainState(policy, optimizer, position, reward_scale, key, state.updates + 1), signals

    def _targets(
        self, state: TrainState, position: acting.Position, experience: acting.Experience
    ) -> tuple[RewardScale | None, Batch]:
        """Scale the rewards, and compute the advantages and the value targets."""
        config, policy, outcome = self.config, state.policy, experience.outcome
        reward, terminated, truncated, restart, valid = jax.tree.map(
            lambda leaf: leaf.reshape(experience.value.shape),
            (
                jnp.stack(jax.tree.leaves(outcome.reward)).sum(axis=0, dtype=float),
                outcome.terminated,
                outcome.truncated,
                acting.restarts(outcome),
                outcome.valid,
            ),
        )
        obs = policy.normalize(experience.obs)
        if valid is not None:  # a masked NaN would still reach the gradients
            reward, obs = jax.tree.map(
                lambda leaf: jnp.where(along(valid, leaf), leaf, jnp.zeros_like(leaf)), (reward, obs)
            )
        reward_scale = state.reward_scale
        if reward_scale:
            reward_scale, reward = reward_scale.scaled(reward, restart, valid, config.gamma)
        last_value = policy.predict(policy.normalize(position.obs), position.memory).value
        following = jnp.concatenate([experience.value[1:], last_value[None]])
        next_value = jnp.where(truncated, experience.final_value, following)
        # An episode that is lost has no flag on its last real step, which must owe nothing to the next one.
        last = restart if valid is None else restart.at[:-1].set(restart[:-1] | ~valid[1:])
        advantage = acting.advantages(
            reward, experience.value, next_value, terminated, last, config.gamma, config.gae_lambda
        )
        learned = (experience.action, experience.log_prob, advantage, advantage + experience.value)
        if valid is not None:
            learned = jax.tree.map(lambda leaf: jnp.where(along(valid, leaf), leaf, 0), learned)
        return reward_scale, Batch(obs, *learned, valid, restart)

    def _learn(
        self, state: TrainState, batch: Batch, key: jax.Array
    ) -> tuple[Learner, tuple[Minibatch, Gradients | None]]:
        """Take a gradient step on each minibatch of each epoch."""
        config, transform = self.config, self._transform()
        length, rows = batch.log_prob.shape
        if state.position.memory is None:
            batch = _merged(batch.replace(restart=None))
        else:
            length = 1  # sequences stay whole
            by_row = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), batch)
            batch = by_row.replace(memory=state.position.memory)
        progress = state.updates / config.num_updates
        clip_range = config.clip_range * _remaining(config.clip_range_schedule, progress)
        entropy_weight = config.entropy_weight * _remaining(config.entropy_weight_schedule, progress)

        def step(learner: Learner, picks: jax.Array) -> tuple[Learner, tuple[Minibatch, Gradients | None]]:
            params, optimizer = learner
            minibatch = self.spread(
                jax.tree.map(lambda leaf: leaf.at[picks].get(mode="promise_in_bounds"), batch)
            )
            grads, signals = jax.grad(ppo_loss, has_aux=True)(
                params, state.policy, minibatch, clip_range, entropy_weight, config
            )
            updates, optimizer = transform.update(grads, optimizer, params)
            rate = self._learning_rate(progress, optimizer)
            signals = signals.replace(grads=grads, updates=updates, learning_rate=rate)
            params = optax.apply_updates(params, updates)
            return (params, optimizer), (signals, Gradients.of_step(grads, updates))

        picks = shuffles(key, config.num_epochs, length, rows)
        picks = picks.reshape(config.num_epochs * config.num_minibatches, -1)
        return lax.scan(step, (state.policy.params, state.optimizer), picks)

    def _rate_at(self, progress: ArrayLike) -> jax.Array:
        return self.config.learning_rate * _remaining(self.config.learning_rate_schedule, progress)

    def _transform(self) -> optax.GradientTransformation:
        config, optimizer = self.config, self.optimizer

        def schedule(count: Tree) -> jax.Array:
            return self._rate_at(count // (config.num_epochs * config.num_minibatches) / config.num_updates)

        if optimizer is None:
            optimizer = optax.adam(schedule, eps=1e-5)
        elif callable(optimizer):
            optimizer = optimizer(schedule)
        limit = config.max_grad_norm
        clip = optax.identity() if limit is None else optax.clip_by_global_norm(limit)
        return optax.chain(clip, optimizer)

    def _learning_rate(self, progress: jax.Array, optimizer: optax.OptState) -> jax.Array | None:
        """Give the present rate. Only `optax.inject_hyperparams` reveals that of a finished optimiser."""
        if self.optimizer is None or callable(self.optimizer):
            return self._rate_at(progress)
        found = optax.tree.get_all_with_path(optimizer, "learning_rate")
        return next((rate for _, rate in found if isinstance(rate, jax.Array)), None)

    def _rollout(self, experience: acting.Experience, batch: Batch) -> Rollout:
        envs = self.envs
        rows = {
            "obs": experience.obs,
            "action": experience.action,
            "log_prob": experience.log_prob,
            "value": experience.value,
            "value_target": batch.value_target,
            "advantage": batch.advantage,
        }
        by_env = jax.tree.map(lambda leaf: leaf.reshape(len(leaf), *envs.batch_shape, *leaf.shape[2:]), rows)

        def by_step(metric: jax.Array) -> jax.Array:
            """Shape a metric by env. One of the whole batch counts for each of its rows."""
            if metric.shape[:2] != experience.value.shape:
                metric = jnp.broadcast_to(metric[:, None], (*experience.value.shape, *metric.shape[1:]))
            return metric.reshape(len(metric), *envs.batch_shape, *metric.shape[2:])

        return envs.as_rollout(
            experience.outcome, **by_env, net_metrics=jax.tree.map(by_step, experience.net_metrics)
        )

    def _activations(
        self, policy: Policy, batch: Batch, experience: acting.Experience, memory: Memory
    ) -> Activations:
        """Capture activations on samples spread over the rollout, the first non-finite one among them."""
        length, rows = experience.value.shape
        size = min(_PROBE_SIZE, length * rows)
        time, row = jnp.arange(size) % length, jnp.arange(size) * rows // size
        first_bad = jnp.argmin(jnp.isfinite(experience.value + experience.log_prob).ravel())
        time, row = time.at[0].set(first_bad // rows), row.at[0].set(first_bad % rows)
        obs = jax.tree.map(lambda leaf: leaf[time, row], batch.obs)
        if memory is None:
            return capture_activations(policy.network, obs)
        return capture_activations(policy.network, obs, jax.tree.map(lambda leaf: leaf[row], memory))


def _merged(tree: Tree) -> Tree:
    """Merge time and rows into one axis."""
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), tree)


def _remaining(schedule: Schedule, progress: ArrayLike) -> jax.Array:
    """Return the share of a scheduled value that is left."""
    shapes = {
        "constant": optax.constant_schedule(1.0),
        "linear": optax.linear_schedule(1.0, 0.0, transition_steps=1),
        "cosine": optax.cosine_decay_schedule(1.0, decay_steps=1),
    }
    return jnp.asarray(shapes[schedule](progress), jnp.float32)
