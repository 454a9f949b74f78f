"""The wandb logger: which runs exist, and how they begin and end."""

import inspect
import logging
from typing import TYPE_CHECKING, Any

from rollscope.core.errors import InputError
from rollscope.core.logger import Logger, RunInfo
from rollscope.core.records import Record
from rollscope.loggers.config import plain
from rollscope.loggers.files import local_path, make_writable
from rollscope.loggers.names import SUMMARY_NAME, run_name

if TYPE_CHECKING:
    from rollscope.loggers.wandb_run import WandbRun

log = logging.getLogger("rollscope")

_DEFAULT_SETTINGS = {
    "init_timeout": 15.0,
    "finish_timeout": 30.0,
    "finish_timeout_raises": True,
    "x_transaction_log_flush_interval": 1.0,  # the default, 15 s, is what a SIGKILL would lose
    "console": "off",  # it would record every redraw of a progress bar
    "quiet": True,
}


class WandbLogger(Logger):
    """Logs to Weights & Biases, with env steps as the x-axis.

    Without a login or a server, it logs offline and says how to upload the run later.

    Args:
        run: A run of your own to log to. It is never finished here.
        **init_kwargs: Arguments of `wandb.init`, such as `project`, for a run that the logger owns.
    """

    patience = 90.0  # opening a run for each seed takes seconds apiece

    def __init__(self, run: Any = None, **init_kwargs: Any) -> None:
        import wandb

        if run is not None and init_kwargs:
            raise InputError(f"Give WandbLogger a run or {', '.join(init_kwargs)} for a new one, not both.")
        if run is not None and not hasattr(run, "define_metric"):
            raise InputError(f"{run!r} is not a wandb run. To name a project, use WandbLogger(project=...).")
        if unknown := init_kwargs.keys() - inspect.signature(wandb.init).parameters.keys():
            raise InputError(f"wandb.init has no argument {', '.join(sorted(unknown))}.")
        self._users_run = run
        self._init_kwargs = init_kwargs
        self._runs: dict[str, WandbRun] = {}
        self._info: RunInfo | None = None

    def start(self, info: RunInfo) -> None:
        import wandb

        if self._users_run is not None:
            try:
                self._users_run.config.update(plain(info.config), allow_val_change=True)
            except wandb.Error as error:
                raise InputError(f"The wandb run cannot be logged to: {error}") from None
        else:
            self._settings = self._checked_settings(info)
            make_writable(local_path(self._settings.root_dir) / "wandb")
        self._info = info

    def write(self, record: Record) -> None:
        name = run_name(record)
        if name not in self._runs:
            from rollscope.loggers.wandb_run import WandbRun

            if self._info is None:
                raise RuntimeError("WandbLogger.write needs start first.")
            if self._users_run is None:
                self._runs[name] = WandbRun(self._open(name, self._info))
            else:
                self._runs[name] = WandbRun(
                    self._users_run, prefix=f"{name}/" if name not in ("", SUMMARY_NAME) else ""
                )
        self._runs[name].write(record)

    def close(self) -> None:
        runs, self._runs, self._info = self._runs, {}, None
        if self._users_run is None:
            for run in runs.values():
                run.client.finish()

    def _checked_settings(self, info: RunInfo) -> Any:
        import wandb

        kwargs = self._init_kwargs
        settings = wandb.setup().settings.model_copy()
        if "dir" in kwargs:
            settings.root_dir = str(kwargs["dir"])
        return settings

    def _open(self, name: str, info: RunInfo) -> Any:
        import wandb

        kwargs = {"reinit": "create_new", "id": info.id, "settings": _DEFAULT_SETTINGS, **self._init_kwargs}
        kwargs["config"] = plain(info.config)
        if name:
            kwargs.update(group=kwargs["id"], id=f"{kwargs['id']}-{name}", name=name)
        return wandb.init(**kwargs)
