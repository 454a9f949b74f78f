"""Callbacks that need the trainer itself: its env, its policy, or its whole state."""

from collections.abc import Callable
from typing import Protocol

from rollscope.callbacks.trainer.checkpoint_store import Checkpoint
from rollscope.callbacks.trainer.playing import Policy
from rollscope.core.callback import Callback, Host
from rollscope.core.errors import InputError
from rollscope.core.reporter import Reporter
from rollscope.core.traced.monitor import Monitor
from rollscope.envs.vector import BaseEnv
from rollscope.reducers.tree import Tree


class Training(Protocol):
    """What such a callback sees of a run, between two updates."""

    @property
    def step(self) -> int:
        """Env steps so far."""

    @property
    def env(self) -> BaseEnv: ...

    @property
    def policy(self) -> Policy:
        """With several seeds, its arrays have a leading axis: see `over_seeds`."""

    @property
    def monitor(self) -> Monitor: ...

    @property
    def reporter(self) -> Reporter: ...

    @property
    def seeds(self) -> tuple[int, ...]:
        """Of each run. In a sweep they repeat, once for each setting."""

    @property
    def ending(self) -> bool:
        """Whether no update follows, for any reason."""

    def due(self, every_steps: int) -> bool:
        """Say whether a multiple of `every_steps` was passed since the last call, or training is over."""

    def over_seeds(self, function: Callable[..., Tree]) -> Callable[..., Tree]:
        """Compile `function(policy, seed, ...)` into one of `(...)` that runs it for each seed's policy."""

    def snapshot(self) -> Checkpoint:
        """Collect all that a resume needs."""


class TrainerCallback(Callback):
    _in_trainer = False

    def on_fit(self, training: Training) -> None:
        """Check the settings before anything compiles. An override calls this one too."""
        self._in_trainer = True

    def on_start(self, reporter: Host) -> None:
        if not self._in_trainer:
            raise InputError(f"{type(self).__name__} works only with rollscope's Trainer.")

    def before_first_update(self, training: Training) -> None:
        """Act at step 0. A run that resumes from a checkpoint does not call this."""

    def after_report(self, training: Training) -> None:
        """Act between two updates. Do anything slow inside `training.reporter.paused()`."""
