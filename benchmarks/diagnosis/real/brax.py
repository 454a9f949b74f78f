"""brax's PPO, on the benchmark's puck."""

import jax.numpy as jnp
from brax.envs.base import Env, State
from brax.training.agents.ppo import losses, train

from benchmarks.diagnosis.envs import Puck

GAE, LOSS = "compute_gae", "compute_ppo_loss"
FUNCTIONS = {GAE: losses, LOSS: losses, "train": train}
TAPS = {
    (LOSS, "vs, advantages = "): (
        "tap('sequences', reward=data.reward, terminated=termination, truncated=truncation, value=baseline, "
        "obs=data.observation, action=data.extras['policy_extras']['raw_action'], advantage=advantages, "
        "log_prob=behaviour_action_log_probs, value_target=vs)"
    ),
    (LOSS, "total_loss = "): (
        "tap('loss', losses=dict(actor=policy_loss, critic=v_loss, regularization=entropy_loss, "
        "total=total_loss), log_ratio=jnp.log(rho_s), clip_range=clipping_epsilon, entropy=entropy, "
        "value=baseline, value_target=vs, advantage=advantages, log_prob=target_action_log_probs, "
        "old_value=data.extras['policy_extras'].get('value'))"
    ),
    (
        "train",
        "if max_grad_norm is not None",
    ): "optimizer = optimizer if lr_is_adaptive_kl else tap.optimizer(optimizer)",
    ("train", "new_training_state = "): "tap('params', params=jax.tree.leaves(new_training_state.params))",
}
STAGES = {
    (GAE, "deltas"): "advantages targets",
    (GAE, "acc = "): "advantages targets",
    (GAE, "advantages = "): "advantages targets",
    (LOSS, "advantages = (adv"): "normalisation",
    (LOSS, "rho_s = "): "ratio",
    (LOSS, "surrogate_loss"): "actor_loss",
    (LOSS, "policy_loss = "): "actor_loss",
    (LOSS, "v_error = "): "critic_loss",
    (LOSS, "entropy_loss = "): "actor_loss",
}
SOUND = [
    {},
    {"normalize_observations": True, "reward_scaling": 10.0},
    {"clipping_epsilon_value": 0.2, "max_grad_norm": 1.0, "normalize_advantage": False},
]
REPORTED = ()


class Table(Env):
    observation_size, action_size, backend = 4, 2, "none"

    def reset(self, rng):
        obs = Puck().reset(rng)
        return State(obs, obs, jnp.zeros(()), jnp.zeros(()))

    def step(self, state, action):
        obs, reward, fell = Puck().step(state.pipeline_state, action)
        return state.replace(pipeline_state=obs, obs=obs, reward=reward, done=fell.astype(float))


CONFIG = {"num_envs": 64, "batch_size": 32, "num_minibatches": 2, "unroll_length": 20, "episode_length": 50}
CONFIG |= {"num_updates_per_batch": 4, "learning_rate": 1e-3, "entropy_cost": 0.01, "discounting": 0.97}
CONFIG |= {"gae_lambda": 0.95, "clipping_epsilon": 0.3, "normalize_advantage": True}


def run(seed, updates, config):
    networks = train.functools.partial(
        train.ppo_networks.make_ppo_networks, value_hidden_layer_sizes=(32, 32)
    )
    train.train(Table(), 1280 * updates, run_evals=False, network_factory=networks, seed=seed, **config)
