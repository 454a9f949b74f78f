"""Save the whole run, so that it can resume."""

import logging
import sys
import tempfile
import textwrap
from os import PathLike
from typing import Literal

import jax
import numpy as np

from rollscope.callbacks.trainer import checkpoint_store
from rollscope.callbacks.trainer.checkpoint_store import set_aside_if_damaged
from rollscope.callbacks.trainer.early_stopping import KeyWatcher
from rollscope.callbacks.trainer.training import TrainerCallback, Training
from rollscope.core.callback import Host
from rollscope.core.errors import InputError, checked_count
from rollscope.core.records import Record
from rollscope.loggers.files import local_path

log = logging.getLogger("rollscope")

_LAST_FLUSH_SECONDS = 5.0
"""A SIGKILL may follow a SIGTERM, so the last checkpoint does not wait long for the loggers."""


class CheckpointCallback(TrainerCallback):
    """Saves every `every_steps` env steps and at the end, also after a stop, a signal or an exception.

    Resume with `trainer.fit(resume=directory)`. A failed save is shown, and the run goes on.

    Args:
        every_steps: None saves only at the end.
        keep_last: How many of the latest checkpoints stay.
        best_key: The best checkpoint stays too, judged by this key's latest value since the one before.
            In a sweep, the best group's value counts.

    Attributes:
        failed: Whether the latest save failed.
    """

    def __init__(
        self,
        directory: str | PathLike[str],
        every_steps: int | None = None,
        *,
        keep_last: int = 2,
        best_key: str | None = "episode/return/mean",
        mode: Literal["max", "min"] = "max",
    ) -> None:
        self.directory = local_path(directory)
        self.every_steps = None if every_steps is None else checked_count("every_steps", every_steps)
        self._keep = checked_count("keep_last", keep_last)
        self._watcher = KeyWatcher(best_key, mode) if best_key else None
        self._scored_by = f"{mode} {best_key}"
        self._score: float | None = None
        self._training: Training | None = None
        self._tried_step = 0
        self.failed = False

    def on_fit(self, training: Training) -> None:
        super().on_fit(training)
        self._training, self._tried_step = training, training.step
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.directory).close()
        except OSError as error:
            raise InputError(
                f"Checkpoints cannot be written to {self.directory}: {error.strerror}."
            ) from error
        for step in checkpoint_store.saved_steps(self.directory):
            if step > training.step and not (training.step and set_aside_if_damaged(self.directory, step)):
                raise InputError(
                    f"{self.directory} already holds a run. Resume it, or choose another folder."
                )

    def on_report(self, record: Record, reporter: Host) -> None:
        if self._watcher and (scores := self._watcher.scores(record)):
            self._score = max(scores.values())

    def act(self, training: Training) -> None:
        self._save(training, is_last=training.ending)

    def on_end(self, reporter: Host) -> None:
        """Save the updates that an exception would lose."""
        training, self._training = self._training, None
        if training is None or training.step == self._tried_step:
            return
        # A second Ctrl-C may fall in the middle of an update, and other hosts would not join in the saving.
        if isinstance(sys.exception(), KeyboardInterrupt) or jax.process_count() > 1:
            return
        try:
            self._save(training, is_last=True)
        except RuntimeError:  # JAX's, for arrays that a failed update has used up
            log.error("No checkpoint at step %d: the state was lost with its update.", training.step)

    def _save(self, training: Training, *, is_last: bool) -> None:
        self._tried_step = training.step
        # A resume voids only later steps, so whatever the trackers lack up to here would stay missing.
        training.reporter.delivery.flush(_LAST_FLUSH_SECONDS if is_last else None)
        runs, params = len(training.seeds), jax.tree.leaves(training.policy.params)
        finite_by_run = np.all([np.isfinite(leaf).reshape(runs, -1).all(axis=1) for leaf in params], axis=0)
        if not finite_by_run.any():
            log.warning("No checkpoint at step %d: the parameters are not finite.", training.step)
            return
        try:
            snapshot = training.snapshot()
            snapshot.meta["scored_by"] = self._scored_by
            checkpoint_store.save(self.directory, training.step, snapshot, self._score, self._keep)
            self.failed = False
        except (OSError, ValueError) as error:  # tensorstore reports a full disk as a ValueError
            reason = textwrap.shorten(str(error), 300)
            log.error("The checkpoint at step %d failed: %s", training.step, reason)
            self.failed = True
        self._score = None
