"""The MLflow logger: which experiment and which runs it writes to."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit
from urllib.request import url2pathname

from rollscope.core.errors import InputError, require
from rollscope.core.logger import RunInfo
from rollscope.core.masking import masked
from rollscope.core.wording import encodable
from rollscope.loggers.trackers import RunName, TrackerLogger, digest

if TYPE_CHECKING:
    from mlflow.entities import Experiment, Run

    from rollscope.loggers.mlflow_run import MlflowRun


class MlflowLogger(TrackerLogger["MlflowRun"]):
    """Logs numbers as MLflow metrics and all else as artifacts, with a run for each seed and each summary.

    Inside `mlflow.start_run()`, or where a launcher has set `MLFLOW_RUN_ID`, they are children of that run.

    Args:
        experiment: The experiment, which is made if it does not exist. By default the parent run's, then
            the one that `mlflow.set_experiment` or MLflow's variables name, then `"rollscope"`.
        tracking_uri: By default MLflow's own, as in `MLFLOW_TRACKING_URI`.
        name: The run's name, to which each seed and group adds its own.
    """

    patience = 90.0  # MLflow retries a failed call for minutes

    def __init__(
        self, experiment: str | None = None, *, tracking_uri: str | None = None, name: str = ""
    ) -> None:
        super().__init__()
        self._mlflow = require("mlflow", extra="mlflow")
        self._experiment, self._uri, self._name = experiment, tracking_uri, name

    def start(self, info: RunInfo) -> None:
        try:
            with _store_lock(self._uri or self._mlflow.get_tracking_uri()):
                self._client = self._mlflow.MlflowClient(self._uri)
                parent = self._parent()
                experiment = self._chosen_experiment(parent)
        except Exception as error:  # each kind of store has errors of its own
            raise InputError(f"MlflowLogger cannot start: {masked(str(error))}") from None
        if experiment.lifecycle_stage != "active":
            advice = "Restore it, or name another."
            raise InputError(f"The MLflow experiment {experiment.name!r} is deleted. {advice}")
        self._experiment_id: str = experiment.experiment_id
        self._tags = {"mlflow.parentRunId": parent.info.run_id} if parent else {}
        super().start(info)

    def _open(self, name: RunName, info: RunInfo, settings: Mapping[str, object]) -> "MlflowRun":
        from rollscope.loggers.mlflow_run import IDENTITY, MlflowRun

        title = "-".join(filter(None, (encodable(self._name or info.id), name.joined("-"))))
        tags = {"mlflow.runName": title[:250], "rollscope.group": encodable(name.group), **self._tags}
        tags[IDENTITY] = digest(repr((info.id, *name)))
        config = {**info.config, **settings}
        run = MlflowRun(self, self._client, self._experiment_id, tags, config, info.resume_step)
        self._opened.callback(lambda: run.close(self._ending))
        return run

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


@contextmanager
def _store_lock(uri: str) -> Iterator[None]:
    """Keep other jobs waiting, since each would set up a new local store, or an experiment in it, anew."""
    import filelock  # it is slow to import

    scheme, _, path, *_ = urlsplit(str(uri))
    with ExitStack() as held:
        if scheme in ("", "file", "sqlite"):
            store = Path(url2pathname(path.removeprefix("/") if scheme == "sqlite" else path)).absolute()
            with suppress(OSError, NotImplementedError):  # the folder takes no file, or no lock
                held.enter_context(filelock.FileLock(f"{store}.lock"))
        yield
