"""Cost and memory at ten times the envs, parameters, keys and seeds; and memory over 100,000 reports."""

import sys
import tempfile
from functools import partial

import jax
import jax.numpy as jnp
import psutil

from benchmarks.measuring import interleaved, ratios, row, spread
from benchmarks.training import Training, program_for
from benchmarks.workloads import SMALL, Drift, everything
from rollscope import NONE, MetricsCallback, Monitor, Reporter, Rollout
from rollscope.loggers.folder import loggers_in

BASE = SMALL.changed("Base: 128 envs × 32 steps, layers 64-64, 4 env metrics", env=Drift(), num_envs=128)
WORKLOADS = (
    BASE,
    BASE.changed("10 × the envs", num_envs=1280),
    BASE.changed("10 × the parameters", hidden_sizes=(256, 256)),
    BASE.changed("10 × the env metrics", env=Drift(metrics=40)),
    BASE.changed("10 seeds", seeds=10),
)


def size(tree):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def growth(workload):
    runs = {
        "bare": Training(workload, MetricsCallback(NONE), trackers=()),
        "every": Training(workload, everything()),
        "auto": Training(workload, everything(report_every="auto")),
    }
    updates = max(2, round(0.5 / runs["bare"].timed(2)))
    times = interleaved(
        {name: partial(run.timed, 1 if name == "auto" else updates) for name, run in runs.items()}, 8
    )
    for run in runs.values():
        run.close()
    state, packet = dict(program_for(workload, Monitor([everything(report_every="auto")])).trace())[
        "drain"
    ].out_info
    row(
        workload.name,
        *(spread(ratios(times[name], times["bare"])) for name in ("every", "auto")),
        f"{size(state) / 1e6:.1f} MB",
        f"{size(packet) / 1e3:.1f} kB",
    )


def memory_over_reports():
    monitor = Monitor([MetricsCallback("episodes")])
    rollout = Rollout(jnp.ones((4, 4)), jnp.eye(4, dtype=bool))
    update = jax.jit(lambda state: monitor.drain(monitor.observe(state, rollout=rollout)))
    state, process, found = monitor.init(rollout=rollout), psutil.Process(), []
    with tempfile.TemporaryDirectory() as folder, Reporter(monitor, loggers_in(folder)) as reporter:
        for count in range(1, 100_001):
            state, packet = update(state)
            reporter.report(packet)
            if count in (10_000, 50_000, 100_000):
                reporter.flush()
                ours, wandbs = (
                    process.memory_info().rss,
                    sum(child.memory_info().rss for child in process.children()),
                )
                found.append(f"{ours / 1e6:.0f} + {wandbs / 1e6:.0f} MB")
    row("Memory of the run + wandb's helper after 10,000, 50,000 and 100,000 reports", ", ".join(found))


if __name__ == "__main__":
    for workload in WORKLOADS:
        if workload.name in (sys.argv[1:] or [workload.name]):
            growth(workload)
    if "memory" in (sys.argv[1:] or ["memory"]):
        memory_over_reports()
