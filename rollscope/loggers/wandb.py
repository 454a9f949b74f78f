"""The wandb logger: which runs it opens, with which settings, and how they end."""

import inspect
import logging
import netrc
import os
import shlex
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from rollscope.core.errors import InputError
from rollscope.core.logger import RunInfo
from rollscope.core.masking import masked
from rollscope.core.wording import encodable
from rollscope.loggers.files import local_path, make_writable
from rollscope.loggers.trackers import SUMMARY_NAME, RunName, TrackerLogger, digest, shortened

if TYPE_CHECKING:
    import wandb

    from rollscope.loggers.wandb_run import WandbRun

log = logging.getLogger("rollscope")

_DEFAULT_SETTINGS = {
    "init_timeout": 15.0,
    "finish_timeout": 90.0,  # after HTTP 429, wandb waits for up to 75 s
    "finish_timeout_raises": True,
    "x_transaction_log_flush_interval": 1.0,  # the default, 15 s, is what a SIGKILL would lose
    "console": "off",  # it would record every redraw of a progress bar
    "quiet": True,
}
_SETTING_OF_ARGUMENT = {
    "dir": "root_dir",
    "group": "run_group",
    "id": "run_id",
    "mode": "mode",
    "name": "run_name",
    "project": "project",
}
_EXIT_CODES = {"finished": 0, "failed": 1, "alarm": 2, "interrupted": 255}  # wandb shows 255 as killed
_LONGEST_NAME = 128
_LOGIN_VARIABLES = ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE")
_FORMER_HOST = "api.wandb.ai"  # wandb still takes a key saved under this name for its default server


class WandbLogger(TrackerLogger["WandbRun"]):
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
        super().__init__()
        self._users_run, self._init_kwargs = run, init_kwargs
        self._kwargs: dict[str, Any] = {}
        self._owned: list[wandb.Run] = []

    def start(self, info: RunInfo) -> None:
        import wandb

        from rollscope.loggers.wandb_run import Traffic

        self._shared, self._traffic = self._users_run, Traffic()
        try:
            if self._shared is None:
                self._check_arguments(info)
                if wandb.run is not None and wandb.run.id == self._id:  # from the user's own `wandb.init`
                    self._shared = wandb.run
            if self._shared is not None:
                self._shared.config.update(dict(info.config), allow_val_change=True)
        except (wandb.Error, TypeError, ValueError) as error:
            raise InputError(f"WandbLogger cannot start: {error}") from None
        super().start(info)

    def close(self) -> None:
        super().close()
        owned, self._owned = self._owned, []
        # Side by side, so that an outage costs one time-out and not one for each seed.
        threads = [threading.Thread(target=self._finish, args=[run], daemon=True) for run in owned[1:]]
        for thread in threads:
            thread.start()
        if owned:
            self._finish(owned[0])
        for thread in threads:
            thread.join()

    def _check_arguments(self, info: RunInfo) -> None:
        """Work out the arguments of `wandb.init` at once. Runs open later, when the seeds are known."""
        import wandb

        kwargs = {key: value for key, value in self._init_kwargs.items() if value is not None}
        given = kwargs.pop("settings", {})
        if not isinstance(given, Mapping):
            given = {key: getattr(given, key) for key in given.model_fields_set}
        settings = {
            key: each for key, each in _DEFAULT_SETTINGS.items() if f"WANDB_{key.upper()}" not in os.environ
        }
        if masked(sys.argv) != sys.argv:  # wandb's notes on the machine would hold the command line
            settings["x_disable_meta"] = True
        settings |= given
        settings |= {
            name: str(kwargs.pop(key)) for key, name in _SETTING_OF_ARGUMENT.items() if key in kwargs
        }

        # This also starts wandb's helper process, whose exit hook must be older than the one that closes us.
        ambient, own = wandb.setup().settings, wandb.Settings(**settings)
        self._effective = ambient.model_copy(update={key: getattr(own, key) for key in own.model_fields_set})
        self._id, self._folder = (
            self._effective.run_id or info.id,
            local_path(self._effective.root_dir) / "wandb",
        )
        self._settings = settings | {"root_dir": str(self._folder.parent)}
        self._is_online = self._effective.mode not in ("offline", "dryrun", "disabled")
        if self._effective.mode != "disabled":
            make_writable(self._folder)

        if isinstance(config := kwargs.pop("config", {}), str):
            raise InputError("config must hold the values, not the name of a file.")
        self._kwargs = {"reinit": "create_new", **kwargs, "config": {**info.config, **masked(config)}}
        if info.resume_step is not None and not kwargs.keys() & {"resume_from", "fork_from"}:
            self._kwargs.setdefault("resume", "allow")

    def _open(self, name: RunName, info: RunInfo, settings: Mapping[str, object]) -> "WandbRun":
        from rollscope.loggers.wandb_run import WandbRun

        if self._shared is None:
            if not self._effective.sweep_id:
                self._owned.append(self._init(name, settings))
                return WandbRun(self._owned[-1], self._traffic, info.resume_step)
            self._shared = self._init(RunName(), {})  # in a trial, wandb allows only the agent's id
            self._owned.append(self._shared)
        prefix = (RunName(name.group) if name.member == SUMMARY_NAME else name).joined("/")
        return WandbRun(self._shared, self._traffic, info.resume_step, prefix and f"{prefix}/")

    def _init(self, name: RunName, settings: Mapping[str, object]) -> "wandb.Run":
        """Open the lone run, or one in a group of seeds. If it cannot be online, open it offline."""
        import wandb

        kwargs = {**self._kwargs, "id": self._id, "config": self._kwargs["config"] | masked(settings)}
        if any(name):
            kwargs["id"] = _dashed(self._id, name.group and digest(name.group), name.member)
            kwargs["name"] = _dashed(self._effective.run_name, *name)
            kwargs["group"] = _dashed(self._effective.run_group or self._id, name.group)
            kwargs.setdefault("job_type", SUMMARY_NAME if name.member == SUMMARY_NAME else "seed")
        if self._is_online and not _has_login(self._effective):
            self._go_offline("You are not logged in to wandb (run `wandb login`)")
        if self._is_online:
            try:
                return wandb.init(**kwargs, settings=self._settings)
            except (wandb.Error, TimeoutError) as error:
                self._go_offline(f"wandb could not open the run online ({error})")
                # The failed run holds its id until the process ends, and no public call of wandb frees it.
                wandb.setup().ensure_service().inform_finish(kwargs["id"])
        return wandb.init(**kwargs, settings=self._settings | {"silent": True})

    def _go_offline(self, reason: str) -> None:
        self._is_online, self._settings["mode"] = False, "offline"
        runs = f"{shlex.quote(str(self._folder))}/offline-run-*"
        log.warning("%s, so it logs offline. To upload later: wandb sync %s", reason, runs)

    def _finish(self, run: "wandb.Run") -> None:
        remedy = f"To upload what it saved: wandb sync {shlex.quote(str(Path(run.dir).parent))}"
        try:
            if self._ending != "finished" or run.settings.resume:  # the part before may have left its own
                run.summary["ending"] = self._ending
            run.finish(_EXIT_CODES[self._ending])
        except Exception as error:
            log.warning("wandb could not finish the run (%r). %s", error, remedy)


def _dashed(*parts: str | None) -> str:
    return shortened(encodable("-".join(filter(None, parts))), _LONGEST_NAME)


def _has_login(settings: "wandb.Settings") -> bool:
    """Say whether there are credentials in one of the places that `wandb.login` documents.

    `wandb.login(prompt=False)` will not do: it calls the server, and says no while another run is active.
    """
    import wandb

    if settings.api_key or settings.identity_token_file or any(map(os.environ.get, _LOGIN_VARIABLES)):
        return True
    hosts = [urlsplit(settings.base_url).netloc]
    if settings.base_url == wandb.Settings().base_url:
        hosts.append(_FORMER_HOST)
    files = [os.environ["NETRC"]] if os.environ.get("NETRC") else ["~/.netrc", "~/_netrc"]
    for file in files:
        try:
            logins = netrc.netrc(Path(file).expanduser())
        except FileNotFoundError:
            continue
        except (OSError, netrc.NetrcParseError):
            return False
        return any(password for _, _, password in filter(None, map(logins.authenticators, hosts)))
    return False
