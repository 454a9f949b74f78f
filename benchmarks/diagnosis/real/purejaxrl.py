"""PureJaxRL's ppo.py at 31756b1, whose folder must be on PYTHONPATH."""

import importlib
import sys
from unittest.mock import MagicMock

import jax

from benchmarks.diagnosis.real.editing import Mutation

# Its wrappers import these, which ppo.py never uses.
for unused in ("brax", "brax.envs", "brax.envs.wrappers", "brax.envs.wrappers.training", "navix"):
    sys.modules[unused] = MagicMock()
ppo = importlib.import_module("ppo")

FUNCTIONS = {"make_train": ppo}
TAPS = {
    ("make_train", "if config['ANNEAL_LR']"): "tx = tap.optimizer(tx)",
    ("make_train", "advantages, targets = "): (
        "b = traj_batch; tap('rollout', reward=b.reward, terminated=b.done, obs=b.obs, action=b.action, "
        "log_prob=b.log_prob, value=b.value, advantage=advantages, value_target=targets)"
    ),
    ("make_train", "total_loss = "): (
        "tap('loss', losses=dict(actor=loss_actor, critic=value_loss, total=total_loss), value=value, "
        "log_ratio=jnp.log(ratio), clip_range=config['CLIP_EPS'], entropy=entropy, value_target=targets, "
        "advantage=gae, log_prob=log_prob, old_value=traj_batch.value)"
    ),
    ("make_train", "metric = "): "tap('params', params=jax.tree.leaves(train_state.params))",
}
STAGES = {
    ("make_train", "delta = "): "advantages",
    ("make_train", "gae = delta"): "advantages",
    ("make_train", "_, advantages = "): "advantages",
    ("make_train", "return (advantages, "): "targets",
    ("make_train", "gae = (gae"): "normalisation",
    ("make_train", "ratio = "): "ratio",
    ("make_train", "loss_actor"): "actor_loss",
    ("make_train", "value_pred_clipped = "): "critic_loss",
    ("make_train", "value_loss"): "critic_loss",
    ("make_train", "total_loss = "): "actor_loss critic_loss",
}
SOUND = [
    {},
    {"ACTIVATION": "relu", "ANNEAL_LR": False, "LR": 1e-3},
    {"ENV_NAME": "Acrobot-v1", "GAMMA": 0.95},
]
SOUND += [{"ENV_NAME": "Catch-bsuite", "NUM_MINIBATCHES": 1, "GAE_LAMBDA": 1.0}]
REPORTED = [
    Mutation("make_train", old, new, tuple(right.split()), source)
    for old, new, right, source in [
        (
            "runner_state = (train_state, env_state, obsv, rng)",
            "runner_state = (train_state, env_state, obsv, runner_state[3])",
            "rollout",
            "micdoh/XLRON#34",
        ),
        (
            "value_pred_clipped = traj_batch.value + (value - traj_batch.value)",
            "value_pred_clipped = value + (value - traj_batch.value)",
            "critic_loss",
            "vwxyzjn/cleanrl#15",
        ),
        (
            "(jnp.zeros_like(last_val), last_val)",
            "(jnp.zeros_like(last_val), traj_batch.value[0])",
            "advantages",
            "vwxyzjn/cleanrl#16",
        ),
        ("loss_actor1 = ratio * gae", "loss_actor1 = ratio[:, None] * gae", "actor_loss", "pytorch/rl#2756"),
        (
            "jax.random.permutation(_rng, batch_size)",
            "jnp.arange(batch_size)",
            "sampling",
            "ucl-dark/pax#109",
        ),
        ("last_obs, info)", "obsv, info)", "rollout sampling ratio", "micdoh/XLRON#34"),
        (
            "loss_actor1 = ratio * gae",
            "loss_actor1 = ratio * (targets - traj_batch.value)",
            "actor_loss normalisation",
            "pytorch/rl#1033",
        ),
        (
            "advantages + traj_batch.value)",
            "0 * advantages + traj_batch.value)",
            "targets",
            "vwxyzjn/cleanrl#337",
        ),
        (
            "traj_batch, reverse=True",
            "traj_batch._replace(done=jnp.roll(traj_batch.done, -1, 0)), reverse=True",
            "advantages",
            "anthonytorlucci/rlevo#342",
        ),
        (
            "pi.entropy().mean()",
            "-(jnp.exp(log_prob) * log_prob).sum()",
            "rollout actor_loss",
            "noahfarr/rlx#3",
        ),
    ]
]


class Flattened(ppo.FlattenObservationWrapper):
    """gymnax now gives two flags where ppo.py expects one."""

    def step(self, key, state, action, params=None):
        obs, state, reward, terminated, truncated, info = self._env.step(key, state, action, params)
        return obs.ravel(), state, reward, terminated | truncated, info


ppo.FlattenObservationWrapper = Flattened


CONFIG = {"LR": 2.5e-4, "NUM_ENVS": 4, "NUM_STEPS": 128, "UPDATE_EPOCHS": 4, "NUM_MINIBATCHES": 4}
CONFIG |= {"GAMMA": 0.99, "GAE_LAMBDA": 0.95, "CLIP_EPS": 0.2, "ENT_COEF": 0.01, "VF_COEF": 0.5}
CONFIG |= {"MAX_GRAD_NORM": 0.5, "ACTIVATION": "tanh", "ENV_NAME": "CartPole-v1", "ANNEAL_LR": True}


def run(seed, updates, config):
    config["TOTAL_TIMESTEPS"] = 512 * updates
    jax.block_until_ready(jax.jit(ppo.make_train(config))(jax.random.PRNGKey(seed)))
