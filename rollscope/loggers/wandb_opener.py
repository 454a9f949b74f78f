"""Opens wandb runs: with which settings and names, and online or offline."""

import logging
import netrc
import os
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from rollscope.core.errors import InputError
from rollscope.core.logger import RunInfo
from rollscope.core.masking import masked
from rollscope.core.wording import encodable
from rollscope.loggers.files import local_path, make_writable
from rollscope.loggers.names import SUMMARY_NAME, RunName, digest, shortened

if TYPE_CHECKING:
    import wandb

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
_LONGEST_NAME = 128
_LOGIN_VARIABLES = ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE")
_FORMER_HOST = "api.wandb.ai"  # wandb still takes a key saved under this name for its default server


class Opener:
    """Checks the arguments of `wandb.init` at once, and opens runs later, when the seeds are known."""

    def __init__(self, init_kwargs: Mapping[str, Any], info: RunInfo) -> None:
        import wandb

        kwargs = {key: value for key, value in init_kwargs.items() if value is not None}
        given = kwargs.pop("settings", {})
        if not isinstance(given, Mapping):
            given = {key: getattr(given, key) for key in given.model_fields_set}
        named = {
            setting: str(kwargs.pop(key)) for key, setting in _SETTING_OF_ARGUMENT.items() if key in kwargs
        }
        defaults = {
            key: value for key, value in _DEFAULT_SETTINGS.items() if f"WANDB_{key.upper()}" not in os.environ
        }
        if masked(sys.argv) != sys.argv:  # wandb's notes on the machine would hold the command line
            defaults["x_disable_meta"] = True
        self._settings = {**defaults, **given, **named}

        # This also starts wandb's helper process, whose exit hook must be older than the one that closes us.
        ambient, own = wandb.setup().settings, wandb.Settings(**self._settings)
        effective = ambient.model_copy(update={key: getattr(own, key) for key in own.model_fields_set})
        self._id = effective.run_id or info.id
        self.is_trial = bool(effective.sweep_id)  # wandb then allows only the agent's id
        self._name, self._group = effective.run_name, effective.run_group
        self._folder = local_path(effective.root_dir) / "wandb"
        self._settings["root_dir"] = str(self._folder.parent)
        self._is_online = effective.mode not in ("offline", "dryrun", "disabled")
        if effective.mode != "disabled":
            make_writable(self._folder)

        config = kwargs.pop("config", {})
        if isinstance(config, str):
            raise InputError("config must hold the values, not the name of a file.")
        self._kwargs = {"reinit": "create_new", **kwargs, "config": {**info.config, **masked(config)}}
        if info.resume_step is not None and not kwargs.keys() & {"resume_from", "fork_from"}:
            self._kwargs.setdefault("resume", "allow")
        self._lacks_login = self._is_online and not _has_login(effective)

    def users_run(self) -> "wandb.Run | None":
        """Give the run of the user's own `wandb.init`, if it has the id that ours would need."""
        import wandb

        return wandb.run if wandb.run is not None and wandb.run.id == self._id else None

    def open(self, name: RunName, settings: Mapping[str, object]) -> "wandb.Run":
        """Open the lone run, or one in a group of seeds."""
        import wandb

        identity = {"id": self._id}
        if any(name):

            def dashed(*parts: str | None) -> str:
                return shortened(encodable("-".join(filter(None, parts))), _LONGEST_NAME)

            identity = {
                "id": dashed(self._id, name.group and digest(name.group), name.member),
                "name": dashed(self._name, *name),
                "group": dashed(self._group or self._id, name.group),
                "job_type": self._kwargs.get(
                    "job_type", SUMMARY_NAME if name.member == SUMMARY_NAME else "seed"
                ),
            }
        kwargs = {**self._kwargs, **identity, "config": {**self._kwargs["config"], **masked(settings)}}
        if self._is_online and self._lacks_login:
            self._go_offline("You are not logged in to wandb (run `wandb login`)")
        if self._is_online:
            try:
                return wandb.init(**kwargs, settings=self._settings)
            except (wandb.Error, TimeoutError) as error:
                self._go_offline(f"wandb could not open the run online ({error})")
                # The failed run holds its id until the process ends, and no public call of wandb frees it.
                wandb.setup().ensure_service().inform_finish(kwargs["id"])
        return wandb.init(**kwargs, settings={**self._settings, "silent": True})

    def _go_offline(self, reason: str) -> None:
        self._is_online = False
        self._settings["mode"] = "offline"
        runs = f"{shlex.quote(str(self._folder))}/offline-run-*"
        log.warning("%s, so it logs offline. To upload later: wandb sync %s", reason, runs)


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
