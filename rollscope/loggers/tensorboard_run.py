"""One TensorBoard run: an event file with one event a record.

The messages are tensorboardX's, but not the writer. That one hangs after a write error, leaves events queued
after `flush`, merges tags that differ in punctuation, and computes checksums in pure Python.
"""

import json
import re
import struct
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import google_crc32c
from google.protobuf.message import Message
from tensorboardX import summary as summaries
from tensorboardX.proto import event_pb2, plugin_hparams_pb2

from rollscope.core.logger import RunInfo
from rollscope.core.records import Histogram, Record, Video
from rollscope.core.settings import flattened, plain
from rollscope.core.wording import encodable
from rollscope.loggers import markdown
from rollscope.loggers.files import AppendFile
from rollscope.loggers.glossary import description_of
from rollscope.loggers.names import DIAGNOSIS_KEY, SUMMARY_NAME, RunName, RunNames, alarm_texts
from rollscope.loggers.tensorboard_overview import COPIES, VERDICT_TAG, layout, verdict_picture

_RESERVED_TAGS = ("custom_scalars__config__", "_hparams_/experiment", "_hparams_/session_start_info")
# The fast loader drops a number's metadata unless its `data_class` is set, a field that tensorboardX lacks.
_DATA_CLASS_SCALAR = b"\x20\x01"
_ORIGINALS = {tag: key for key, tag in COPIES.items()}

Event: Any = event_pb2.Event  # type: ignore[attr-defined]
HParams: Any = plugin_hparams_pb2.HParamsPluginData  # type: ignore[attr-defined]


class TensorBoardRun:
    def __init__(self, folder: Path, info: RunInfo, name: RunName) -> None:
        self._preamble = b"".join(map(_framed, _opening_events(info, name)))
        self._tags = RunNames((*_RESERVED_TAGS, *COPIES.values(), VERDICT_TAG))
        self._described: set[str] = set()
        folder.mkdir(parents=True, exist_ok=True)
        self._file = AppendFile(_next_file(folder))

    def write(self, record: Record) -> None:
        event = Event(wall_time=time.time(), step=record.step)
        add, tags = event.summary.value.add, self._tags
        for key, value in record.scalars.items():
            add(tag=tags.scalars[key], simple_value=value)
        for key, tag in COPIES.items():
            if key in record.scalars:
                add(tag=tag, simple_value=record.scalars[key])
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
        new = record.scalars.keys() - self._described
        for value in event.summary.value if new else ():
            if (key := _ORIGINALS.get(value.tag, value.tag)) in new and value.HasField("simple_value"):
                _describe(value.metadata, key)
        self._append(event)
        self._described |= new

    def write_diagnosis(self, text: str, step: int) -> None:
        event = Event(wall_time=time.time(), step=step)
        _fill_text(event.summary.value.add(), self._tags.summaries[DIAGNOSIS_KEY], markdown.verbatim(text))
        event.summary.value.add(tag=VERDICT_TAG, image=_image(verdict_picture(text)))
        self._append(event)

    def close(self) -> None:
        self._file.close()

    def _append(self, event: Message) -> None:
        self._file.append(self._preamble + _framed(event))
        self._preamble = b""


def _next_file(folder: Path) -> Path:
    """TensorBoard reads files in the order of their names, so this one sorts last whatever the clock says."""
    found = (re.search(r"tfevents\.(\d+)", file.name) for file in folder.iterdir())
    stamp = max([int(time.time()), *(int(match[1]) + 1 for match in found if match)])
    return folder / f"events.out.tfevents.{stamp}.rollscope"


def _opening_events(info: RunInfo, name: RunName) -> Iterator[Message]:
    now = time.time()
    yield Event(wall_time=now, file_version="brain.Event:2")
    # The Python loader voids all points from a START's step on, but only from the second START in a run.
    first_step = 0 if info.resume_step is None else info.resume_step + 1
    yield Event(wall_time=now, step=first_step, session_log={"status": "START"})
    yield Event(wall_time=now, summary=summaries.custom_scalars(layout(has_seeds=bool(name.member))))
    if info.config and name.member != SUMMARY_NAME:  # HParams averages a group's seeds by itself
        yield Event(wall_time=now, summary=_session(info, name))


def _session(info: RunInfo, name: RunName) -> Message:
    """It has no `experiment`, which would hide other runs' columns. TensorBoard then infers them."""
    _, session, _ = summaries.hparams(dict(_hyperparameters(info.config)), {})
    if name.member:
        plugin = session.value[0].metadata.plugin_data
        content = HParams.FromString(plugin.content)
        content.session_start_info.group_name = encodable(f"{name.group} {info.id}".strip())
        plugin.content = content.SerializeToString()
    return session


def _hyperparameters(config: Mapping[str, object]) -> Iterator[tuple[str, str | float]]:
    """In TensorBoard, each is a number, a boolean or text."""
    for key, value in flattened(plain(config), "/"):
        fits = isinstance(value, str | float) or (isinstance(value, int) and abs(value) <= 2**53)
        yield key, value if fits else json.dumps(value, ensure_ascii=False)


def _describe(metadata: Any, key: str) -> None:
    if description := description_of(key):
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


def _framed(event: Message) -> bytes:
    """The event in TFRecord framing."""
    data = event.SerializeToString()
    length = struct.pack("<Q", len(data))
    return b"".join((length, _checksum(length), data, _checksum(data)))


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
