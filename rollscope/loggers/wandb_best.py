"""Keep a wandb run's best returns true across resumes."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from rollscope.atomic import replacing
from rollscope.loggers.names import digest

if TYPE_CHECKING:
    import wandb

_KEYS = ("episode/return/mean", "eval/episode/return/mean")


class BestReturns:
    """Writes `best/<key>` to a run's summary.

    wandb's own `summary="max"` would replace the last value, which sweeps and programs read. Each new best
    is also noted in a file, since an offline run cannot read its summary and a resume may void the latest.
    """

    def __init__(self, client: "wandb.Run", prefix: str, resume_step: int | None) -> None:
        self._client, self._prefix = client, f"{prefix}best/"
        self._file = Path(client.settings.wandb_dir, "rollscope", f"best-{digest(client.id + prefix)}.json")
        self._rises: dict[str, list[tuple[int, float]]] = {key: [] for key in _KEYS}
        self._is_saved = False
        if resume_step is not None or client.settings.resume:
            self._restore(math.inf if resume_step is None else resume_step, prefix)

    def add(self, scalars: Mapping[str, float], step: int) -> None:
        for key, rises in self._rises.items():
            if scalars.get(key, -math.inf) > (rises[-1][1] if rises else -math.inf):
                rises.append((step, float(scalars[key])))
                self._client.summary[self._prefix + key], self._is_saved = rises[-1][1], False

    def save(self) -> None:
        if not (self._is_saved or self._client.disabled):
            self._file.parent.mkdir(exist_ok=True)
            with replacing(self._file, is_only_writer=True) as draft:
                draft.write_text(json.dumps({"prefix": self._prefix, "rises": self._rises}), "utf-8")
            self._is_saved = True

    def _restore(self, last_step: float, prefix: str) -> None:
        client, noted = self._client, {}
        if self._file.is_file():
            saved = json.loads(self._file.read_bytes())
            self._prefix, noted = saved["prefix"], saved["rises"]
        elif client.settings.resume and not client.resumed and 0 < last_step < math.inf:
            self._prefix = f"{prefix}best_since_resume/"  # the earlier part is out of reach
        for key in _KEYS:
            rises = noted.get(key, [])
            online = client.summary.get(self._prefix + key) if client.resumed else None
            if online is not None and online not in (value for _, value in rises):  # from another machine
                self.add({key: online}, 0)
            for step, value in rises:
                if step <= last_step:
                    self.add({key: value}, step)
