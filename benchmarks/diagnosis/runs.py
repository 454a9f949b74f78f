"""Runs the cases, and scores their alarms."""

import warnings
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.diagnosis.cases import SWITCHES
from benchmarks.diagnosis.envs import ENVS
from benchmarks.diagnosis.loop import Loop
from rollscope import MetricsCallback, Monitor, Reporter
from rollscope.integrations.scan import monitored_scan
from rollscope.loggers import MemoryLogger

SETTINGS = {
    "low_gamma": ("gamma", 0.9),
    "gamma_of_one": ("gamma", 1.0),
    "lambda_of_zero": ("gae_lambda", 0.0),
    "lambda_of_one": ("gae_lambda", 1.0),
    "no_entropy_bonus": ("ent_coef", 0.0),
    "weight_penalty": ("ent_coef", 0.0),
    "raw_advantages": ("normalize_advantage", False),
}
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
    config = {"gamma": 0.99, "gae_lambda": 0.95, "clip_range": 0.2, "max_grad_norm": 0.5}
    config |= {"ent_coef": 0.01, "vf_coef": 1.0, "normalize_advantage": True}
    config |= {key: value for name, (key, value) in SETTINGS.items() if name in switches}
    with warnings.catch_warnings(), Reporter(MONITOR, memory := MemoryLogger(), config=config) as reporter:
        warnings.filterwarnings("ignore", "Not logged")
        reporter.report(program(env, updates)(np.isin(SWITCHES, switches), seed))
    return memory.records


def departures_in(records):
    """The stages that depart at the run's end, first to last."""
    stages = {stage.stage: stage for record in records for stage in record.stages}
    return [stage for stage in stages.values() if stage.status == "departs"]


def alarms_in(records):
    """`(update, alarm)`, in the order in which a user reads them."""
    return [(update, alarm) for update, record in enumerate(records, 1) for alarm in record.alarms]


def names(bug, alarms):
    """Whether the bug's alarm fired, with the right cause, and not as the consequence of another."""
    return any(
        alarm.name == bug.alarm and bug.words in alarm.message and "follows from" not in alarm.message
        for _, alarm in alarms
    )
