"""A runner of the installed RSL-RL on a task that keeps its own count of episodes."""

import torch
from rsl_rl.env import VecEnv
from rsl_rl.runners import OnPolicyRunner
from tensordict import TensorDict


class Balance(VecEnv):
    """Keep a point near the origin. A step earns at most 1, and leaving the box ends the episode."""

    device = "cpu"

    def __init__(self, num_envs, dimensions, max_episode_length, counts):
        self.num_envs, self.num_actions, self.max_episode_length = num_envs, dimensions, max_episode_length
        self.cfg = {"box": 1.5}
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long)
        self.position, self.reward = torch.rand(num_envs, dimensions) * 2 - 1, torch.zeros(num_envs)
        self.counts, self.episodes, self.running = counts, [], [[] for _ in range(num_envs)]

    def get_observations(self):
        obs = torch.cat([self.position, self.position.sin(), self.position.cos(), self.position**2], dim=1)
        return TensorDict({"policy": obs}, [self.num_envs])

    def step(self, actions):
        self.position = self.position + 0.1 * actions
        self.episode_length_buf += 1
        self.reward[:] = (-self.position.square().mean(dim=1)).exp()  # one buffer, as in Isaac Lab
        time_outs = self.episode_length_buf >= self.max_episode_length
        dones = time_outs | (self.position.abs().amax(dim=1) > self.cfg["box"])
        for env, rewards in enumerate(self.running if self.counts else ()):
            rewards.append(self.reward[env].item())
            if dones[env]:
                if len(rewards) == self.episode_length_buf[env]:
                    self.episodes.append((sum(rewards), len(rewards), time_outs[env].item()))
                rewards.clear()
        self.position = torch.where(dones[:, None], torch.rand_like(self.position) * 2 - 1, self.position)
        self.episode_length_buf[dones] = 0
        log = {"Episode_Reward/near": self.reward.mean(), "/Curriculum/level": 3}
        return self.get_observations(), self.reward, dones.long(), {"time_outs": time_outs, "log": log}


def make_runner(envs=32, dimensions=2, length=20, hidden=(16, 16), counts=True, model=None, **algorithm):
    torch.manual_seed(0)
    network = {"class_name": "MLPModel", "hidden_dims": hidden, **(model or {})}
    config = {
        "num_steps_per_env": 24,
        "save_interval": 100,
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
        "algorithm": {"class_name": "PPO", **algorithm},
        "actor": {**network, "distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": network,
    }
    return OnPolicyRunner(Balance(envs, dimensions, length, counts), config)
