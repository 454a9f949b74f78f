"""A short PPO in PyTorch on CartPole. Needs the `torch` and `gymnasium` extras."""

import os
import time

import gymnasium as gym
import torch
from torch import nn
from torch.distributions import Categorical

from rollscope import ALL, MetricsCallback
from rollscope.integrations.torch import watch
from rollscope.loggers import ConsoleLogger, TensorBoardLogger

ENVS, LENGTH, EPOCHS, MINIBATCHES = 8, 64, 4, 4
GAMMA, LAMBDA, CLIP = 0.99, 0.95, 0.2
TOTAL_STEPS = int(os.environ.get("TOTAL_STEPS", 50_000))


def mlp(outputs):
    return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


torch.manual_seed(0)
same_step = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
envs = gym.make_vec("CartPole-v1", ENVS, "sync", vector_kwargs=same_step)
agent = nn.ModuleDict({"actor": mlp(2), "critic": mlp(1)})
optimizer = torch.optim.Adam(agent.parameters(), 1e-3)
loggers = [ConsoleLogger(), TensorBoardLogger(time.strftime("runs/torch/%Y%m%d-%H%M%S"))]
obs = torch.as_tensor(envs.reset(seed=0)[0])

level = MetricsCallback(ALL, report_every="auto")
with watch(agent, optimizer, loggers, level, total_steps=TOTAL_STEPS) as scope:
    for _ in range(TOTAL_STEPS // (ENVS * LENGTH)):
        with torch.no_grad():
            steps = []
            for _ in range(LENGTH):
                policy, value = Categorical(logits=agent.actor(obs)), agent.critic(obs)[:, 0]
                action = policy.sample()
                next_obs, reward, terminated, truncated, info = envs.step(action.numpy())
                scope.step(reward, terminated, truncated, info)

                reward, goes_on = torch.as_tensor(reward).float(), torch.as_tensor(~(terminated | truncated))
                for env in (truncated & ~terminated).nonzero()[0]:
                    reward[env] += GAMMA * agent.critic(torch.as_tensor(info["final_obs"][env]))[0]
                steps.append((obs, action, policy.log_prob(action), value, reward, goes_on))
                obs = torch.as_tensor(next_obs)
            seen, actions, log_probs, values, rewards, going = map(torch.stack, zip(*steps, strict=True))

            advantages, advantage, next_value = torch.zeros_like(values), 0, agent.critic(obs)[:, 0]
            for t in reversed(range(LENGTH)):
                advantage = rewards[t] + GAMMA * going[t] * (next_value + LAMBDA * advantage) - values[t]
                advantages[t], next_value = advantage, values[t]
            targets = advantages + values

        for _ in range(EPOCHS):
            for rows in torch.randperm(LENGTH * ENVS).chunk(MINIBATCHES):
                at = rows // ENVS, rows % ENVS
                policy, value = Categorical(logits=agent.actor(seen[at])), agent.critic(seen[at])[:, 0]
                log_prob, entropy = policy.log_prob(actions[at]), policy.entropy()
                log_ratio = log_prob - log_probs[at]
                advantage = (advantages[at] - advantages[at].mean()) / (advantages[at].std() + 1e-8)
                ratio = log_ratio.exp()
                losses = {
                    "actor": -torch.min(
                        ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage
                    ).mean(),
                    "critic": 0.5 * (value - targets[at]).square().mean(),
                    "regularization": -0.01 * entropy.mean(),
                }
                optimizer.zero_grad()
                sum(losses.values()).backward()
                nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
                optimizer.step()
                scope.minibatch(
                    losses,
                    log_prob=log_prob,
                    log_ratio=log_ratio,
                    clip_range=CLIP,
                    entropy=entropy,
                    advantage=advantage,
                    value=value,
                    value_target=targets[at],
                )

        scope.update(
            obs=seen,
            action=actions,
            log_prob=log_probs,
            value=values,
            value_target=targets,
            advantage=advantages,
        )
