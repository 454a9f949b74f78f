"""Read runs back as the trackers store them. Each series is a list of `(env step, value)`."""

import html
import json
import re
import struct
from collections import defaultdict
from dataclasses import dataclass, field
from html.parser import HTMLParser
from pathlib import Path

from rollscope.core.records import Histogram, Table


def _series():
    return defaultdict(list)


@dataclass
class Run:
    scalars: dict = field(default_factory=_series)
    histograms: dict = field(default_factory=_series)  # of Histogram
    texts: dict = field(default_factory=_series)  # as a reader sees them; alarms are under alarms/<name>
    tables: dict = field(default_factory=_series)  # of Table; TensorBoard's cells are all text
    videos: dict = field(default_factory=_series)  # of GIF bytes
    config: dict = field(default_factory=dict)

    def steps(self, key):
        return [step for step, _ in self.scalars[key]]

    def values(self, key):
        return [value for _, value in self.scalars[key]]

    def _sealed(self):
        """With plain dicts, a missing key raises instead of reading as an empty series."""
        for kind in ("scalars", "histograms", "texts", "tables", "videos"):
            setattr(self, kind, dict(getattr(self, kind)))
        return self


@dataclass
class TensorBoardRun(Run):
    html_tags: set = field(default_factory=set)  # every element in the rendered text
    layout: object = None
    overview: dict = field(default_factory=_series)  # the copies on the first screen
    descriptions: dict = field(default_factory=dict)


@dataclass
class WandbRun(Run):
    id: str = ""
    name: str = ""
    group: str = ""
    project: str = ""
    rows: list = field(default_factory=list)
    alerts: list = field(default_factory=list)  # of (title, text)
    summary: dict = field(default_factory=dict)  # what was set there directly
    x_axes: dict = field(default_factory=dict)
    hidden: set = field(default_factory=set)
    exit_code: int | None = None


def read_tensorboard(folder):
    """The run whose event files are directly in `folder`, through the server's Python loader."""
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    from tensorboard.plugin_util import markdown_to_safe_html
    from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
    from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data
    from tensorboard.util.tensor_util import make_ndarray

    from rollscope.loggers.tensorboard_overview import SECTIONS

    events = EventAccumulator(str(folder), size_guidance={"tensors": 0})
    events.Reload()
    run = TensorBoardRun()
    for tag in events.Tags()["tensors"]:
        plugin = events.SummaryMetadata(tag).plugin_data
        if plugin.plugin_name == "hparams":
            session = parse_session_start_info_plugin_data(plugin.content)
            hparams = session.hparams
            run.config = {key: getattr(value, value.WhichOneof("kind")) for key, value in hparams.items()}
            continue
        run.descriptions[tag] = events.SummaryMetadata(tag).summary_description
        for event in events.Tensors(tag):
            array = make_ndarray(event.tensor_proto)
            match plugin.plugin_name:
                case _ if tag.startswith(SECTIONS):
                    run.overview[tag].append((event.step, array.ravel()[-1]))
                case "scalars":
                    run.scalars[tag].append((event.step, array.item()))
                case "histograms":
                    lefts, rights, counts = array.T.tolist()
                    histogram = Histogram((lefts[0], *rights), tuple(map(int, counts)))
                    run.histograms[tag].append((event.step, histogram))
                case "images":
                    run.videos[tag].append((event.step, array[2]))
                case "custom_scalars":
                    run.layout = Layout.FromString(array.item())
                case "text":
                    page = _Page(markdown_to_safe_html(array.item()))
                    run.html_tags |= page.tags
                    if page.rows:
                        columns, *rows = map(tuple, page.rows)
                        run.tables[tag].append((event.step, Table(columns, tuple(rows), page.text.strip())))
                    else:
                        run.texts[tag].append((event.step, page.text.removesuffix("\n")))
    return run._sealed()


def mlflow_uri(folder):
    return f"sqlite:///{folder}/mlflow.db"


def read_mlflow_runs(uri, experiment):
    """Every run by name, with its keys as MLflow has them."""
    from mlflow import MlflowClient

    client, runs = MlflowClient(uri), {}
    for stored in client.search_runs([client.get_experiment_by_name(experiment).experiment_id]):
        assert stored.info.run_name not in runs
        run = runs[stored.info.run_name] = Run(config=stored.data.params)
        run.status = stored.info.status
        for key in stored.data.metrics:
            history = client.get_metric_history(stored.info.run_id, key)
            run.scalars[key] = sorted((point.step, point.value) for point in history)
        root = Path(stored.info.artifact_uri.removeprefix("file://"))
        for file in sorted(file for file in root.glob("*/**/*") if file.is_file()):
            kind, *parts, _ = file.relative_to(root).parts
            key, step, data = "/".join(parts), int(file.stem.partition("-")[0]), file.read_bytes()
            if kind == "histograms":
                for key, each in json.loads(data).items():
                    run.histograms[key].append((step, Histogram(tuple(each["edges"]), tuple(each["counts"]))))
            elif kind == "tables":
                table = json.loads(data)
                run.tables[key].append(
                    (step, Table(tuple(table["columns"]), tuple(map(tuple, table["data"]))))
                )
            elif file.suffix == ".gif":
                run.videos[key].append((step, data))
            else:
                run.texts[key].append((step, data.decode()))
    return {name: run._sealed() for name, run in runs.items()}


def read_wandb(folder):
    """The one wandb run anywhere under `folder`. The parts of a resumed run are joined."""
    (run,) = read_wandb_runs(folder).values()
    return run


def read_wandb_runs(folder):
    """Every wandb run under `folder`, by id."""
    runs = defaultdict(WandbRun)
    for file in sorted(Path(folder).rglob("*run-*/run-*.wandb"), key=lambda file: file.stat().st_mtime_ns):
        if file.parent.is_symlink():
            continue
        run = runs[file.stem.removeprefix("run-")]
        for record in _wandb_records(file):
            match record.WhichOneof("record_type"):
                case "run":
                    run.id, run.project = record.run.run_id, record.run.project
                    run.name, run.group = record.run.display_name, record.run.run_group
                    run.config |= _wandb_items(record.run.config.update)
                case "config":
                    run.config |= _wandb_items(record.config.update)
                case "summary":
                    run.summary |= _wandb_items(record.summary.update)
                case "metric":
                    run.x_axes[record.metric.name or record.metric.glob_name] = record.metric.step_metric
                    run.hidden |= {record.metric.name} if record.metric.options.hidden else set()
                case "alert":
                    run.alerts.append((record.alert.title, record.alert.text))
                case "exit":
                    run.exit_code = record.exit.exit_code
                case "history":
                    _add_wandb_row(run, _wandb_items(record.history.item), file.parent / "files")
        run.config.pop("_wandb", None)
    return {run_id: run._sealed() for run_id, run in runs.items()}


def _add_wandb_row(run, row, files):
    run.rows.append(row)
    step = row.get("env_step")
    for key, value in row.items():
        if key in ("env_step", "_step", "_timestamp", "_runtime"):
            continue
        match value:
            case {"_type": "histogram", "bins": edges, "values": counts}:
                run.histograms[key].append((step, Histogram(tuple(edges), tuple(counts))))
            case {"_type": "video-file", "path": path}:
                run.videos[key].append((step, (files / path).read_bytes()))
            case {"_type": "html-file", "path": path}:
                text = re.sub("<[^>]*>", "", (files / path).read_text(encoding="utf-8"))
                run.texts[key].append((step, html.unescape(text)))
            case {"_type": "table-file", "path": path}:
                table = json.loads((files / path).read_bytes())
                run.tables[key].append(
                    (step, Table(tuple(table["columns"]), tuple(map(tuple, table["data"]))))
                )
            case _:
                run.scalars[key].append((step, value))


def _wandb_items(items):
    nested = {}
    for item in items:
        *parents, leaf = item.nested_key or [item.key]
        level = nested
        for parent in parents:
            level = level.setdefault(parent, {})
        level[leaf] = json.loads(item.value_json)
    return nested


def _wandb_records(file):
    """wandb has no reader in Python. The file is a LevelDB log: chunks of records in 32 KiB blocks."""
    from wandb.proto.wandb_internal_pb2 import Record

    block, header, whole, last = 32768, 7, 1, 4
    data, position, chunks = file.read_bytes(), header, b""
    while True:
        if -position % block < header:
            position += -position % block
        if position + header > len(data):
            return
        _, length, kind = struct.unpack_from("<IHB", data, position)
        position += header + length
        if position > len(data):
            return
        chunks += data[position - length : position]
        if kind in (whole, last):
            yield Record.FromString(chunks)
            chunks = b""


class _Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.rows, self.text, self._in_cell = set(), [], "", False
        self.feed(source)
        self.close()

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        if tag == "tr":
            self.rows.append([])
        elif tag in ("td", "th"):
            self.rows[-1].append("")
            self._in_cell = True
        elif tag == "br":
            self.handle_data("\n")

    def handle_endtag(self, tag):
        self._in_cell &= tag not in ("td", "th")

    def handle_data(self, data):
        if self._in_cell:
            self.rows[-1][-1] += data
        else:
            self.text += data
