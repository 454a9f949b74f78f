"""The CPU time of each part of a report, when the small workload logs everything at every update."""

import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import contextmanager

import jax

from benchmarks.measuring import row, spread
from benchmarks.training import program_for
from benchmarks.workloads import SMALL, everything
from rollscope import Monitor, Reporter
from rollscope.loggers import ConsoleLogger, JsonlLogger, RunInfo, TensorBoardLogger, WandbLogger

UPDATES = 300


def measure(monitor, loggers):
    """Time the parts between real updates, which leave the caches as cold as a run does."""
    times = defaultdict(list)

    @contextmanager
    def timing(part):
        start = time.process_time()
        yield
        times[part].append(1e3 * (time.process_time() - start))

    program = program_for(SMALL, monitor)
    program.compile()
    (state, metrics), replays = program.init(), []
    for _ in range(UPDATES):
        state, metrics, _ = jax.block_until_ready(program.update(state, metrics))
        with timing("Draining"):
            metrics, packet = jax.block_until_ready(program.drain(metrics))
        with timing("Decoding"):
            [record] = monitor.decode(jax.device_get(packet))
        if record.stages:
            replays.append(times["Decoding"].pop())
        for logger in loggers:
            with timing(type(logger).__name__):
                logger.write(record)

    row("Scalars in a record", str(len(record.scalars)))
    for part, spent in times.items():
        row(part, spread(spent))
    first, *later = (each - statistics.median(times["Decoding"]) for each in replays)
    row("The first replay", f"{first:.0f}")
    row(f"{len(later)} later replays", spread(later, 0))


if __name__ == "__main__":
    monitor = Monitor([everything()])
    # An open reporter holds OpenBLAS to one thread. The others would spin after each SVD, and be counted.
    with tempfile.TemporaryDirectory() as folder, Reporter(monitor, []):
        loggers = [ConsoleLogger(), JsonlLogger(f"{folder}/metrics.jsonl")]
        loggers += [TensorBoardLogger(f"{folder}/tb"), WandbLogger(dir=folder)]
        for logger in loggers:
            logger.start(RunInfo())
        measure(monitor, loggers)
        for logger in loggers:
            logger.close()
