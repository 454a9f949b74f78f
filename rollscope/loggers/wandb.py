"""The wandb logger: which runs exist, and how they end."""

import inspect
import logging
import shlex
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollscope.core.errors import InputError
from rollscope.core.logger import Ending, Logger, Outcome, RunInfo
from rollscope.core.records import Record
from rollscope.loggers.names import SUMMARY_NAME, RunName, main_run
from rollscope.loggers.wandb_opener import Opener
from rollscope.loggers.wandb_traffic import Traffic

if TYPE_CHECKING:
    import wandb

    from rollscope.loggers.wandb_run import WandbRun

log = logging.getLogger("rollscope")

_EXIT_CODES = {"finished": 0, "failed": 1, "alarm": 2, "interrupted": 255}  # wandb shows 255 as killed


class WandbLogger(Logger):
    """Logs to Weights & Biases, with env steps as the x-axis.

    Without a login or a server, it logs offline and says how to upload the run later. In a sweep
    agent's trial, everything goes to the trial's run.

    Args:
        run: A run of your own to log to. It is never finished here.
        **init_kwargs: Arguments of `wandb.init`, such as `project`, for a run that the logger owns.
    """

    patience = 120.0  # opening a run for each seed takes seconds apiece, and finishing may take 90

    def __init__(self, run: "wandb.Run | None" = None, **init_kwargs: Any) -> None:
        import wandb

        if run is not None and init_kwargs:
            raise InputError(f"Give WandbLogger a run or {', '.join(init_kwargs)} for a new one, not both.")
        if run is not None and not hasattr(run, "define_metric"):
            raise InputError(f"{run!r} is not a wandb run. To name a project, use WandbLogger(project=...).")
        if unknown := init_kwargs.keys() - inspect.signature(wandb.init).parameters.keys():
            raise InputError(f"wandb.init has no argument {', '.join(sorted(unknown))}.")
        self._users_run = run
        self._init_kwargs = init_kwargs
        self._runs: dict[RunName, WandbRun] = {}
        self._owned: list[wandb.Run] = []
        self._ending: Ending = "finished"
        self._is_started = False

    def start(self, info: RunInfo) -> None:
        import wandb

        self._shared, self._ending, self._traffic = self._users_run, "finished", Traffic()
        self._resume_step = info.resume_step
        try:
            if self._shared is None:
                self._opener = Opener(self._init_kwargs, info)
                self._shared = self._opener.users_run()
            if self._shared is not None:
                self._shared.config.update(dict(info.config), allow_val_change=True)
        except (wandb.Error, TypeError, ValueError) as error:
            raise InputError(f"WandbLogger cannot start: {error}") from None
        self._is_started = True

    def write(self, record: Record) -> None:
        name = RunName.of(record)
        if name not in self._runs:
            self._runs[name] = self._open(name, record.settings)
        self._runs[name].write(record)

    def write_diagnosis(self, text: str, step: int, group: str) -> None:
        if run := main_run(self._runs, group):
            run.write_diagnosis(text)

    def write_outcomes(self, outcomes: Sequence[Outcome]) -> None:
        for outcome in outcomes:
            if run := main_run(self._runs, outcome.group):
                run.write_score(outcome.score)

    def write_ending(self, ending: Ending) -> None:
        self._ending = ending

    def flush(self) -> None:
        for run in self._runs.values():
            run.flush()

    def close(self) -> None:
        owned, self._owned, self._runs, self._is_started = self._owned, [], {}, False
        # Side by side, so that an outage costs one time-out and not one for each seed.
        threads = [
            threading.Thread(target=_finish, args=[run, self._ending], daemon=True) for run in owned[1:]
        ]
        for thread in threads:
            thread.start()
        if owned:
            _finish(owned[0], self._ending)
        for thread in threads:
            thread.join()

    def _open(self, name: RunName, settings: Mapping[str, object]) -> "WandbRun":
        from rollscope.loggers.wandb_run import WandbRun

        if not self._is_started:
            raise RuntimeError("WandbLogger.write needs start first.")
        if self._shared is None:
            if not self._opener.is_trial:
                self._owned.append(self._opener.open(name, settings))
                return WandbRun(self._owned[-1], self._traffic, self._resume_step)
            self._shared = self._opener.open(RunName("", ""), {})
            self._owned.append(self._shared)
        prefix = (name._replace(member="") if name.member == SUMMARY_NAME else name).joined("/")
        return WandbRun(self._shared, self._traffic, self._resume_step, prefix=prefix and f"{prefix}/")


def _finish(client: "wandb.Run", ending: Ending) -> None:
    folder = shlex.quote(str(Path(client.dir).parent))
    try:
        if ending != "finished" or client.settings.resume:  # the part before may have left its own
            client.summary["ending"] = ending
        client.finish(_EXIT_CODES[ending])
    except Exception as error:
        log.warning(
            "wandb could not finish the run (%r). To upload what it saved: wandb sync %s", error, folder
        )
