"""The trainer's speed with `NONE`, beside that of the checkout which `ROLLSCOPE_BASELINE` names."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

from benchmarks.measuring import interleaved, ratios, row, spread

# It uses only names that every release has. It trains a block of updates for each line that it reads.
WORKER = """
import sys, time
from rollscope import NONE, Callback, MetricsCallback, PPOConfig, Trainer
from rollscope.envs import make

class Turns(Callback):
    reports, started = 0, 0.0

    def on_report(self, record, reporter):
        self.reports += 1
        if self.reports % 20 == 0:
            print(time.perf_counter() - self.started, flush=True)
            sys.stdin.readline() or reporter.stop("done")
            self.started = time.perf_counter()

config = PPOConfig(num_envs=256, rollout_length=32, hidden_sizes=(64, 64), total_steps=10**9)
Trainer(make("cartpole"), config, loggers=[], callbacks=[MetricsCallback(NONE), Turns()]).fit()
"""


def block(worker):
    print(file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


if __name__ == "__main__" and (baseline := os.environ.get("ROLLSCOPE_BASELINE")):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    start = partial(subprocess.Popen, [sys.executable, "-c", WORKER], **pipes)
    folders = {"ours": Path(__file__).parents[1], "theirs": baseline}
    workers = {name: start(cwd=folder) for name, folder in folders.items()}
    for worker in workers.values():
        worker.stdout.readline()
    times = interleaved({name: partial(block, worker) for name, worker in workers.items()}, 30)
    row("Our speed with NONE ÷ the earlier release's", spread(ratios(times["theirs"], times["ours"])))
    for worker in workers.values():
        worker.communicate()
elif __name__ == "__main__":
    print("To compare with an earlier release, set ROLLSCOPE_BASELINE to a checkout of it.")
