"""A program written against the first release. It must never be edited to suit a later one.

Its signals come from NumPy, so every JAX and every machine sees the same. `python own_loop.py FOLDER` stores
its records, and the carry from the middle of the run.
"""

import sys
from collections import OrderedDict
from pathlib import Path

import jax
import numpy as np
from flax import serialization

from rollscope import ALL, Callback, Level, MetricsCallback, Minibatch, Monitor, Reporter, Rollout, Stats
from rollscope.callbacks import HealthConfig
from rollscope.loggers import JsonlLogger

UPDATES, SAVED_AFTER, TIME, ENVS, SAMPLES = 15, 6, 12, 5, 20
AGENTS = ("ann", "bo")


class Hoard(Callback):
    needs = ("rollout.reward",)
    uses = ("minibatch",)
    percentiles = (50,)

    def init(self, signals):
        return {"steps": 0}

    def observe(self, carry, signals):
        if signals.minibatch:
            return {"steps": carry["steps"] + 1}, {"own/bias_grad": signals.minibatch.grads["head"]["bias"]}
        reward = signals.rollout.reward["ann"]
        gain = Stats(reward, mask=reward > 0, fields=("max", "sum", "count"))
        return carry, {"own/steps": Stats(carry["steps"], only="max"), "own/gain": gain, "_all": reward}

    def summarize(self, window):
        return {**window, "own/range": window["_all"].max - window["_all"].min}


def signals_of(update):
    """Healthy, but for a fault that each alarm catches. Several of them last across `SAVED_AFTER`."""
    rng = np.random.default_rng(update)

    def normal(*shape, scale=1.0):
        return np.float32(rng.normal(size=shape) * scale)

    def by_agent(draw):
        return {agent: draw() for agent in AGENTS}

    def weights(scale):
        trunk = {"kernel": normal(3, 8, scale=scale), "bias": normal(8, scale=scale)}
        return {"trunk": trunk, "head": {"kernel": normal(8, 2, scale=scale), "bias": normal(2, scale=scale)}}

    def minibatch(index):
        grads, target = weights(1e6 if update == 10 else 1e-12 if 4 <= update <= 8 else 0.3), normal(SAMPLES)
        shift = 2.0 if update in (5, 6, 13) else 0.1
        return Minibatch(
            losses={"actor": normal(), "critic": np.float32(np.nan if update == 14 else 1000 + index)},
            log_ratio=normal(SAMPLES, scale=shift if index or update == 2 else 0),
            clip_range=0.1,
            entropy=np.float32(rng.random(SAMPLES) * (1 if update < 11 else 0.001)),
            value=target + normal(SAMPLES, scale=0.5),
            value_target=target,
            valid=rng.random(SAMPLES) < 0.9,
            grads=grads,
            updates=weights(0.001),
            learning_rate=np.float32(0.1 / (1 + update + index)),
        )

    target, ended = normal(TIME, ENVS), rng.random((TIME, ENVS)) < 0.1
    reward, valid = by_agent(lambda: normal(TIME, ENVS)), by_agent(lambda: rng.random((TIME, ENVS)) < 0.95)
    if update in (5, 7):
        reward["bo"][4, 3], valid["bo"][4, 3] = np.nan, True
    rollout = Rollout(
        reward=reward,
        terminated=by_agent(lambda: ended),
        truncated=by_agent(lambda: np.roll(ended, 3, axis=0)),
        valid=valid,
        obs={"place": 1000 + normal(TIME, ENVS, 3), "seen": rng.random((TIME, ENVS)) < 0.3},
        action=rng.integers(4, size=(TIME, ENVS)),
        log_prob=-abs(normal(TIME, ENVS)),
        value=normal(TIME, ENVS) + (0 if 4 <= update <= 8 else 0.5 * target),
        value_target=target * (1 if 4 <= update <= 8 else 9),
        advantage=normal(TIME, ENVS),
        env_metrics={"speed": normal(TIME, ENVS), "success": rng.random((TIME, ENVS)) < 0.05},
        net_metrics={"gate": normal(TIME, ENVS, 2)},
        task_id=rng.integers(4, size=(TIME, ENVS)),
    )
    hidden = OrderedDict(trunk=normal(30, 8) * (np.arange(8) >= (7 if update >= 9 else 1)))
    return rollout, hidden, [minibatch(index) for index in range(3)], weights(1)


def make_monitor():
    metrics = MetricsCallback(
        ALL & ~Level.THROUGHPUT,
        percentiles=(0, 10, 50, 99.9, 100),
        histograms=True,
        report_every=3,
        episode_metrics={"success": "max"},
        episode_window=32,
        policies={"ann": "red", "bo": "red"},
        num_tasks=3,
        pass_threshold=0,
        health=HealthConfig(patience=3),
    )
    return Monitor([metrics, Hoard()])


def run(reporter, saved=None):
    """From the start, or from a `saved` carry. Returns the carry of the middle."""
    monitor = reporter.monitor
    rollout, hidden, minibatches, params = signals_of(0)
    state = monitor.init(rollout=rollout, activations=hidden, minibatch=minibatches[0], params=params)
    if saved:
        state = state.replace(carry=serialization.from_bytes(state.carry, saved))
    for update in range(SAVED_AFTER if saved else 0, UPDATES):
        rollout, hidden, minibatches, params = signals_of(update)
        state = monitor.observe(state, rollout=rollout, activations=hidden)
        for minibatch in minibatches:
            state = monitor.observe(state, minibatch=minibatch)
        state, packet = monitor.drain(monitor.observe(state, params=params))
        reporter.report(jax.block_until_ready(packet))
        if update + 1 == SAVED_AFTER:
            saved = serialization.to_bytes(state.carry)
    return saved


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    with Reporter(make_monitor(), [JsonlLogger(folder / "metrics.jsonl")]) as reporter:
        (folder / "carry.msgpack").write_bytes(run(reporter))
