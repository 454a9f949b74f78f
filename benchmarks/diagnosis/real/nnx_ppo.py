"""nnx-ppo, on the benchmark's puck."""

import jax
import jax.numpy as jnp
from flax import nnx, struct
from nnx_ppo.algorithms import ppo
from nnx_ppo.networks.factories import make_mlp_actor_critic

from benchmarks.diagnosis.envs import Puck

FUNCTIONS = dict.fromkeys(("gae", "ppo_loss", "ppo_step", "new_training_state"), ppo)
TAPS = {
    ("ppo_loss", "target_values = "): (
        "d = rollout_data; tap('sequences', reward=d.rewards, terminated=d.done & ~d.truncated, obs=d.obs, "
        "truncated=d.truncated, action=d.network_output.actions, log_prob=d.network_output.loglikelihoods, "
        "value=network_output.value_estimates, advantage=advantages, value_target=target_values); ratios = []"
    ),
    ("ppo_loss", "likelihood_ratios = "): "ratios.append(likelihood_ratios)",
    ("ppo_loss", "total_loss = "): (
        "tap('loss', losses=dict(actor=actor_loss, critic=critic_loss, regularization=regularization_loss, "
        "total=total_loss), log_ratio=jp.log(ratios[0]), clip_range=clip_range, advantage=advantages, "
        "value=network_output.value_estimates, value_target=target_values, "
        "log_prob=network_output.loglikelihoods)"
    ),
    ("new_training_state", "if weight_decay is None"): (
        "optimizer_chain_links = [tap.optimizer(optax.chain(*optimizer_chain_links))]"
    ),
    ("ppo_step", "total_steps = "): (
        "tap('params', params=jax.tree.leaves(nnx.state(training_state.networks, nnx.Param)))"
    ),
}
STAGES = {
    ("gae", "new_value = "): "advantages",
    ("gae", "advantage = new"): "advantages",
    ("gae", "gae_advantage = "): "advantages",
    ("gae", "_, advantages = "): "advantages",
    ("ppo_loss", "advantages = jax.tree.map(lambda a"): "normalisation",
    ("ppo_loss", "likelihood_ratios = "): "ratio",
    ("ppo_loss", "loss_cand"): "actor_loss",
    ("ppo_loss", "return -jp"): "actor_loss",
    ("ppo_loss", "critic_losses = "): "critic_loss",
    ("ppo_loss", "total_loss = "): "actor_loss critic_loss",
}
SOUND = [
    {},
    {"weight_decay": 0.1, "gradient_clipping": 1.0},
    {"normalize_advantages": False, "gae_lambda": 0.5},
]
REPORTED = ()


class State(struct.PyTreeNode):
    obs: jax.Array
    reward: jax.Array
    done: jax.Array
    info: dict
    metrics: dict


class Table:
    def reset(self, key):
        info = {"truncated": jnp.bool_(False), "steps": jnp.int32(0)}
        return State(Puck().reset(key), jnp.zeros(()), jnp.zeros(()), info, {})

    def step(self, state, action):
        obs, reward, fell = Puck().step(state.obs, action)
        steps = state.info["steps"] + 1
        info = {"truncated": (steps >= 50) & ~fell, "steps": steps}
        return State(obs, reward, (fell | info["truncated"]).astype(float), info, {})


OPTIMIZER = {"learning_rate": 1e-3, "gradient_clipping": None, "weight_decay": None}
CONFIG = {"n_envs": 64, "rollout_length": 20, "gae_lambda": 0.95, "discounting_factor": 0.99, "n_epochs": 4}
CONFIG |= {"clip_range": 0.2, "normalize_advantages": True, "combine_advantages": False, "n_minibatches": 2}
CONFIG |= OPTIMIZER


def run(seed, updates, config):
    env, networks = Table(), make_mlp_actor_critic(4, 2, [32, 32], [32, 32], nnx.Rngs(seed))
    state = ppo.new_training_state(env, networks, 64, seed, **{key: config[key] for key in OPTIMIZER})
    rest = {key: value for key, value in config.items() if key not in OPTIMIZER}
    step = nnx.jit(lambda state: ppo.ppo_step(env, state, **rest)[0])
    for _ in range(updates):
        state = jax.block_until_ready(step(state))
