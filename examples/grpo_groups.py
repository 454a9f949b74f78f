"""Group statistics at every step of a GRPO-style loop, with a small softmax policy in place of a model.

Run with `python examples/grpo_groups.py`, then `tensorboard --logdir runs/grpo`.
"""

import numpy as np

from rollscope.datasets import LiveProfile, ProfileConfig
from rollscope.loggers import TensorBoardLogger

TASKS, CHOICES, PROMPTS, GROUP, STEPS, TOKEN_LIMIT = 64, 6, 16, 8, 120, 400

rng = np.random.default_rng(0)
truth = rng.integers(CHOICES, size=TASKS)
truth[-3:] = CHOICES  # three tasks have a wrong answer key, so nothing can pass them
logits = rng.normal(size=(TASKS, CHOICES))

with LiveProfile([TensorBoardLogger("runs/grpo")], ProfileConfig(pass_threshold=1, k=(1, 4))) as live:
    for step in range(STEPS):
        ids = rng.choice(TASKS, PROMPTS, replace=False)
        answers = (logits[ids, None] + rng.gumbel(size=(PROMPTS, GROUP, CHOICES))).argmax(-1)
        correct = answers == truth[ids, None]
        lengths = np.minimum(rng.gamma(4, np.where(correct, 30, 55)).round(), TOKEN_LIMIT)
        finished = lengths < TOKEN_LIMIT
        rewards = 0.9 * correct + 0.1 * finished

        advantages = rewards - rewards.mean(axis=1, keepdims=True)
        np.add.at(logits, (ids[:, None], answers), 0.3 * advantages)

        figures = live.log(
            step,
            ids,
            rewards,
            lengths=lengths,
            cut_offs=~finished,
            components={"correct": correct, "finished": finished},
            answers=answers,
        )
        if step % 20 == 0:
            passing, idle = figures["profile/pass@1"], figures["profile/no_signal_rate"]
            print(f"step {step}: pass@1 {passing:.2f}, groups with no signal {idle:.0%}")

print(f"{len(live.solved)} tasks became solved. Never passed: {sorted(live.unsolved)}")
