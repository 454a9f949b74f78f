"""Rows of numbers handed straight to wandb's helper process.

`run.log` inspects and encodes each value by itself, holding the GIL for over a millisecond a report. This
builds the same message in bulk. It rests on wandb's internals, so it is used only with the releases tested.
"""

import math
import time
from typing import Any

import msgspec
import wandb
from wandb.proto import wandb_internal_pb2

_TESTED_RELEASES = ("0.32.",)


def can_publish(client: Any) -> bool:
    return (
        wandb.__version__.startswith(_TESTED_RELEASES)
        and client.settings.mode in ("online", "offline")
        and not client.settings.x_history_value_encoding_typed
    )


def publish(client: Any, numbers: dict[str, Any], histograms: dict[str, Any]) -> bool:
    """Log one row. Returns False, with nothing logged, for values that need `run.log`."""
    values = [*numbers.values(), time.time()]
    if not math.isfinite(sum(values)):  # msgspec would write null
        return False
    try:
        encoded = msgspec.json.encode(values)[1:-1].split(b",")
        encoded += map(msgspec.json.encode, histograms.values())
    except TypeError:  # NumPy numbers
        return False
    request = wandb_internal_pb2.PartialHistoryRequest()  # type: ignore[attr-defined]
    add = request.item.add
    for key, value_json in zip((*numbers, "_timestamp", *histograms), encoded, strict=True):
        add(key=key, value_json=value_json)
    client._interface._publish_partial_history(request)
    return True
