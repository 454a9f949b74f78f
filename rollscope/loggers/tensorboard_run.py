"""One TensorBoard run: an event file with one event a record.

The messages are tensorboardX's, but not the writer. That one hangs after a write error, leaves events queued
after `flush`, merges tags that differ in punctuation, and computes checksums in pure Python.
"""

import json
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from google.protobuf.message import Message
from tensorboardX import summary as summaries

from rollscope.atomic import replacing
from rollscope.core.logger import Outcome, RunInfo
from rollscope.core.records import Histogram, Record, Video
from rollscope.core.settings import flattened, plain
from rollscope.core.wording import encodable
from rollscope.loggers import markdown
from rollscope.loggers import tensorboard_overview as overview
from rollscope.loggers.event_files import Event, framed
from rollscope.loggers.files import AppendFile
from rollscope.loggers.glossary import FINAL_SCORE, description_of
from rollscope.loggers.names import (
    BOUND_NAMES,
    DIAGNOSIS_KEY,
    OWN_EVENTS,
    RANKING_NAME,
    SUMMARY_NAME,
    RunName,
    RunNames,
    alarm_texts,
)

_RESERVED_TAGS = ("custom_scalars__config__", "_hparams_/experiment", "_hparams_/session_start_info")
# The fast loader drops a number's metadata unless its `data_class` is set, a field that tensorboardX lacks.
_DATA_CLASS_SCALAR = b"\x20\x01"
_FILE_VERSION = "brain.Event:2"


class TensorBoardRun:
    def __init__(self, folder: Path, info: RunInfo, name: RunName) -> None:
        self._preamble = b"".join(map(framed, _opening_events(info, name)))
        self._tags = RunNames((*_RESERVED_TAGS, *overview.TAGS))
        self._member = name.member
        self._seen: set[str] = set()
        folder.mkdir(parents=True, exist_ok=True)
        # HParams gets a row for each setting. Given the seeds, it would show their mean for the IQM.
        if info.config and name.member in ("", SUMMARY_NAME):
            _replace_hyperparameters(folder, info.config)
        self._file = AppendFile(_next_file(folder))

    def write(self, record: Record) -> None:
        event = Event(wall_time=time.time(), step=record.step)
        add, tags, new = event.summary.value.add, self._tags, record.scalars.keys() - self._seen
        originals = (
            () if self._member in BOUND_NAMES else ((tags.scalars[key], key) for key in record.scalars)
        )
        for tag, key in (*originals, *overview.copies(record.scalars, self._member)):
            value = add(tag=tag, simple_value=record.scalars[key])
            if key in new:
                _describe(value.metadata, description_of(key))
        for key, histogram in record.histograms.items():
            _fill_histogram(add(tag=tags.histograms[key]).histo, histogram)
        for key, table in record.tables.items():
            _fill_text(add(), tags.tables[key], markdown.table(table))
        for key, media in record.media.items():
            if isinstance(media, str):
                _fill_text(add(), tags.texts[key], markdown.verbatim(media))
            else:
                add(tag=tags.videos[key], image=_image(media))
        for key, text in alarm_texts(record).items():
            _fill_text(add(), tags.alarms[key], markdown.escaped(text))
        if any(overview.copies(new, self._member)):  # a chart in the layout that has no values would be empty
            event.summary.MergeFrom(summaries.custom_scalars(overview.layout(self._seen | new, self._member)))
        self._append(event)
        self._seen |= new

    def write_diagnosis(self, text: str, step: int) -> None:
        event = Event(wall_time=time.time(), step=step)
        _fill_text(event.summary.value.add(), self._tags.summaries[DIAGNOSIS_KEY], markdown.verbatim(text))
        self._append(event)

    def write_outcome(self, outcome: Outcome) -> None:
        event = Event(wall_time=time.time(), step=outcome.step)
        if outcome.score is not None:
            score = event.summary.value.add(tag=overview.SCORE_TAG, simple_value=outcome.score)
            _describe(score.metadata, FINAL_SCORE)
        event.summary.value.add(tag=overview.OUTCOME_TAG, image=_image(overview.outcome_card(outcome)))
        self._append(event)

    def write_ranking(self, outcomes: Sequence[Outcome]) -> None:
        event = Event(wall_time=time.time(), step=outcomes[0].step)
        event.summary.value.add(tag=overview.RANKING_TAG, image=_image(overview.ranking_card(outcomes)))
        table = markdown.table(overview.ranking_table(outcomes))
        _fill_text(event.summary.value.add(), self._tags.summaries[RANKING_NAME], table)
        self._append(event)

    def flush(self) -> None:
        self._file.sync()

    def close(self) -> None:
        self._file.close()

    def _append(self, event: Message) -> None:
        self._file.append(self._preamble + framed(event))
        self._preamble = b""


def _next_file(folder: Path) -> Path:
    """Name a file that sorts last whatever the clock says, since TensorBoard reads files in that order."""
    found = (re.search(r"tfevents\.(\d+)", file.name) for file in folder.iterdir())
    stamp = max([int(time.time()), *(int(match[1]) + 1 for match in found if match)])
    return folder / f"events.out.tfevents.{stamp}{OWN_EVENTS}"


def _opening_events(info: RunInfo, name: RunName) -> Iterator[Message]:
    yield Event(wall_time=time.time(), file_version=_FILE_VERSION)
    # The Python loader voids all points from a START's step on, but only from the second START in a run.
    first_step = 0 if info.resume_step is None else info.resume_step + 1
    about = json.dumps(plain(vars(info) | name._asdict()))  # for `load_runs`
    yield Event(wall_time=time.time(), step=first_step, session_log={"status": "START", "msg": about})


def _replace_hyperparameters(folder: Path, config: Mapping[str, object]) -> None:
    """Rewrite them in a file that sorts first, since TensorBoard keeps the first that it reads of a run."""
    # An `experiment` would hide other runs' columns. Without one, TensorBoard infers them.
    _, session, _ = summaries.hparams(dict(_hyperparameters(config)), {})
    events = (
        Event(wall_time=time.time(), **part)
        for part in ({"file_version": _FILE_VERSION}, {"summary": session})
    )
    with replacing(folder / f"events.out.tfevents.0{OWN_EVENTS}", is_only_writer=True) as draft:
        draft.write_bytes(b"".join(map(framed, events)))


def _hyperparameters(config: Mapping[str, object]) -> Iterator[tuple[str, str | float]]:
    """Convert the settings to numbers, booleans and text, which are all that TensorBoard takes."""
    for key, value in flattened(plain(config), "/"):
        fits = isinstance(value, str | float) or (isinstance(value, int) and abs(value) <= 2**53)
        yield key, value if fits else json.dumps(value, ensure_ascii=False)


def _describe(metadata: Any, description: str) -> None:
    if description:
        metadata.plugin_data.plugin_name, metadata.summary_description = "scalars", description
        metadata.MergeFromString(_DATA_CLASS_SCALAR)


def _image(video: Video) -> dict[str, object]:
    return {"height": video.height, "width": video.width, "colorspace": 3, "encoded_image_string": video.gif}


def _fill_histogram(message: Any, histogram: Histogram) -> None:
    edges, counts = histogram.edges, histogram.counts
    # The Python loader drops empty outer bins and stretches the next ones to `min` and `max`.
    first, end = 0, len(counts)
    while first < end - 1 and not counts[first]:
        first += 1
    while first < end - 1 and not counts[end - 1]:
        end -= 1
    message.min, message.max, message.num = edges[first], edges[end], sum(counts)
    message.bucket_limit.extend(edges[first + 1 : end + 1])
    message.bucket.extend(counts[first:end])


def _fill_text(value: Any, tag: str, text: str) -> None:
    value.tag = tag
    value.metadata.plugin_data.plugin_name = "text"
    value.tensor.dtype = "DT_STRING"
    value.tensor.tensor_shape.SetInParent()
    value.tensor.string_val.append(encodable(text).encode())
