"""The MLflow logger."""

import json
import re
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

from rollscope.core.errors import InputError, require
from rollscope.core.logger import Ending, Logger, RunInfo
from rollscope.core.records import Record, Video
from rollscope.core.settings import flattened, plain
from rollscope.core.wording import encodable
from rollscope.loggers.names import DIAGNOSIS_KEY, RunName, alarm_texts, digest, main_run

_STATUSES = {"finished": "FINISHED", "interrupted": "KILLED", "alarm": "FAILED", "failed": "FAILED"}
_SEGMENT = r"\w(?:[\w. -]*\w)?"
_TAKEN_AS_IT_IS = re.compile(rf"(?=.{{1,240}}\Z){_SEGMENT}(?:/{_SEGMENT})*(?<!-[0-9a-f]{{8}})")
_LONGEST_PARAM = 6000


@dataclass
class _Run:
    id: str
    metrics: list[object] = field(default_factory=list)


class MlflowLogger(Logger):
    """Logs numbers as MLflow metrics and all else as artifacts, with a run for each seed and each summary.

    Args:
        experiment: Its name. It is made if it does not exist.
        tracking_uri: By default MLflow's own, as in `MLFLOW_TRACKING_URI`.
        name: Of the run. Seeds and groups add theirs to it.
    """

    patience = 90.0  # MLflow retries a failed call for minutes

    def __init__(
        self, experiment: str = "rollscope", *, tracking_uri: str | None = None, name: str = ""
    ) -> None:
        self._mlflow = require("mlflow", extra="mlflow")
        self._experiment, self._uri, self._name = experiment, tracking_uri, name
        self._runs: dict[RunName, _Run] = {}

    def start(self, info: RunInfo) -> None:
        try:
            self._client = self._mlflow.MlflowClient(self._uri)
            found = self._client.get_experiment_by_name(self._experiment)
            self._experiment_id = (
                found.experiment_id if found else self._client.create_experiment(self._experiment)
            )
        except Exception as error:  # each kind of store has errors of its own
            raise InputError(f"MlflowLogger cannot start: {error}") from error
        if found and found.lifecycle_stage != "active":
            raise InputError(
                f"The MLflow experiment {self._experiment!r} is deleted. Restore it, or name another."
            )
        self._info, self._ending = info, "finished"

    def write(self, record: Record) -> None:
        if (name := RunName.of(record)) not in self._runs:
            self._runs[name] = self._open(name, record.settings)
        run, now = self._runs[name], int(1000 * time.time())
        for key, value in record.scalars.items():
            run.metrics.append(self._mlflow.entities.Metric(mlflow_key(key), value, now, record.step))
        for key, item in {**record.media, **alarm_texts(record)}.items():
            file = f"media/{mlflow_key(key)}/{record.step}"
            self._upload(
                run, *((f"{file}.gif", item.gif) if isinstance(item, Video) else (f"{file}.txt", item))
            )
        for key, table in record.tables.items():
            content = {"columns": table.columns, "data": table.rows, "note": table.note}
            self._upload(run, f"tables/{mlflow_key(key)}/{record.step}.json", json.dumps(plain(content)))
        if record.histograms:  # in one file, which is named for its keys since a step may have two records
            file = f"histograms/{record.step}-{digest(str([*record.histograms]))}.json"
            self._upload(run, file, json.dumps(plain(record.histograms)))

    def write_diagnosis(self, text: str, step: int, group: str) -> None:
        if run := main_run(self._runs, group):
            self._upload(run, f"{DIAGNOSIS_KEY}.txt", text)

    def write_ending(self, ending: Ending) -> None:
        self._ending = ending

    def flush(self) -> None:
        """One call for many records is far cheaper than a call each. What fails is tried again next time."""
        for run in self._runs.values():
            while batch := run.metrics[:1000]:
                self._client.log_batch(run.id, batch, synchronous=True)
                del run.metrics[:1000]

    def close(self) -> None:
        try:
            self.flush()
        finally:
            runs, self._runs = self._runs, {}
        for run in runs.values():
            self._client.set_tag(run.id, "rollscope.ending", self._ending)
            self._client.set_terminated(run.id, _STATUSES[self._ending])

    def _open(self, name: RunName, settings: dict[str, object]) -> _Run:
        """A resumed run is found by its tag, and keeps its parameters, which MLflow cannot change."""
        client, identity = self._client, digest(repr((self._info.id, *name)))
        if self._info.resume_step is not None:
            for found in client.search_runs([self._experiment_id], f"tags.`rollscope.id` = '{identity}'"):
                client.update_run(found.info.run_id, "RUNNING")
                return _Run(found.info.run_id)
        title = "-".join(filter(None, (encodable(self._name or self._info.id), name.joined("-"))))[:250]
        tags = {"rollscope.id": identity, "rollscope.group": encodable(name.group)}
        run = _Run(client.create_run(self._experiment_id, tags=tags, run_name=title).info.run_id)
        config = flattened(plain({**self._info.config, **settings}), ".")
        params = [
            self._mlflow.entities.Param(mlflow_key(key), str(value)[:_LONGEST_PARAM]) for key, value in config
        ]
        client.log_batch(run.id, params=params, synchronous=True)
        return run

    def _upload(self, run: _Run, path: str, content: str | bytes) -> None:
        folder, _, name = path.rpartition("/")
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(scratch, name)
            file.write_bytes(content if isinstance(content, bytes) else encodable(content).encode())
            self._client.log_artifact(run.id, str(file), folder or None)


def mlflow_key(key: str) -> str:
    """The key if MLflow takes it. Any other ends in its digest, as does one that looks as if it did."""
    if _TAKEN_AS_IT_IS.fullmatch(key) and len(encodable(key).encode()) <= 240:
        return key
    parts = (re.sub(r"[^\w-]", "_", part, flags=re.ASCII) for part in key.split("/") if part)
    return f"{'/'.join(parts)[:200]}-{digest(key)}"
