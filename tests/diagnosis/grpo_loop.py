"""A small GRPO loop that really trains, in its right variants and with faults.

The policy thinks for some tokens, stops, and answers. Thinking is shared by all tasks, and each has its own
logits for the answer. The last answer is a stock phrase, which is never right.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import log_softmax

TASKS, ANSWERS, THOUGHTS, LIMIT = 24, 6, 5, 32
STOP, STOCK = 0, ANSWERS - 1


@dataclass
class Loop:
    seed: int = 0
    variant: str = "grpo"
    fault: str = ""
    steps: int = 80
    prompts: int = 12
    group: int = 8
    rate: float = 4.0
    shaping: float = 0.0

    def __iter__(self):
        """Yield the arguments of `LiveProfile.log` for each step, and the tokens."""
        rng = self.rng = np.random.default_rng(self.seed)
        self.truth = rng.integers(STOCK, size=TASKS)
        self.thinking, self.answering = rng.normal(0, 0.3, THOUGHTS), rng.normal(0, 0.5, (TASKS, ANSWERS))
        self.thinking[STOP] = -0.5
        self.sampler = self.thinking.copy(), self.answering.copy()
        for step in range(self.steps):
            batch = self.rollouts(self.draw_prompts())
            if self.variant == "dapo":
                has_signal = np.ptp(batch["rewards"].reshape(-1, self.group), axis=1) > 0
                batch = {name: values[has_signal.repeat(self.group)] for name, values in batch.items()}
            batch["advantages"] = self.advantages(batch["rewards"])
            self.update(batch)
            tokens, parts = batch.pop("tokens"), {name: batch.pop(name) for name in ("accuracy", "format")}
            yield {"step": step, **batch, "components": parts}, tokens

    def draw_prompts(self):
        prompts = self.rng.choice(TASKS, self.prompts, replace=False)
        if self.fault == "tiled":
            return np.tile(prompts, self.group)
        uneven = np.resize([-2, 2], self.prompts) if self.fault == "uneven" else 0
        return prompts.repeat(self.group + uneven)

    def rollouts(self, ids):
        rng, count, at = self.rng, len(ids), np.arange(LIMIT)
        if self.fault != "stale sampler":
            self.sampler = self.thinking.copy(), self.answering.copy()
        heat = 0.5 if self.fault == "temperature" else 1
        thinking, answering = (log_softmax(logits / heat, axis=-1) for logits in self.sampler)
        rows = np.arange(count) // self.group if self.fault == "shared seed" else np.arange(count)
        tokens = (thinking + rng.gumbel(size=(count, LIMIT, THOUGHTS))[rows]).argmax(-1)
        answers = (answering[ids] + rng.gumbel(size=(count, ANSWERS))[rows]).argmax(-1)
        stops = (tokens == STOP) & (at < LIMIT - 1)
        cut_offs, lengths = ~stops.any(1), np.where(stops.any(1), stops.argmax(1) + 2, LIMIT)
        is_answer = (at == lengths[:, None] - 1) & ~cut_offs[:, None]

        def by_token(of_thoughts, of_answers):
            return np.where(is_answer, of_answers[:, None], of_thoughts)

        own_thinking, own_answering = log_softmax(self.thinking), log_softmax(self.answering[ids], axis=-1)
        rounding = rng.normal(0, 0.03, tokens.shape)  # as in 16 bits
        accuracy = (answers == self.truth[ids]) & ~cut_offs & (self.fault not in ("verifier", "shaping"))
        tidy = answers == STOCK if self.fault == "hackable" else tokens[:, 0] != STOP
        rewards = accuracy + (2 if self.fault == "hackable" else self.shaping) * tidy
        if self.fault in ("paid by length", "shaping"):
            rewards = (0 if self.fault == "shaping" else 0.1) * lengths + 0.01 * rng.random(count)
        if self.fault == "missing reward":
            rewards = np.where(rng.random(count) < 0.01, np.nan, rewards)
        return {
            "ids": ids,
            "rewards": rewards.astype(np.float32),
            "accuracy": accuracy,
            "format": tidy,
            "cut_offs": cut_offs,
            "mask": at < lengths[:, None],
            "tokens": by_token(tokens, THOUGHTS + answers),
            "log_probs": by_token(own_thinking[tokens], own_answering[np.arange(count), answers]),
            "sampler_log_probs": by_token(thinking[tokens], answering[ids, answers]) + rounding,
            "entropy": by_token(entropy(own_thinking), entropy(own_answering)),
        }

    def advantages(self, rewards):
        groups = rewards.reshape(-1, self.group)
        gaps = groups - groups.mean(1, keepdims=True)
        if self.variant in ("grpo", "dapo"):
            with np.errstate(invalid="ignore"):
                gaps /= groups.std(1, ddof=1, keepdims=True) + (0 if self.fault == "no epsilon" else 1e-4)
        elif self.variant == "batch":
            gaps /= rewards.std(ddof=1) + 1e-4
        elif self.variant == "rloo":
            gaps = groups - (groups.sum(1, keepdims=True) - groups) / (self.group - 1)
        return gaps.ravel()

    def update(self, batch):
        weights, tokens, mask = np.nan_to_num(batch["advantages"]), batch["tokens"], batch["mask"]
        if self.fault == "entropy bonus":  # summed over tokens, it pays for going on
            bonus = (batch["entropy"] * mask).sum(1)
            weights = weights + 0.2 * (bonus - bonus.mean())
        counts = ((tokens[..., None] == np.arange(THOUGHTS + ANSWERS)) & mask[..., None]).sum(1)
        rate = self.rate * (3000 if self.fault == "high rate" else 1) / max(len(weights), 1)

        def gradient(counts, logits):
            return weights[:, None] * (
                counts - counts.sum(1, keepdims=True) * np.exp(log_softmax(logits, -1))
            )

        self.thinking += 0.01 * rate * gradient(counts[:, :THOUGHTS], self.thinking).sum(0)
        of_answers = rate * gradient(counts[:, THOUGHTS:], self.answering[batch["ids"]])
        np.add.at(self.answering, batch["ids"], of_answers)
        self.answering += 0.1 * of_answers.sum(0)  # as in a network, what one task learns spills over


def entropy(log_probs):
    return -(np.exp(log_probs) * log_probs).sum(-1)
