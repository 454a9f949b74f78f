"""One TensorBoard run: an event file with one event a record.

The messages are tensorboardX's, but not the writer. That one hangs after a write error, leaves events queued
after `flush`, merges tags that differ in punctuation, and computes checksums in pure Python.
"""

import json
import re
import struct
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import google_crc32c
from google.protobuf.message import Message
from tensorboardX import summary as summaries
from tensorboardX.proto import event_pb2

from rollscope.core.logger import RunInfo
from rollscope.core.records import Histogram, Record
from rollscope.loggers import markdown
from rollscope.loggers.config import plain
from rollscope.loggers.files import AppendFile
from rollscope.loggers.names import DIAGNOSIS_KEY, HEADLINES, RunNames, alarm_texts, encodable

_RESERVED_TAGS = ("custom_scalars__config__", "_hparams_/experiment", "_hparams_/session_start_info")

Event: Any = event_pb2.Event  # type: ignore[attr-defined]


class TensorBoardRun:
    def __init__(self, folder: Path, info: RunInfo, *, has_intervals: bool) -> None:
        self._preamble = b"".join(map(_framed, _opening_events(info, has_intervals)))
        self._tags = RunNames(_RESERVED_TAGS)
        folder.mkdir(parents=True, exist_ok=True)
        self._file = AppendFile(_next_file(folder))

    def write(self, record: Record) -> None:
        event = Event(wall_time=time.time(), step=record.step)
        add, tags = event.summary.value.add, self._tags
        for key, value in record.scalars.items():
            add(tag=tags.scalars[key], simple_value=value)
        for key, histogram in record.histograms.items():
            _fill_histogram(add(tag=tags.histograms[key]).histo, histogram)
        for key, table in record.tables.items():
            _fill_text(add(), tags.tables[key], markdown.table(table))
        for key, media in record.media.items():
            if isinstance(media, str):
                _fill_text(add(), tags.texts[key], markdown.verbatim(media))
            else:
                image = {"height": media.height, "width": media.width, "encoded_image_string": media.gif}
                add(tag=tags.videos[key], image={**image, "colorspace": 3})
        for key, text in alarm_texts(record).items():
            _fill_text(add(), tags.alarms[key], markdown.escaped(text))
        self._append(event)

    def write_diagnosis(self, text: str, step: int) -> None:
        event = Event(wall_time=time.time(), step=step)
        _fill_text(event.summary.value.add(), self._tags.summaries[DIAGNOSIS_KEY], markdown.verbatim(text))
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


def _opening_events(info: RunInfo, has_intervals: bool) -> Iterator[Message]:
    now = time.time()
    yield Event(wall_time=now, file_version="brain.Event:2")
    # The Python loader voids all points from a START's step on, but only from the second START in a run.
    first_step = 0 if info.resume_step is None else info.resume_step + 1
    yield Event(wall_time=now, step=first_step, session_log={"status": "START"})
    yield Event(wall_time=now, summary=summaries.custom_scalars(_layout(has_intervals)))
    if info.config:
        # One run's `experiment` would hide the other runs' columns. Without it, TensorBoard infers them.
        _, session_start, _ = summaries.hparams(dict(_flattened(plain(info.config))), {})
        yield Event(wall_time=now, summary=session_start)


def _layout(has_intervals: bool) -> dict[str, dict[str, list[Sequence[str]]]]:
    layout = {"Overview": {label: ["Multiline", [f"^{key}$"]] for key, label in HEADLINES.items()}}
    if has_intervals:
        layout["IQM over seeds"] = {
            label: ["Margin", [key, f"{key}/ci_low", f"{key}/ci_high"]] for key, label in HEADLINES.items()
        }
    return layout


def _flattened(config: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, str | float]]:
    """A hyperparameter in TensorBoard is a number, a boolean or text."""
    for key, value in config.items():
        if isinstance(value, Mapping) and value:
            yield from _flattened(value, f"{prefix}{key}/")
        elif isinstance(value, str | float) or (isinstance(value, int) and abs(value) <= 2**53):
            yield prefix + key, value
        else:
            yield prefix + key, json.dumps(value, ensure_ascii=False)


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
