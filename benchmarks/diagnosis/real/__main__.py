"""`python -m benchmarks.diagnosis.real LIBRARY sound`, or `LIBRARY mechanical|reported FIRST COUNT`.

The libraries are purejaxrl, sb3, brax and nnx_ppo. Mechanical mutations come in a seeded random order, and
reported ones as they are listed. A run takes COUNT that change training, from position FIRST on.
"""

import importlib
import logging
import random
import sys
import warnings
from contextlib import suppress

import jax
import numpy as np

from benchmarks.diagnosis.real.editing import Tap, edited, mechanical
from benchmarks.diagnosis.runs import alarms_in, departures_in
from benchmarks.measuring import row
from rollscope import MetricsCallback, Minibatch, Monitor, Reporter, Rollout
from rollscope.loggers import MemoryLogger

UPDATES = 40
MONITOR = Monitor([MetricsCallback("health")])
OBSERVE, DRAIN = jax.jit(MONITOR.observe), jax.jit(MONITOR.drain)


class Settled(Exception):
    """Ends a run once a stage has departed in two samples in a row."""


def trained(library, mutations, options, seed):
    """Give the run's records, and its parameters after each update."""
    config, state, weights = library.CONFIG | options, None, []

    def report(rollout, steps, params):
        nonlocal state
        rollout, steps = Rollout(**rollout), [Minibatch(**step) for step in steps]
        state = state or MONITOR.init(rollout=rollout, minibatch=steps[0], params=params)
        state = OBSERVE(state, rollout=rollout)
        for step in steps:
            state = OBSERVE(state, minibatch=step)
        state, packet = DRAIN(OBSERVE(state, params=params))
        reporter.report(packet)
        reporter.flush()
        weights.append(np.concatenate([leaf.ravel() for leaf in params]))
        judged = [record for record in memory.records if record.stages][-2:]
        if mutations and len(judged) == 2 and all(departures_in([each]) for each in judged):
            raise Settled

    memory, tap = MemoryLogger(), Tap(report)
    with Reporter(MONITOR, memory, config=config) as reporter, suppress(Settled):
        with edited(library, mutations, tap):
            library.run(seed, UPDATES, dict(config))
        jax.effects_barrier()
        tap.hand_over()
    return memory.records, weights


def seen(records):
    alarms = [alarm.name for _, alarm in alarms_in(records)]
    stages = [each.stage for each in departures_in(records)]
    return f"{len(records)} updates, departs: {stages}, alarms: {alarms}"


def sound(library):
    for seed, options in enumerate(library.SOUND):
        row(str(options), seen(trained(library, [], options, seed)[0]))


def mutated(library, kind, first, count):
    """Pass over a mutation that crashes, or that leaves the parameters as they would have been."""
    slips = list(mechanical(library))
    random.Random(0).shuffle(slips)
    mutations = {"mechanical": slips, "reported": library.REPORTED}[kind]
    usual, hits = trained(library, [], {}, 0)[1], []
    for position, mutation in list(enumerate(mutations))[first:]:
        if len(hits) == count:
            break
        name = f"{position}, {mutation.source}", mutation.new
        try:
            records, weights = trained(library, [mutation], {}, 0)
        except (TypeError, ValueError, RuntimeError, IndexError) as error:
            row("crashed", *name, type(error).__name__)
            continue
        if np.allclose(weights[-1], usual[len(weights) - 1], atol=1e-4):
            row("no change", *name, seen(records))
            continue
        hits.append(any(stage.stage in mutation.right for stage in departures_in(records)[:1]))
        row("found" if hits[-1] else "MISSED", *name, seen(records))
    row("Mutations whose stage is the first to depart", f"{sum(hits)} of {len(hits)}")


warnings.filterwarnings("ignore", "Not logged")
logging.getLogger("rollscope").setLevel(logging.ERROR)
jax.config.update("jax_disable_most_optimizations", True)
chosen = importlib.import_module(f"{__package__}.{sys.argv[1]}")
if sys.argv[2] == "sound":
    sound(chosen)
else:
    mutated(chosen, sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
