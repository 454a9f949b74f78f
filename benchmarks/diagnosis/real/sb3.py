"""Stable-Baselines3's PPO."""

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks.diagnosis.real.editing import Mutation

torch.set_num_threads(1)

GAE = "compute_returns_and_advantage"
FUNCTIONS = {"train": PPO, GAE: RolloutBuffer, "get": RolloutBuffer, "collect_rollouts": OnPolicyAlgorithm}
TAPS = {
    ("collect_rollouts", "rollout_buffer.reset"): "ends = []",
    ("collect_rollouts", "self._update_info_buffer"): (
        "ends.append((dones.copy(), [each.get('TimeLimit.truncated', False) for each in infos]))"
    ),
    ("collect_rollouts", "rollout_buffer.compute"): (
        "b, (done, cut) = rollout_buffer, np.swapaxes(ends, 0, 1)\n"
        "action = b.actions.astype(int) if isinstance(self.action_space, spaces.Discrete) else b.actions\n"
        "tap('rollout', reward=b.rewards, terminated=done & ~cut, truncated=cut, obs=b.observations, "
        "action=action, log_prob=b.log_probs, value=b.values, advantage=b.advantages, value_target=b.returns)"
    ),
    ("train", "loss.backward"): (
        "weights = list(self.policy.parameters())\n"
        "grads, before = [w.grad.clone() for w in weights], [w.clone() for w in weights]"
    ),
    ("train", "self.policy.optimizer.step"): (
        "tap('gradient', grads=grads, updates=[w - old for w, old in zip(weights, before)])\n"
        "tap('loss', losses=dict(actor=policy_loss, critic=value_loss, total=loss), log_ratio=ratio.log(), "
        "clip_range=clip_range, entropy=-entropy_loss, value=values, value_target=rollout_data.returns, "
        "advantage=advantages, log_prob=log_prob, old_value=rollout_data.old_values)"
    ),
    ("train", "explained_var = "): "tap('params', params=list(self.policy.parameters()))",
}
STAGES = {
    (GAE, "delta = "): "advantages",
    (GAE, "last_gae_lam = delta"): "advantages",
    (GAE, "next_"): "advantages",
    (GAE, "self.returns = "): "targets",
    ("train", "advantages = (adv"): "normalisation",
    ("train", "ratio = "): "ratio",
    ("train", "policy_loss"): "actor_loss",
    ("train", "loss = "): "actor_loss critic_loss",
    ("collect_rollouts", "rewards[idx] +="): "advantages",
}
PENDULUM = {"env": "Pendulum-v1", "gamma": 0.9, "learning_rate": 1e-3}
SOUND = [
    {},
    {"clip_range_vf": 0.2, "normalize_advantage": False},
    {"target_kl": 0.003, "batch_size": 100},
    {"batch_size": 200},
    {"clip_range": lambda left: 0.2 * left, "learning_rate": lambda left: 1e-3 * left, "gae_lambda": 0.8},
    {"policy_kwargs": {"optimizer_class": torch.optim.RMSprop}},
    {"policy_kwargs": {"optimizer_class": torch.optim.AdamW}},
    PENDULUM,
    PENDULUM | {"normalised": True},
    PENDULUM | {"use_sde": True, "sde_sample_freq": 4},
    PENDULUM | {"use_sde": True, "policy_kwargs": {"squash_output": True}},
]
REPORTED = [
    Mutation(function, old, new, tuple(right.split()), source)
    for function, old, new, right, source in [
        (
            "train",
            "advantages = rollout_data.advantages",
            "advantages = th.as_tensor(self.rollout_buffer.advantages.ravel()[: len(values)])",
            "sampling",
            "sail-sg/oat#33",
        ),
        (
            GAE,
            "next_non_terminal = 1.0 - dones.astype(np.float32)",
            "next_non_terminal = 1.0 - self.episode_starts[step]",
            "advantages",
            "anthonytorlucci/rlevo#344",
        ),
        (
            "collect_rollouts",
            "infos[idx].get('TimeLimit.truncated', False)",
            "True",
            "advantages",
            "anthonytorlucci/rlevo#170",
        ),
        (
            "get",
            "indices[start_idx:start_idx + batch_size]",
            "indices[:batch_size]",
            "sampling",
            "openpsi-project/ReaLHF#66",
        ),
        (
            "train",
            "th.clamp(ratio, 1 - clip_range, 1 + clip_range)",
            "th.clamp(ratio.log(), -clip_range, clip_range)",
            "actor_loss",
            "pytorch/rl#786",
        ),
        (
            "train",
            "F.mse_loss(rollout_data.returns, values_pred)",
            "F.mse_loss(rollout_data.advantages, values_pred)",
            "critic_loss",
            "jvmncs/safe-grid-agents#47",
        ),
        (
            "train",
            "if self.normalize_advantage and",
            "if False and",
            "normalisation",
            "rlworkgroup/garage#620",
        ),
        (
            "collect_rollouts",
            "self.policy.predict_values(obs_as_tensor(new_obs, self.device))",
            "values",
            "advantages",
            "DLR-RM/stable-baselines3#185",
        ),
        (
            "collect_rollouts",
            "infos[idx]['terminal_observation']",
            "new_obs[idx]",
            "advantages",
            "EdanToledo/Stoix#142",
        ),
        (
            "train",
            "policy_loss + self.ent_coef",
            "policy_loss - self.ent_coef",
            "actor_loss",
            "PKU-Alignment/omnisafe#133",
        ),
        ("train", "self.policy.optimizer.zero_grad()", "pass", "optimiser", "wenet-e2e/wekws#73"),
        (
            "train",
            "th.nn.utils.clip_grad_norm_(self.policy.parameters(), ",
            "th.nn.utils.clip_grad_norm_([], ",
            "optimiser",
            "yandex-research/tabm#20",
        ),
    ]
]


CONFIG = {"env": "CartPole-v1", "n_steps": 64, "batch_size": 128, "n_epochs": 4, "learning_rate": 1e-3}
CONFIG |= {"gamma": 0.99, "gae_lambda": 0.95, "clip_range": 0.2, "max_grad_norm": 0.5, "ent_coef": 0.01}
CONFIG |= {"vf_coef": 0.5, "normalize_advantage": True}


def run(seed, updates, config):
    limit = 50 if config["env"] == PENDULUM["env"] else 100
    envs = make_vec_env(config.pop("env"), 8, seed=seed, env_kwargs={"max_episode_steps": limit})
    envs = VecNormalize(envs) if config.pop("normalised", False) else envs
    PPO("MlpPolicy", envs, seed=seed, **config).learn(512 * updates)
