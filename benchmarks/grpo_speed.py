"""What a step costs `LiveProfile.log` and `profile --follow`.

Run with `python -m benchmarks.grpo_speed`. Times are the CPU's, so other work on the machine hardly counts.
"""

import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from rollscope.datasets import LiveProfile, ProfileConfig
from rollscope.datasets.live.follow import Follower

PROMPTS, GROUP, TOKENS = 128, 8, 8192


def milliseconds(work: Callable[..., object], *arguments: object, **options: object) -> float:
    began = time.process_time()
    work(*arguments, **options)
    return 1000 * (time.process_time() - began)


def live_step() -> float:
    rng, shape = np.random.default_rng(0), (PROMPTS, GROUP, TOKENS)
    log_probs = -rng.standard_exponential(shape, np.float32)
    rewards = rng.integers(2, size=shape[:2]).astype(np.float32)
    given = {
        "advantages": (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, keepdims=True) + 1e-6),
        "log_probs": log_probs,
        "sampler_log_probs": log_probs + 0.02 * rng.standard_normal(shape, np.float32),
        "mask": (np.arange(TOKENS) < rng.integers(TOKENS, size=(PROMPTS, GROUP, 1))).astype(np.int64),
        "entropy": -log_probs,
    }
    with LiveProfile() as live:
        return statistics.median(
            milliseconds(live.log, n, range(PROMPTS), rewards, **given) for n in range(20)
        )


def followed_steps(folder: Path, file_of: Callable[[int], str]) -> tuple[float, float]:
    """Time a step of 256 rollouts near step 200, and near step 2,000."""
    follower, times = Follower([str(folder)], None, ProfileConfig()), []
    for step in range(2000):
        with (folder / file_of(step)).open("a") as file:
            for n in range(256):
                row = {"input": f"question {(32 * step + n // 8) % 7000}", "score": n % 3 % 2, "step": step}
                file.write(json.dumps(row) + "\n")
        times.append(milliseconds(list, follower.poll()))
    return statistics.median(times[150:200]), statistics.median(times[-50:])


def main() -> None:
    print("| One step | Median, in ms |\n|---|---|")
    print(f"| `LiveProfile.log` with {PROMPTS * GROUP:,} rollouts of {TOKENS:,} tokens | {live_step():.0f} |")
    for name, file_of in ("one file", lambda _: "all.jsonl"), ("a file a step", "{}.jsonl".format):
        with tempfile.TemporaryDirectory() as folder:
            early, late = followed_steps(Path(folder), file_of)
        print(f"| `--follow` of {name}, at steps 200 and 2,000 | {early:.0f} and {late:.0f} |")


if __name__ == "__main__":
    main()
