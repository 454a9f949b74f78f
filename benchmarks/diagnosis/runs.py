"""Runs the cases, and scores their alarms."""

import warnings
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.diagnosis.cases import SWITCHES
from benchmarks.diagnosis.envs import ENVS
from benchmarks.diagnosis.loop import Loop
from rollscope import MetricsCallback, Monitor
from rollscope.integrations.scan import monitored_scan

MONITOR = Monitor([MetricsCallback("health,episodes")])


@cache
def program(env, updates):
    @jax.jit
    def train(switches, seed):
        loop = Loop(ENVS[env], switches, updates)
        first = loop.start(jax.random.key(seed))
        return monitored_scan(MONITOR, loop.update, first, jnp.arange(updates), minibatch_axes=1)[2]

    return train


def records_of(env, *switches, seed=0, updates=40):
    """One record for each update of a run with these switches on."""
    assert set(switches) <= set(SWITCHES)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Not logged")
        return MONITOR.decode(program(env, updates)(np.isin(SWITCHES, switches), seed))


def alarms_in(records):
    """`(update, alarm)`, in the order in which a user reads them."""
    return [(update, alarm) for update, record in enumerate(records, 1) for alarm in record.alarms]


def names(bug, alarms):
    """Whether the bug's alarm fired, with the right cause, and not as the consequence of another."""
    return any(
        alarm.name == bug.alarm and bug.words in alarm.message and "follows from" not in alarm.message
        for _, alarm in alarms
    )
