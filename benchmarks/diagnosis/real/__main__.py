"""`python -m benchmarks.diagnosis.real LIBRARY sound`, or `LIBRARY SET COUNT` for mutations.

The libraries are purejaxrl, sb3, brax and nnx_ppo. Sets 0 and 1 share no mutation. Each takes COUNT
mechanical ones, in a seeded random order, and half of those that are modelled on public reports.
"""

import importlib
import logging
import random
import sys
import warnings

import jax
import numpy as np

from benchmarks.diagnosis.real.editing import Tap, edited, mechanical
from benchmarks.diagnosis.runs import alarms_in, departures_in
from benchmarks.measuring import row
from rollscope import MetricsCallback, Minibatch, Monitor, Reporter, Rollout
from rollscope.loggers import MemoryLogger

UPDATES = 16
MONITOR = Monitor([MetricsCallback("health")])
OBSERVE, DRAIN = jax.jit(MONITOR.observe), jax.jit(MONITOR.drain)


def trained(library, mutations, options, seed):
    """The run's records, and its last parameters."""
    with edited(library, mutations, tap := Tap()):
        config = library.run(seed, UPDATES, options)
    jax.effects_barrier()
    state = None
    with Reporter(MONITOR, memory := MemoryLogger(), config=config) as reporter:
        for rollout, steps, params in tap.updates():
            state = state or MONITOR.init(
                rollout=Rollout(**rollout), minibatch=Minibatch(**steps[0]), params=params
            )
            state = OBSERVE(state, rollout=Rollout(**rollout))
            for step in steps:
                state = OBSERVE(state, minibatch=Minibatch(**step))
            state, packet = DRAIN(OBSERVE(state, params=params))
            reporter.report(packet)
    return memory.records, np.concatenate([leaf.ravel() for leaf in params])


def seen(records):
    alarms = [alarm.name for _, alarm in alarms_in(records)]
    return f"departs: {[each.stage for each in departures_in(records)]}, alarms: {alarms}"


def sound(library):
    for seed, options in enumerate(library.SOUND):
        row(str(options), seen(trained(library, [], options, seed)[0]))


def mutated(library, half, count):
    """A mutation that crashes, or that leaves the parameters as they would have been, is passed over."""
    usual, slips, hits = trained(library, [], {}, half)[1], list(mechanical(library)), []
    random.Random(0).shuffle(slips)
    for mutations, wanted in ((slips, count), (library.REPORTED, len(library.REPORTED))):
        for mutation in mutations[half::2]:
            if not wanted:
                break
            try:
                records, params = trained(library, [mutation], {}, half)
            except (TypeError, ValueError, RuntimeError, IndexError) as error:
                row("crashed", mutation.source, mutation.new, type(error).__name__)
                continue
            if not np.allclose(params, usual, atol=1e-4):
                hits.append(any(first.stage in mutation.right for first in departures_in(records)[:1]))
                row("found" if hits[-1] else "MISSED", mutation.source, mutation.new, seen(records))
                wanted -= 1
    row("Mutations whose stage is the first to depart", f"{sum(hits)} of {len(hits)}")


warnings.filterwarnings("ignore", "Not logged")
logging.getLogger("rollscope").setLevel(logging.ERROR)
jax.config.update("jax_disable_most_optimizations", True)
chosen = importlib.import_module(f"{__package__}.{sys.argv[1]}")
if sys.argv[2] == "sound":
    sound(chosen)
else:
    mutated(chosen, int(sys.argv[2]), int(sys.argv[3]))
