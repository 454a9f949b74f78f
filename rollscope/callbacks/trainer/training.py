"""Callbacks that need the trainer itself: its env, its policy, or its whole state."""

from collections.abc import Callable
from operator import itemgetter
from typing import Protocol

import jax
from flax import nnx

from rollscope.callbacks.trainer.checkpoint_store import Checkpoint
from rollscope.core.callback import Callback, Host
from rollscope.core.errors import InputError
from rollscope.core.reporter import Reporter
from rollscope.core.traced.monitor import Monitor
from rollscope.envs.types import Action, Memory, Obs
from rollscope.envs.vector import BaseEnv
from rollscope.reducers.tree import Tree


class Policy(Protocol):
    """The trainer's policy, which is a pytree. With several runs, its arrays lead with their axis."""

    @property
    def params(self) -> nnx.State: ...

    def initial_memory(self, batch_shape: tuple[int, ...]) -> Memory: ...

    def act(self, obs: Obs, memory: Memory, key: jax.Array | None = None) -> tuple[Action, Memory]: ...


def by_run(policy: Policy, runs: int) -> list[Policy]:
    """Split a policy into that of each run."""
    return [policy] if runs == 1 else [jax.tree.map(itemgetter(run), policy) for run in range(runs)]


class Training(Protocol):
    """The run as such a callback sees it, between two updates.

    Attributes:
        step: Env steps so far.
        seeds: Each run's seed. In a sweep they repeat, once for each setting.
        ending: Whether no update follows, for any reason.
    """

    env: BaseEnv
    monitor: Monitor
    reporter: Reporter
    step: int
    seeds: tuple[int, ...]
    ending: bool

    @property
    def policy(self) -> Policy: ...

    def over_seeds(self, function: Callable[..., Tree]) -> Callable[..., Tree]:
        """Compile `function(policy, seed, ...)` into one of `(...)` that runs it for each seed's policy."""

    def snapshot(self) -> Checkpoint:
        """Collect all that a resume needs."""


class TrainerCallback(Callback):
    """Acts after the report that passes a multiple of `every_steps`, and at `total_steps`.

    Attributes:
        at_start: Whether it also acts at step 0.
    """

    every_steps: int | None = None
    at_start = _in_trainer = False

    def on_fit(self, training: Training) -> None:
        """Check the settings before anything compiles. An override calls this one too."""
        self._in_trainer = True

    def on_start(self, reporter: Host) -> None:
        if not self._in_trainer:
            raise InputError(f"{type(self).__name__} works only with rollscope's Trainer.")

    def act(self, training: Training) -> None:
        """Do the callback's work. Its time is kept out of the training's rate."""
