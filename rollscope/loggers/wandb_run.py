"""One wandb run: a history row for each record."""

import html
import io
import re
import time
from pathlib import Path

import wandb

from rollscope.atomic import sync
from rollscope.core.records import Record, Table
from rollscope.loggers.glossary import is_detail
from rollscope.loggers.names import (
    DIAGNOSIS_KEY,
    HEADLINES,
    SCORE_KEY,
    RunNames,
    SeriesNames,
    alarm_texts,
    digest,
    encodable,
)
from rollscope.loggers.wandb_best import BestReturns
from rollscope.loggers.wandb_traffic import Traffic

X_AXIS = "env_step"
_RESERVED_KEYS = (X_AXIS, "_step", "_timestamp", "_runtime", "_wandb")

_SLOW_TABLE_SECONDS = 10.0
_TABLE_RETRY_SECONDS = 600.0

_Media = wandb.Html | wandb.Table | wandb.Video


class WandbRun:
    """Writes records to the wandb run `client`, with `prefix` before each key."""

    def __init__(
        self, client: wandb.Run, traffic: Traffic, resume_step: int | None, *, prefix: str = ""
    ) -> None:
        self.client = client
        self._traffic, self._prefix = traffic, prefix
        self._best = BestReturns(client, prefix, resume_step)
        self._names = RunNames(_RESERVED_KEYS)
        self._notes = SeriesNames("note", self._names.taken)
        self._defined = {X_AXIS}
        self._artifacts_from = 0.0
        client.define_metric(X_AXIS, hidden=True)

    def write(self, record: Record) -> None:
        names = self._names
        # wandb encodes a Python float several times faster than a NumPy or JAX number.
        row: dict[str, object] = {names.scalars[key]: float(value) for key, value in record.scalars.items()}
        for key, histogram in record.histograms.items():
            # This is how wandb.Histogram serialises itself, without its limit of 512 bins.
            row[names.histograms[key]] = {
                "_type": "histogram",
                "values": histogram.counts,
                "bins": histogram.edges,
            }
        row.update(self._media_of(record))
        self._log(row, record.step)
        self._best.add(record.scalars, record.step)
        for alarm in record.alarms:
            self.client.alert(
                encodable(self._prefix + alarm.name)[:63], encodable(alarm.message), level="WARN"
            )
        # Tables get rows of their own, since they alone can fail with the server.
        for key, table in record.tables.items():
            self._log_table(names.tables[key], table, record.step)

    def write_diagnosis(self, text: str) -> None:
        """Write to the run's summary, since a history row would advance wandb's step."""
        self.client.summary[self._prefix + self._names.summaries[DIAGNOSIS_KEY]] = encodable(text)

    def flush(self) -> None:
        """Put the best returns on the disk, and what wandb has written of the run so far."""
        self._best.save()
        sync(Path(self.client.settings.sync_file))

    def write_score(self, score: float | None) -> None:
        """Write None too, which replaces the score from before a resume."""
        self.client.summary[self._prefix + self._names.summaries[SCORE_KEY]] = score

    def _media_of(self, record: Record) -> dict[str, _Media]:
        names = self._names
        media: dict[str, _Media] = {}
        for key, item in record.media.items():
            if isinstance(item, str):
                media[names.texts[key]] = _text(item)
            else:
                media[names.videos[key]] = wandb.Video(io.BytesIO(item.gif), format="gif")
        for key, text in alarm_texts(record).items():
            media[names.alarms[key]] = _text(text)
        for key, table in record.tables.items():
            if table.note:
                media[self._notes[f"{key}/note"]] = _text(table.note)
        return {name: self._stored(item, name, record.step) for name, item in media.items()}

    def _log(self, row: dict[str, object], step: int) -> None:
        if not row:
            return
        if self._prefix:
            row = {self._prefix + name: value for name, value in row.items()}
        if not self._defined.issuperset(row):
            self._define(row)
        # wandb's own `step=` silently drops a row whose step is not the highest so far.
        row[X_AXIS] = step
        self.client.log(row)
        self._traffic.add(self.client.id, len(row))

    def _define(self, row: dict[str, object]) -> None:
        """Give new keys the x-axis one by one, since `*` would also take over the user's own charts."""
        for name in sorted(row.keys() - self._defined, key=lambda name: (name not in HEADLINES, name)):
            head, star, _ = name.partition("*")  # wandb takes a star only at the end, as a wildcard
            key = name.removeprefix(self._prefix)
            is_hidden = key not in HEADLINES and not star and isinstance(row[name], float) and is_detail(key)
            self.client.define_metric(head + star, step_metric=X_AXIS, hidden=is_hidden or None)
            self._defined.add(name)

    def _log_table(self, name: str, table: Table, step: int) -> None:
        """Log a table with an artifact, as wandb does, or as a plain run file where that cannot work."""
        began = time.monotonic()
        if began >= self._artifacts_from and re.fullmatch(r"[\w@/-]{1,64}", name, re.ASCII):
            try:
                self._log({name: _table(table)}, step)
                is_logged = True
            except Exception:  # wandb has several errors for an outage; any other recurs below
                is_logged = False
            # An artifact takes blocking calls to the server, which in an outage hold up all later rows.
            if not is_logged or time.monotonic() - began > _SLOW_TABLE_SECONDS:
                self._artifacts_from = time.monotonic() + _TABLE_RETRY_SECONDS
            if is_logged:
                return
        self._log({name: self._stored(_table(table), name, step)}, step)

    def _stored(self, media: _Media, key: str, step: int) -> _Media:
        """Save the media under a safe file name. Left to itself, wandb would use the key as a path."""
        media.bind_to_run(
            self.client, f"{re.sub('[^A-Za-z0-9]+', '_', key)[:64]}_{digest(self._prefix + key)}", step
        )
        return media


def _text(text: str) -> wandb.Html:
    page = f'<meta charset="utf-8"><pre style="white-space: pre-wrap">{html.escape(encodable(text))}</pre>'
    return wandb.Html(page, inject=False, data_is_not_path=True)


def _table(table: Table) -> wandb.Table:
    rows = [[encodable(cell) if isinstance(cell, str) else cell for cell in row] for row in table.rows]
    return wandb.Table(
        columns=[encodable(column) for column in table.columns], data=rows, allow_mixed_types=True
    )
