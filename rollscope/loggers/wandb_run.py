"""One wandb run: a history row for each record."""

import html
import io
import json
import logging
import math
import re
import time
from collections import defaultdict, deque
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import wandb

from rollscope.atomic import replacing, sync
from rollscope.core.host.pace import ADVISED_ROWS, ADVISED_VALUES
from rollscope.core.logger import Outcome
from rollscope.core.records import Record, Table, Video
from rollscope.core.wording import encodable
from rollscope.loggers.glossary import is_detail
from rollscope.loggers.trackers import DIAGNOSIS_KEY, HEADLINES, SCORE_KEY, SeriesNames, alarm_texts, digest

X_AXIS = "env_step"
_RESERVED_KEYS = (X_AXIS, "_step", "_timestamp", "_runtime", "_wandb")
_RETURNS = ("episode/return/mean", "eval/episode/return/mean")
_SLOW_TABLE_SECONDS, _TABLE_RETRY_SECONDS = 10.0, 600.0

_Media = wandb.Html | wandb.Table | wandb.Video


class Traffic:
    """Warns once when any of a logger's runs sends more in a minute than wandb advises."""

    def __init__(self) -> None:
        self._recent: defaultdict[str, deque[tuple[float, int]]] = defaultdict(deque)
        self._has_warned = False

    def add(self, run: str, size: int) -> None:
        if self._has_warned:
            return
        rows, now = self._recent[run], time.monotonic()
        rows.append((now, size))
        while rows[0][0] < now - 60:
            rows.popleft()
        if (values := sum(size for _, size in rows)) > ADVISED_VALUES or len(rows) > ADVISED_ROWS:
            self._has_warned = True
            logging.getLogger("rollscope").warning(
                f"A wandb run got {len(rows):,} rows with {values:,} values in a minute. "
                f"wandb advises under {ADVISED_ROWS:,} and {ADVISED_VALUES:,}, and may throttle it. "
                'Set report_every="auto" or a larger number, or exclude some keys.'
            )


class WandbRun:
    """Writes records to the wandb run `client`, with `prefix` before each key."""

    def __init__(
        self, client: wandb.Run, traffic: Traffic, resume_step: int | None, prefix: str = ""
    ) -> None:
        self._client, self._traffic, self._prefix = client, traffic, prefix
        self._best = _BestReturns(client, prefix, resume_step)
        self._names = SeriesNames(_RESERVED_KEYS)
        self._defined = {X_AXIS}
        self._artifacts_from = 0.0
        client.define_metric(X_AXIS, hidden=True)

    def write(self, record: Record) -> None:
        names, step = self._names, record.step
        # wandb encodes a Python float several times faster than a NumPy or JAX number.
        row: dict[str, object] = {names["scalar", key]: float(value) for key, value in record.scalars.items()}
        for key, each in record.histograms.items():
            # This is how wandb.Histogram serialises itself, without its limit of 512 bins.
            row[names["histogram", key]] = {"_type": "histogram", "values": each.counts, "bins": each.edges}
        media = {
            ("text" if isinstance(each, str) else "video", key): each for key, each in record.media.items()
        }
        media |= {("alarm", key): text for key, text in alarm_texts(record).items()}
        media |= {("note", f"{key}/note"): table.note for key, table in record.tables.items() if table.note}
        row |= {
            names[series]: self._stored(_media(item), names[series], step) for series, item in media.items()
        }
        self._log(row, step)
        self._best.add(record.scalars, step)
        for alarm in record.alarms:
            title = encodable(self._prefix + alarm.name)[:63]
            self._client.alert(title, encodable(alarm.message), level="WARN")
        # Tables get rows of their own, since they alone can fail with the server.
        for key, table in record.tables.items():
            self._log_table(names["table", key], table, step)

    def write_diagnosis(self, text: str, step: int) -> None:
        """Write to the run's summary, since a history row would advance wandb's step."""
        self._client.summary[self._prefix + self._names["summary", DIAGNOSIS_KEY]] = encodable(text)

    def write_outcome(self, outcome: Outcome) -> None:
        """Write a score of None too, which replaces the one from before a resume."""
        self._client.summary[self._prefix + self._names["summary", SCORE_KEY]] = outcome.score

    def flush(self) -> None:
        """Put the best returns on the disk, and what wandb has written of the run so far."""
        self._best.save()
        sync(Path(self._client.settings.sync_file))

    def _log(self, row: dict[str, object], step: int) -> None:
        if not row:
            return
        if self._prefix:
            row = {self._prefix + name: value for name, value in row.items()}
        # New keys get the x-axis one by one, since `*` would also take over the user's own charts.
        for name in sorted(row.keys() - self._defined, key=lambda name: (name not in HEADLINES, name)):
            head, star, _ = name.partition("*")  # wandb takes a star only at the end, as a wildcard
            key = name.removeprefix(self._prefix)
            is_hidden = key not in HEADLINES and not star and isinstance(row[name], float) and is_detail(key)
            self._client.define_metric(head + star, step_metric=X_AXIS, hidden=is_hidden or None)
            self._defined.add(name)
        # wandb's own `step=` silently drops a row whose step is not the highest so far.
        row[X_AXIS] = step
        self._client.log(row)
        self._traffic.add(self._client.id, len(row))

    def _log_table(self, name: str, table: Table, step: int) -> None:
        """Log a table with an artifact, as wandb does, or as a plain run file where that cannot work."""
        began = time.monotonic()
        if began >= self._artifacts_from and re.fullmatch(r"[\w@/-]{1,64}", name, re.ASCII):
            # An artifact takes blocking calls to the server, which in an outage hold up all later rows.
            with suppress(Exception):  # wandb has several errors for an outage; any other recurs below
                self._log({name: _media(table)}, step)
                if time.monotonic() - began > _SLOW_TABLE_SECONDS:
                    self._artifacts_from = time.monotonic() + _TABLE_RETRY_SECONDS
                return
            self._artifacts_from = time.monotonic() + _TABLE_RETRY_SECONDS
        self._log({name: self._stored(_media(table), name, step)}, step)

    def _stored(self, media: _Media, key: str, step: int) -> _Media:
        """Save the media under a safe file name. Left to itself, wandb would use the key as a path."""
        file = f"{re.sub('[^A-Za-z0-9]+', '_', key)[:64]}_{digest(self._prefix + key)}"
        media.bind_to_run(self._client, file, step)
        return media


def _media(item: str | Table | Video) -> _Media:
    if isinstance(item, Video):
        return wandb.Video(io.BytesIO(item.gif), format="gif")
    if isinstance(item, Table):
        rows = [[encodable(cell) if isinstance(cell, str) else cell for cell in row] for row in item.rows]
        return wandb.Table([encodable(name) for name in item.columns], rows, allow_mixed_types=True)
    page = f'<meta charset="utf-8"><pre style="white-space: pre-wrap">{html.escape(encodable(item))}</pre>'
    return wandb.Html(page, inject=False, data_is_not_path=True)


class _BestReturns:
    """Writes `best/<key>` to a run's summary, and keeps it true across resumes.

    wandb's own `summary="max"` would replace the last value, which sweeps and programs read. Each new best
    is also noted in a file, since an offline run cannot read its summary and a resume may void the latest.
    """

    def __init__(self, client: wandb.Run, prefix: str, resume_step: int | None) -> None:
        self._client, self._prefix = client, f"{prefix}best/"
        self._file = Path(client.settings.wandb_dir, "rollscope", f"best-{digest(client.id + prefix)}.json")
        self._rises: dict[str, list[tuple[int, float]]] = {key: [] for key in _RETURNS}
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
        for key in _RETURNS:
            rises = noted.get(key, [])
            online = client.summary.get(self._prefix + key) if client.resumed else None
            if online is not None and online not in (value for _, value in rises):  # from another machine
                self.add({key: online}, 0)
            for step, value in rises:
                if step <= last_step:
                    self.add({key: value}, step)
