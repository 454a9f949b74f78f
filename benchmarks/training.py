"""The trainer's own loop, kept compiled and open so that it can be timed a block of updates at a time."""

import tempfile

from benchmarks.measuring import seconds
from rollscope import Monitor, Reporter
from rollscope.loggers import TensorBoardLogger, WandbLogger
from rollscope.ppo.interrupts import Interrupts
from rollscope.ppo.program import Program
from rollscope.ppo.run import Run


def program_for(workload, monitor):
    config = workload.config.model_copy(update={"total_steps": 10**9})
    return Program(workload.env.vectorized(config.num_envs, 0), config, None, None, monitor, None)


class Training:
    def __init__(self, workload, metrics, trackers=("wandb", "tensorboard")):
        self._folder = tempfile.TemporaryDirectory()
        folder, monitor = self._folder.name, Monitor([metrics])
        makers = {
            "wandb": lambda: WandbLogger(dir=folder),
            "tensorboard": lambda: TensorBoardLogger(f"{folder}/tb"),
        }
        self._reporter = Reporter(monitor, [makers[name]() for name in trackers])
        self._run = Run(workload.env, workload.config, monitor, program_for(workload, monitor), updates=0)
        self._run.state, self._run.metrics = self._run.program.init()
        self.timed(10)  # compiles, and opens the trackers

    def timed(self, updates):
        """Seconds for each update, until the last report is with the trackers."""
        run = self._run
        steps = (run.updates + updates) * run.config.steps_per_update
        run.config, run.ending = run.config.model_copy(update={"total_steps": steps}), False

        def work():
            run.train(run.state, run.metrics, self._reporter, Interrupts())
            self._reporter.flush()

        return seconds(work) / updates

    def close(self):
        self._reporter.close()
        if self._reporter.delivery.dropped:
            raise RuntimeError("Records were dropped, so the timing is too good.")
        self._folder.cleanup()
