"""Write one MLflow run, and take it up again after a resume. Importing this imports MLflow."""

import json
import re
import tempfile
import time
from collections.abc import Collection, Mapping
from pathlib import Path
from urllib.parse import urlsplit

from mlflow import MlflowClient, MlflowException
from mlflow.entities import Metric, Param, Run, RunTag

from rollscope.core.logger import Ending, Logger, Outcome
from rollscope.core.records import Record, Video
from rollscope.core.settings import flattened, plain
from rollscope.core.wording import encodable
from rollscope.loggers.trackers import DIAGNOSIS_KEY, SCORE_KEY, alarm_texts, digest

_STATUSES = {"finished": "FINISHED", "interrupted": "KILLED", "alarm": "FAILED", "failed": "FAILED"}
_SEGMENT = r"\w(?:[\w. -]*\w)?"
_TAKEN_AS_IT_IS = re.compile(rf"(?=.{{1,240}}\Z){_SEGMENT}(?:/{_SEGMENT})*(?<!-[0-9a-f]{{8}})")
_FILE_OF_A_STEP = re.compile(r"(?:media|tables|histograms)/(?:.*/)?(?P<step>\d+)[^/]*")
_LONGEST_PARAM = 6000
_LARGEST_BATCH = 1000
_FILE_STORE_ID_DIGITS = 18
IDENTITY = "rollscope.id"
"""The tag by which a resume finds its run."""


class MlflowRun:
    """Gathers metrics until `flush`, since one call for many records is far cheaper than a call each.

    It makes the run, or finds the one that is resumed. Records that it gives up are added to `logger.lost`.
    """

    def __init__(
        self,
        logger: Logger,
        client: MlflowClient,
        experiment: str,
        tags: dict[str, str],
        config: Mapping[str, object],
        resume_step: int | None,
    ) -> None:
        self._logger, self._client, self._experiment = logger, client, experiment
        # A server does not say what it stores runs in, but only a file store makes ids this long.
        is_folder = urlsplit(str(client.tracking_uri)).scheme in ("", "file")
        on_files = is_folder or len(experiment) >= _FILE_STORE_ID_DIGITS
        self._names, param_names = _Names(on_files), _Names(on_files)
        self._params = {
            param_names.add(key): str(value)[:_LONGEST_PARAM] for key, value in flattened(plain(config), ".")
        }
        self._metrics: list[Metric] = []
        self._unsent_records = 0
        if resume_step is not None and (found := self._tagged(IDENTITY, tags[IDENTITY])):
            self._id = self._resume(client.get_run(found[0]), resume_step)
            del tags["mlflow.runName"]  # the user may have renamed it
            client.log_batch(self._id, tags=[RunTag(*tag) for tag in tags.items()], synchronous=True)
        else:
            self._id = client.create_run(experiment, tags=tags).info.run_id

    def write(self, record: Record) -> None:
        now = int(1000 * time.time())
        for key, value in record.scalars.items():
            self._metrics.append(Metric(self._names[key], value, now, record.step))
        for key, item in {**record.media, **alarm_texts(record)}.items():
            file = f"media/{mlflow_key(key)}/{record.step}"
            self._upload(*((f"{file}.gif", item.gif) if isinstance(item, Video) else (f"{file}.txt", item)))
        for key, table in record.tables.items():
            content = {"columns": table.columns, "data": table.rows, "note": table.note}
            self._upload(f"tables/{mlflow_key(key)}/{record.step}.json", json.dumps(plain(content)))
        if record.histograms:  # in one file, which is named for its keys since a step may have two records
            file = f"histograms/{record.step}-{digest(str([*record.histograms]))}.json"
            self._upload(file, json.dumps(plain(record.histograms)))
        self._unsent_records += bool(record.scalars)

    def write_diagnosis(self, text: str, step: int) -> None:
        self._upload(f"{DIAGNOSIS_KEY}.txt", text)

    def write_outcome(self, outcome: Outcome) -> None:
        if outcome.score is not None:
            self.write(Record(outcome.step, {SCORE_KEY: outcome.score}))

    def flush(self) -> None:
        """Send the buffered values. They are kept through an outage, and dropped if MLflow refuses them."""
        try:
            if self._params:
                params = [Param(*param) for param in self._params.items()]
                self._client.log_batch(self._id, params=params, synchronous=True)
                self._params = {}
            while batch := self._metrics[:_LARGEST_BATCH]:
                self._client.log_batch(self._id, batch, synchronous=True)
                del self._metrics[:_LARGEST_BATCH]
        except MlflowException as error:
            if error.get_http_status_code() in (400, 404):  # such as for a run that was deleted
                self._give_up()
            raise
        self._unsent_records = 0

    def close(self, ending: Ending) -> None:
        try:
            self.flush()
        finally:
            self._give_up()
        self._client.set_tag(self._id, "rollscope.ending", ending, synchronous=True)
        self._client.set_terminated(self._id, _STATUSES[ending])

    def _give_up(self) -> None:
        self._logger.lost += self._unsent_records
        self._params, self._metrics, self._unsent_records = {}, [], 0

    def _tagged(self, tag: str, value: str) -> list[str]:
        """Return the ids of the runs with a tag, newest first."""
        runs = self._client.search_runs([self._experiment], f"tags.`{tag}` = '{value}'")
        return [run.info.run_id for run in runs]

    def _resume(self, run: Run, step: int) -> str:
        """Return the id under which a run goes on from a step."""
        self._names.stored |= run.data.metrics.keys()
        has_void_points = any(point.step > step for point in run.data.to_proto().metrics)
        if has_void_points or any(run.data.params.get(key, new) != new for key, new in self._params.items()):
            return self._replace(run, step)
        self._client.update_run(run.info.run_id, "RUNNING")
        return run.info.run_id

    def _replace(self, run: Run, step: int) -> str:
        """Copy a run up to a step and delete the original, as MLflow cannot take back a point or a parameter.

        The copy gets the run's identity only when it is whole, so a kill at any moment loses nothing.
        """
        client, old, tags = self._client, run.info.run_id, dict(run.data.tags)
        for unfinished in self._tagged("rollscope.replaces", old):
            client.delete_run(unfinished)
        identity = tags.pop(IDENTITY)
        tags.pop("rollscope.ending", None)
        new = client.create_run(self._experiment, tags=tags | {"rollscope.replaces": old}).info.run_id
        for key in run.data.metrics:
            points = [point for point in client.get_metric_history(old, key) if point.step <= step]
            client.log_batch(new, points, synchronous=True)
        if client.list_artifacts(old):
            with tempfile.TemporaryDirectory() as scratch:
                folder = Path(client.download_artifacts(old, "", scratch))
                for file in list(filter(Path.is_file, folder.rglob("*"))):
                    ours = _FILE_OF_A_STEP.fullmatch(file.relative_to(folder).as_posix())
                    if ours and int(ours["step"]) > step:
                        file.unlink()
                client.log_artifacts(new, str(folder))
        params = [Param(*param) for param in (run.data.params | self._params).items()]
        client.log_batch(new, params=params, synchronous=True)
        client.set_tag(new, IDENTITY, identity, synchronous=True)
        client.set_tag(old, "rollscope.replaced_by", new, synchronous=True)
        client.delete_run(old)
        return new

    def _upload(self, path: str, content: str | bytes) -> None:
        folder, _, name = path.rpartition("/")
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(scratch, name)
            file.write_bytes(content if isinstance(content, bytes) else encodable(content).encode())
            self._client.log_artifact(self._id, str(file), folder or None)


class _Names(dict[str, str]):
    """Maps keys to names that one run can hold side by side.

    Attributes:
        on_files: Whether the store keeps each key as a file, so that `a` and `a/b` cannot both exist.
        stored: The names that the run has, from before a resume too.
    """

    def __init__(self, on_files: bool) -> None:
        self.on_files = on_files
        self._given: set[str] = set()
        self.stored: set[str] = set()

    def __missing__(self, key: str) -> str:
        self[key] = name = self.add(key)
        return name

    def add(self, key: str) -> str:
        """Return a name that no earlier key was given."""
        name = mlflow_key(key)
        if self.on_files:
            name = _without_path_clash(name, self.stored)
        while name in self._given:
            name = f"{name[:200]}-{digest(name)}"
        self._given.add(name)
        self.stored.add(name)
        return name


def _without_path_clash(name: str, files: Collection[str]) -> str:
    """Respell a name that would use one of these files as a folder, or one of their folders as a file."""
    for file in files:
        if name.startswith(f"{file}/"):
            return _without_path_clash(f"{file}.{name.removeprefix(f'{file}/')}", files)
        if file.startswith(f"{name}/"):
            return _without_path_clash(f"{name}.value", files)
    return name


def mlflow_key(key: str) -> str:
    """Return the key if MLflow takes it and it does not end like a digest. Otherwise respell it with one."""
    if _TAKEN_AS_IT_IS.fullmatch(key) and len(encodable(key).encode()) <= 240:
        return key
    parts = (re.sub(r"[^\w-]", "_", part, flags=re.ASCII) for part in key.split("/") if part)
    return f"{'/'.join(parts)[:200]}-{digest(key)}"
