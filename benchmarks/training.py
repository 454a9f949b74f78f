"""The trainer's own loop, kept compiled and open so that it can be timed a block of updates at a time."""

import tempfile
from contextlib import ExitStack

from benchmarks.measuring import seconds
from rollscope import Callback, Monitor, Reporter
from rollscope.core.host.interrupts import Interrupts
from rollscope.loggers import TensorBoardLogger, WandbLogger
from rollscope.ppo.program import Program
from rollscope.ppo.run import Run

ENDLESS = 10**9


def endless(workload):
    return workload.config.model_copy(update={"total_steps": ENDLESS})


def program_for(workload, monitor):
    config = endless(workload)
    return Program(workload.env.vectorized(config.num_envs, 0), config, {}, None, None, monitor, None)


class EndOfBlock(Callback):
    """A block ends with a report that was due anyway, so that it pays for no extra one."""

    step = 0

    def on_report(self, record, reporter):
        if record.step >= self.step:
            reporter.stop("the block is over")


class Training:
    def __init__(self, workload, metrics, trackers=("wandb", "tensorboard")):
        self._folder, self._end, self._pause = tempfile.TemporaryDirectory(), EndOfBlock(), ExitStack()
        folder, monitor = self._folder.name, Monitor([metrics, self._end])
        makers = {
            "wandb": lambda: WandbLogger(dir=folder),
            "tensorboard": lambda: TensorBoardLogger(f"{folder}/tb"),
        }
        program = program_for(workload, monitor)
        program.compile()
        self._run = Run(workload.env, endless(workload), monitor, program, {})
        self._reporter = Reporter(monitor, [makers[name]() for name in trackers], total_steps=ENDLESS)
        self._run.state, self._run.metrics = self._run.program.init()
        for _ in range(3):  # compiles, opens the trackers, and lets the pace settle
            self.timed(1)

    def timed(self, updates):
        """Seconds for each of at least that many updates, until the last report is with the trackers."""
        run, reporter, before = self._run, self._reporter, self._run.updates
        self._end.step = run.step + updates * run.config.steps_per_update
        run.ending, reporter.stop_reason = False, None

        def work():
            run.train(run.state, run.metrics, reporter, Interrupts())
            reporter.flush()

        self._pause.close()
        spent = seconds(work)
        self._pause.enter_context(reporter.paused())  # the others' turns are not this run's time
        self.updates_in_block = run.updates - before
        return spent / self.updates_in_block

    def close(self):
        self._pause.close()
        self._reporter.close()
        if self._reporter.delivery.dropped:
            raise RuntimeError("Records were dropped, so the timing is too good.")
        self._folder.cleanup()
