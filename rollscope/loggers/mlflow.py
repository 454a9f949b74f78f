"""The MLflow logger: which experiment and which runs it writes to."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit
from urllib.request import url2pathname

from rollscope.core.errors import InputError, require
from rollscope.core.logger import Ending, Logger, Outcome, RunInfo
from rollscope.core.masking import masked
from rollscope.core.records import Record
from rollscope.core.wording import encodable
from rollscope.loggers.names import SCORE_KEY, RunName, digest, main_run

if TYPE_CHECKING:
    from mlflow.entities import Experiment, Run

    from rollscope.loggers.mlflow_run import MlflowRun

_FILE_STORE_ID_DIGITS = 18


class MlflowLogger(Logger):
    """Logs numbers as MLflow metrics and all else as artifacts, with a run for each seed and each summary.

    Inside `mlflow.start_run()`, or where a launcher has set `MLFLOW_RUN_ID`, they are children of that run.

    Args:
        experiment: Its name. It is made if it does not exist. By default that of the parent run, then the
            one that `mlflow.set_experiment` or MLflow's variables name, then `"rollscope"`.
        tracking_uri: By default MLflow's own, as in `MLFLOW_TRACKING_URI`.
        name: Of the run. Seeds and groups add theirs to it.
    """

    patience = 90.0  # MLflow retries a failed call for minutes

    def __init__(
        self, experiment: str | None = None, *, tracking_uri: str | None = None, name: str = ""
    ) -> None:
        self._mlflow = require("mlflow", extra="mlflow")
        self._experiment, self._uri, self._name = experiment, tracking_uri, name
        self._runs: dict[RunName, MlflowRun] = {}

    def start(self, info: RunInfo) -> None:
        try:
            with _alone_in(self._uri or self._mlflow.get_tracking_uri()):
                self._client = self._mlflow.MlflowClient(self._uri)
                parent = self._parent()
                experiment = self._chosen_experiment(parent)
        except Exception as error:  # each kind of store has errors of its own
            raise InputError(f"MlflowLogger cannot start: {masked(str(error))}") from None
        if experiment.lifecycle_stage != "active":
            raise InputError(
                f"The MLflow experiment {experiment.name!r} is deleted. Restore it, or name another."
            )
        self._experiment_id: str = experiment.experiment_id
        self._tags = {"mlflow.parentRunId": parent.info.run_id} if parent else {}
        self._ending: Ending = "finished"
        self._info, self.lost = info, 0

    def write(self, record: Record) -> None:
        if (name := RunName.of(record)) not in self._runs:
            self._runs[name] = self._open(name, record.settings)
        self._runs[name].write(record)

    def write_diagnosis(self, text: str, step: int, group: str) -> None:
        if run := main_run(self._runs, group):
            run.write_diagnosis(text)

    def write_outcomes(self, outcomes: Sequence[Outcome]) -> None:
        for outcome in outcomes:
            if outcome.score is not None and (run := main_run(self._runs, outcome.group)):
                run.write(Record(outcome.step, {SCORE_KEY: outcome.score}))

    def write_ending(self, ending: Ending) -> None:
        self._ending = ending

    def flush(self) -> None:
        with ExitStack() as each_in_turn:  # so that one run's error does not pass over the others
            for run in self._runs.values():
                each_in_turn.callback(run.flush)

    def close(self) -> None:
        runs, self._runs = self._runs, {}
        with ExitStack() as each_in_turn:
            for run in runs.values():
                each_in_turn.callback(run.close, self._ending)

    def _parent(self) -> "Run | None":
        """Find the run that the program or its launcher has opened in this store."""
        active = self._mlflow.active_run()
        if not (run_id := active.info.run_id if active else os.environ.get("MLFLOW_RUN_ID")):
            return None
        try:
            return self._client.get_run(run_id)
        except self._mlflow.MlflowException:
            if self._uses_mlflows_own_store():
                raise
            return None

    def _chosen_experiment(self, parent: "Run | None") -> "Experiment":
        if self._experiment:
            return self._named(self._experiment)
        if parent:
            return self._client.get_experiment(parent.info.experiment_id)
        # `mlflow.set_experiment` sets this variable too.
        if (chosen := os.environ.get("MLFLOW_EXPERIMENT_ID")) and self._uses_mlflows_own_store():
            return self._client.get_experiment(chosen)
        return self._named(os.environ.get("MLFLOW_EXPERIMENT_NAME") or "rollscope")

    def _uses_mlflows_own_store(self) -> bool:
        return self._uri in (None, self._mlflow.get_tracking_uri())

    def _named(self, name: str) -> "Experiment":
        """Find or make an experiment, while other jobs may be doing the same."""
        if found := self._client.get_experiment_by_name(name):
            return found
        try:
            return self._client.get_experiment(self._client.create_experiment(name))
        except self._mlflow.MlflowException:
            if found := self._client.get_experiment_by_name(name):
                return found
            raise

    def _open(self, name: RunName, settings: dict[str, object]) -> "MlflowRun":
        from rollscope.loggers.mlflow_run import MlflowRun

        title = "-".join(filter(None, (encodable(self._name or self._info.id), name.joined("-"))))[:250]
        # A server does not say what it stores runs in, but only a file store makes ids this long.
        is_folder = urlsplit(str(self._client.tracking_uri)).scheme in ("", "file")
        on_files = is_folder or len(self._experiment_id) >= _FILE_STORE_ID_DIGITS
        run = MlflowRun(self._client, {**self._info.config, **settings}, self._count_lost, on_files=on_files)
        run.open(
            self._experiment_id,
            digest(repr((self._info.id, *name))),
            {"mlflow.runName": title, "rollscope.group": encodable(name.group), **self._tags},
            self._info.resume_step,
        )
        return run

    def _count_lost(self, records: int) -> None:
        self.lost += records


@contextmanager
def _alone_in(uri: str) -> Iterator[None]:
    """Keep other jobs waiting, since each would set up a new local store, or an experiment in it, anew."""
    import filelock  # it is slow to import

    scheme, _, path, *_ = urlsplit(str(uri))
    with ExitStack() as held:
        if scheme in ("", "file", "sqlite"):
            store = Path(url2pathname(path.removeprefix("/") if scheme == "sqlite" else path)).absolute()
            with suppress(OSError, NotImplementedError):  # the folder takes no file, or no lock
                held.enter_context(filelock.FileLock(f"{store}.lock"))
        yield
