"""Run the loop of one call of `fit` on the host."""

from collections.abc import Callable
from contextlib import suppress

import jax

from rollscope.callbacks.trainer.checkpoint import CheckpointCallback
from rollscope.callbacks.trainer.checkpoint_store import Checkpoint, Meta
from rollscope.callbacks.trainer.training import TrainerCallback
from rollscope.core.host.interrupts import Interrupts
from rollscope.core.reporter import Reporter
from rollscope.core.traced.monitor import Monitor
from rollscope.core.traced.state import MonitorState
from rollscope.envs.vector import BaseEnv
from rollscope.ppo.algorithm import TrainState
from rollscope.ppo.config import PPOConfig
from rollscope.ppo.policy import Policy
from rollscope.ppo.program import Program, on_any_host
from rollscope.reducers.tree import Tree


class Run:
    """Updates, reports, and lets the trainer's callbacks act. They see it as their `Training`.

    Args:
        meta: What each checkpoint holds beside the state. With `updates`, the run goes on from there.
    """

    def __init__(
        self, env: BaseEnv, config: PPOConfig, monitor: Monitor, program: Program, meta: Meta
    ) -> None:
        self.env, self.config, self.monitor, self.program, self._meta = env, config, monitor, program, meta
        self.seeds, self.ending, self.updates = program.seeds, False, meta.get("updates", 0)
        self.step = self._step_before = self.updates * config.steps_per_update
        self._actors = {
            name: member.callback
            for name, member in monitor.members.items()
            if isinstance(member.callback, TrainerCallback)
        }
        for name, callback in self._actors.items():
            with monitor.members[name].blamed():
                callback.on_fit(self)

    def train(
        self, state: TrainState, metrics: MonitorState, reporter: Reporter, interrupts: Interrupts
    ) -> None:
        self.state, self.metrics, self.reporter = state, metrics, reporter
        reporter.pace.start_at(self.updates)
        self._act(lambda each: each.at_start and not self.updates)
        while not (self.complete or self.ending):
            try:
                self._update_until_report(interrupts)
            except BaseException:
                with suppress(Exception):  # the state may have gone with the failed update
                    self._report()
                raise
            self._report()
            self._act(lambda each: not _saves(each) and (self.complete or self._is_due(each)))
            # Checkpoints come last, to hold what the others did at this step, and to know of their stops.
            self.ending = self.complete or on_any_host(bool(interrupts.received or reporter.stop_reason))
            self._act(lambda each: _saves(each) and (self.ending or self._is_due(each)))
            self._step_before = self.step

    def _update_until_report(self, interrupts: Interrupts) -> None:
        pace, earlier = self.reporter.pace, None
        while True:
            self.state, self.metrics, latest = self.program.update(self.state, self.metrics)
            self.updates, self.step = self.updates + 1, self.step + self.config.steps_per_update
            due = pace.due() or self.complete or interrupts.overdue
            if pace.adapts:  # nobody chose the interval, so nothing else waits for its end
                due = due or bool(interrupts.received) or any(map(self._is_due, self._actors.values()))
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

    def _is_due(self, callback: TrainerCallback) -> bool:
        every = callback.every_steps
        return every is not None and self.step // every > self._step_before // every

    def _act(self, is_chosen: Callable[[TrainerCallback], bool]) -> None:
        for name, callback in self._actors.items():
            if is_chosen(callback):
                with self.reporter.paused(), self.monitor.members[name].blamed():
                    callback.act(self)

    @property
    def complete(self) -> bool:
        return self.updates >= self.config.num_updates

    @property
    def policy(self) -> Policy:
        return self.state.policy

    def over_seeds(self, function: Callable[..., Tree]) -> Callable[..., Tree]:
        compiled = self.program.over_seeds(function)
        return lambda *shared: compiled(self.policy, *shared)

    def snapshot(self) -> Checkpoint:
        states = {name: member.callback.state_dict() for name, member in self.monitor.members.items()}
        meta = {**self._meta, "updates": self.updates, "run_id": self.reporter.run_id, "callbacks": states}
        return Checkpoint.of({"train": self.state, "monitor": self.metrics.carry}, meta)


def _saves(callback: TrainerCallback) -> bool:
    return isinstance(callback, CheckpointCallback)
