"""The time from nothing to the end of three updates, which is compiling. Each run is a new process."""

import os
import subprocess
import sys
import warnings
from functools import partial

import jax

from benchmarks.measuring import interleaved, ratios, row, seconds, spread
from benchmarks.peers import PureJaxRL, recurrent_purejaxrl
from benchmarks.workloads import SMALL, everything
from rollscope import NONE, MetricsCallback, Monitor, Trainer
from rollscope.loggers import MemoryLogger

LEVELS = {"NONE": partial(MetricsCallback, NONE), "everything": everything}


def three_updates(level):
    config = SMALL.config.model_copy(update={"total_steps": 3 * SMALL.config.steps_per_update})
    Trainer(SMALL.env, config, loggers=[MemoryLogger()], callbacks=[LEVELS[level]()]).fit()


def compile_recurrent(level):
    train = recurrent_purejaxrl(None if level == "NONE" else Monitor([everything()]))
    jax.jit(train).lower(jax.random.PRNGKey(0)).compile()


WORKS = {"three small updates": three_updates, "compiling PureJaxRL's `ppo_rnn.py`": compile_recurrent}


def in_a_new_process(work, level):
    variables = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    command = [sys.executable, "-m", "benchmarks.compile_time", work, level]
    return float(subprocess.check_output(command, env=variables, text=True).split()[-1])


if __name__ == "__main__" and sys.argv[1:]:
    warnings.simplefilter("ignore")
    print(seconds(partial(WORKS[sys.argv[1]], sys.argv[2])))
elif __name__ == "__main__":
    for work, rounds in zip(WORKS, (5, 3 if PureJaxRL.folder else 0), strict=True):
        if rounds:
            times = interleaved({level: partial(in_a_new_process, work, level) for level in LEVELS}, rounds)
            row(f"Seconds for {work}, NONE and everything", *(spread(each, 1) for each in times.values()))
            row(f"Everything ÷ NONE, {work}", spread(ratios(times["everything"], times["NONE"])))
