"""The framing of TensorBoard's event files: each event is a protobuf message in a TFRecord.

TensorBoard's own reader and tensorboardX's writer compute the checksums in pure Python, which takes most of
their time. Here protobuf and google-crc32c do the work.
"""

import struct
from collections.abc import Iterator
from typing import Any, BinaryIO

import google_crc32c
from google.protobuf.message import DecodeError, Message
from tensorboardX.proto import event_pb2, plugin_hparams_pb2, summary_pb2

Event: Any = event_pb2.Event  # type: ignore[attr-defined]
HParams: Any = plugin_hparams_pb2.HParamsPluginData  # type: ignore[attr-defined]
Metadata: Any = summary_pb2.SummaryMetadata  # type: ignore[attr-defined]

_HEADER, _CHECKSUM = struct.Struct("<QI"), struct.Struct("<I")


def framed(event: Message) -> bytes:
    """Return the event as a record of the file."""
    data = event.SerializeToString()
    header = _HEADER.pack(len(data), _checksum(len(data).to_bytes(8, "little")))
    return header + data + _CHECKSUM.pack(_checksum(data))


def read_events(file: BinaryIO) -> Iterator[Any]:
    """Yield each event. A last record that a crash cut off is skipped, and other damage is a ValueError."""
    offset, sound_headers = 0, set()
    while len(header := file.read(_HEADER.size)) == _HEADER.size:
        size, checksum = _HEADER.unpack(header)
        if header not in sound_headers and checksum != _checksum(header[:8]):
            break
        sound_headers.add(header)
        data = file.read(size)
        if file.read(_CHECKSUM.size) != _CHECKSUM.pack(_checksum(data)):
            break
        try:
            yield Event.FromString(data)
        except DecodeError:
            raise ValueError(f"the record at byte {offset:,} is no event") from None
        offset += _HEADER.size + size + _CHECKSUM.size
    if file.read().strip(b"\0"):  # a power cut can leave zeros at the end
        raise ValueError(f"the record at byte {offset:,} is damaged")


def _checksum(data: bytes) -> int:
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
