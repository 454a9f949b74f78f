"""One TensorBoard run: an event file with one event a record.

The messages are tensorboardX's, but not the writer. That one hangs after a write error, leaves events queued
after `flush`, merges tags that differ in punctuation, and computes checksums in pure Python.
"""

import json
import re
import time
from collections.abc import Mapping, Sequence
from itertools import compress, count
from pathlib import Path

from google.protobuf.message import Message
from tensorboardX import summary as summaries

from rollscope.atomic import replacing
from rollscope.core.logger import Outcome, RunInfo
from rollscope.core.records import Cell, Histogram, Record, Table, Video
from rollscope.core.settings import flattened, plain
from rollscope.core.wording import encodable
from rollscope.loggers import tensorboard_overview as overview
from rollscope.loggers import trackers
from rollscope.loggers.event_files import Event, Metadata, framed
from rollscope.loggers.files import AppendFile
from rollscope.loggers.glossary import FINAL_SCORE, description_of

_RESERVED_TAGS = ("custom_scalars__config__", "_hparams_/experiment", "_hparams_/session_start_info")
# The fast loader drops a number's metadata unless its `data_class` is set, a field that tensorboardX lacks.
_DATA_CLASS_SCALAR = b"\x20\x01"
_FILE_VERSION = "brain.Event:2"
# Character references pass through Markdown untouched, where backslashes cover only some of its syntax.
_REFERENCES = {ord(char): f"&#{ord(char)};" for char in "\\`*_[]()<>#+-.!|&~="} | {ord("\n"): "<br>"}

_Value = dict[str, object]
"""The fields of one `Summary.Value` message."""


class TensorBoardRun:
    def __init__(self, folder: Path, info: RunInfo, name: trackers.RunName) -> None:
        # The Python loader voids all points from a START's step on, but only from the second START in a run.
        first_step = 0 if info.resume_step is None else info.resume_step + 1
        about = json.dumps(plain(vars(info) | name._asdict()))  # for `load_runs`
        self._pending = _event(file_version=_FILE_VERSION)
        self._pending += _event(step=first_step, session_log={"status": "START", "msg": about})
        self._tags = trackers.SeriesNames((*_RESERVED_TAGS, *overview.TAGS))
        self._member = name.member
        self._seen: set[str] = set()
        folder.mkdir(parents=True, exist_ok=True)
        # HParams gets a row for each setting. Given the seeds, it would show their mean for the IQM.
        if info.config and name.member in ("", trackers.SUMMARY_NAME):
            _replace_hyperparameters(folder, info.config)
        self._file = AppendFile(_next_file(folder))

    def write(self, record: Record) -> None:
        tags, scalars, new = self._tags, record.scalars, record.scalars.keys() - self._seen
        is_bound = self._member in trackers.BOUND_NAMES
        series = [] if is_bound else [(tags["scalar", key], key) for key in scalars]
        series += overview.copies(scalars, self._member)
        values: list[_Value] = [{"tag": tag, "simple_value": scalars[key]} for tag, key in series]
        for value, (_, key) in zip(values, series, strict=True) if new else ():
            if key in new and (description := description_of(key)):
                value["metadata"] = _described(description)
        for key, histogram in record.histograms.items():
            values.append(_histogram(tags["histogram", key], histogram))
        for key, table in record.tables.items():
            values.append(_text(tags["table", key], _grid(table)))
        for key, media in record.media.items():
            if isinstance(media, str):
                values.append(_text(tags["text", key], _verbatim(media)))
            else:
                values.append(_image(tags["video", key], media))
        for key, text in trackers.alarm_texts(record).items():
            values.append(_text(tags["alarm", key], _escaped(text)))
        if any(overview.copies(new, self._member)):  # a chart in the layout that has no values would be empty
            values += summaries.custom_scalars(overview.layout(self._seen | new, self._member)).value
        if record.checks or record.stages:  # for `diagnose`; TensorBoard shows no session log
            states = json.dumps(
                plain({"step": record.step, "checks": record.checks, "stages": record.stages})
            )
            self._pending += _event(step=record.step, session_log={"msg": states})
        self._append(record.step, *values)
        self._seen |= new

    def write_diagnosis(self, text: str, step: int) -> None:
        self._append(step, _text(self._tags["summary", trackers.DIAGNOSIS_KEY], _verbatim(text)))

    def write_outcome(self, outcome: Outcome) -> None:
        if outcome.score is not None:
            score = {
                "tag": overview.SCORE_TAG,
                "simple_value": outcome.score,
                "metadata": _described(FINAL_SCORE),
            }
            self._append(outcome.step, score)
        self._append(outcome.step, _image(overview.OUTCOME_TAG, overview.outcome_card(outcome)))

    def write_ranking(self, outcomes: Sequence[Outcome]) -> None:
        table = _text(self._tags["summary", trackers.RANKING_NAME], _grid(overview.ranking_table(outcomes)))
        self._append(outcomes[0].step, _image(overview.RANKING_TAG, overview.ranking_card(outcomes)), table)

    def flush(self) -> None:
        self._file.sync()

    def close(self) -> None:
        self._file.close()

    def _append(self, step: int, *values: _Value) -> None:
        """Write the values after any pending events. If that fails, those events wait for the next write."""
        self._file.append(self._pending + _event(step=step, summary={"value": values}))
        self._pending = b""


def _event(**fields: object) -> bytes:
    return framed(Event(wall_time=time.time(), **fields))


def _next_file(folder: Path) -> Path:
    """Name a file that sorts last whatever the clock says, since TensorBoard reads files in that order."""
    found = (re.search(r"tfevents\.(\d+)", file.name) for file in folder.iterdir())
    stamp = max([int(time.time()), *(int(match[1]) + 1 for match in found if match)])
    return folder / f"events.out.tfevents.{stamp}{trackers.OWN_EVENTS}"


def _replace_hyperparameters(folder: Path, config: Mapping[str, object]) -> None:
    """Write the config to a file that sorts first, since TensorBoard keeps a run's first hyperparameters."""
    hparams = {}
    for key, value in flattened(plain(config), "/"):  # TensorBoard takes only floats, booleans and text
        fits = isinstance(value, str | float) or (isinstance(value, int) and abs(value) <= 2**53)
        hparams[key] = value if fits else json.dumps(value, ensure_ascii=False)
    # An `experiment` would hide other runs' columns. Without one, TensorBoard infers them.
    _, session, _ = summaries.hparams(hparams, {})
    with replacing(folder / f"events.out.tfevents.0{trackers.OWN_EVENTS}", is_only_writer=True) as draft:
        draft.write_bytes(_event(file_version=_FILE_VERSION) + _event(summary=session))


def _described(description: str) -> Message:
    metadata = Metadata(plugin_data={"plugin_name": "scalars"}, summary_description=description)
    metadata.MergeFromString(_DATA_CLASS_SCALAR)
    return metadata


def _histogram(tag: str, histogram: Histogram) -> _Value:
    edges, counts = histogram.edges, histogram.counts
    # The Python loader drops empty outer bins and stretches the next ones to `min` and `max`.
    first = next(compress(count(), counts), len(counts) - 1)
    end = len(counts) - next(compress(count(), reversed(counts)), 0)
    bins = {"bucket_limit": edges[first + 1 : end + 1], "bucket": counts[first:end]}
    return {"tag": tag, "histo": {"min": edges[first], "max": edges[end], "num": sum(counts), **bins}}


def _image(tag: str, video: Video) -> _Value:
    size = {"height": video.height, "width": video.width}
    return {"tag": tag, "image": {**size, "colorspace": 3, "encoded_image_string": video.gif}}


def _text(tag: str, markdown: str) -> _Value:
    tensor = {"dtype": "DT_STRING", "tensor_shape": {}, "string_val": [encodable(markdown).encode()]}
    return {"tag": tag, "metadata": {"plugin_data": {"plugin_name": "text"}}, "tensor": tensor}


def _escaped(cell: Cell) -> str:
    """Write Markdown that wraps, and shows as the text it was given: no emphasis, links, images or tags."""
    if cell is None or isinstance(cell, float):
        return "" if cell is None else f"{cell:.6g}"
    return "\n".join(str(cell).strip().splitlines()).translate(_REFERENCES)


def _verbatim(text: str) -> str:
    """Write a Markdown block that keeps its spaces and line breaks."""
    fence = "`" + max(["``", *re.findall("`+", text)], key=len)
    return f"{fence}\n{text}\n{fence}"


def _grid(table: Table) -> str:
    rows = [
        map(_escaped, table.columns),
        ["---"] * len(table.columns),
        *(map(_escaped, row) for row in table.rows),
    ]
    lines = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([*lines, "", _escaped(table.note)]).rstrip()
