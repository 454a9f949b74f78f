"""One call of `fit`: the loop on the host, and what callbacks see of it."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import jax

from rollscope.callbacks.trainer.checkpoint import CheckpointCallback
from rollscope.callbacks.trainer.checkpoint_store import Checkpoint
from rollscope.callbacks.trainer.training import TrainerCallback
from rollscope.core.host.interrupts import Interrupts
from rollscope.core.reporter import Reporter
from rollscope.core.traced.members import Member
from rollscope.core.traced.monitor import Monitor
from rollscope.core.traced.state import MonitorState
from rollscope.envs.vector import BaseEnv
from rollscope.ppo.algorithm import TrainState
from rollscope.ppo.config import PPOConfig
from rollscope.ppo.policy import Policy
from rollscope.ppo.program import Program, on_any_host
from rollscope.ppo.sweep import Sweep
from rollscope.reducers.tree import Tree


@dataclass
class Run:
    """Implements `rollscope.callbacks.trainer.training.Training`."""

    env: BaseEnv
    config: PPOConfig
    sweep: Sweep
    monitor: Monitor
    program: Program
    updates: int
    about: Mapping[str, object] = field(default_factory=dict)
    """More for each checkpoint to hold."""

    def __post_init__(self) -> None:
        self.seeds, self.ending = self.program.seeds, False
        self._step_before = self.step
        self._awaited: set[int] = set()
        hooked = [
            each for each in self.monitor.members.values() if isinstance(each.callback, TrainerCallback)
        ]
        self._savers = [member for member in hooked if isinstance(member.callback, CheckpointCallback)]
        self._others = [member for member in hooked if member not in self._savers]
        self._call("on_fit", hooked)

    def train(
        self, state: TrainState, metrics: MonitorState, reporter: Reporter, interrupts: Interrupts
    ) -> None:
        self.state, self.metrics, self.reporter = state, metrics, reporter
        reporter.pace.start_at(self.updates)
        if not self.updates:
            self._call("before_first_update", self._others)
        while not (self.complete or self.ending):
            try:
                self._update_until_report(interrupts)
            except BaseException:
                with suppress(Exception):  # the state may have gone with the failed update
                    self._report()
                raise
            self._report()
            self._call("after_report", self._others)
            # Checkpoints come last, to hold what the others did at this step, and to know of their stops.
            self.ending = self.complete or on_any_host(bool(interrupts.received or reporter.stop_reason))
            self._call("after_report", self._savers)
            self._step_before = self.step

    def _update_until_report(self, interrupts: Interrupts) -> None:
        pace, earlier = self.reporter.pace, None
        while True:
            self.state, self.metrics, latest = self.program.update(self.state, self.metrics)
            self.updates += 1
            due = pace.due() or self.complete or interrupts.overdue
            if pace.adapts:  # nobody chose the interval, so nothing else waits for its end
                due = due or bool(interrupts.received) or any(map(self._passed, self._awaited))
            if on_any_host(due):
                break
            # One update is under way while the host waits for the one before, so neither runs ahead.
            jax.block_until_ready(earlier)
            earlier = latest
        if pace.adapts:  # so that the report is timed alone
            jax.block_until_ready(latest)

    def _report(self) -> None:
        self.metrics, packet = self.program.drain(self.metrics)
        self.reporter.report(packet)
        if self.reporter.pace.adapts:
            self.reporter.wait()

    def _call(self, hook: str, members: list[Member]) -> None:
        for member in members:
            with member.blamed():
                getattr(member.callback, hook)(self)

    @property
    def complete(self) -> bool:
        return self.updates >= self.config.num_updates

    @property
    def step(self) -> int:
        return self.updates * self.config.steps_per_update

    @property
    def policy(self) -> Policy:
        return self.state.policy

    def due(self, every_steps: int) -> bool:
        self._awaited.add(every_steps)
        return self._passed(every_steps) or self.complete

    def _passed(self, every_steps: int) -> bool:
        return self.step // every_steps > self._step_before // every_steps

    def over_seeds(self, function: Callable[..., Tree]) -> Callable[..., Tree]:
        compiled = self.program.over_seeds(function)
        return lambda *shared: compiled(self.policy, *shared)

    def snapshot(self) -> Checkpoint:
        meta = {
            **self.about,
            "env": self.env.name,
            "config": self.config.model_dump(mode="json"),
            "sweep": list(self.sweep.items()),  # their order decides that of the runs
            "updates": self.updates,
            "run_id": self.reporter.run_id,
            "callbacks": {
                name: member.callback.state_dict() for name, member in self.monitor.members.items()
            },
        }
        return Checkpoint.of({"train": self.state, "monitor": self.metrics.carry}, meta)
