"""Read a folder of TensorBoard event files as a run."""

import html
from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import msgspec
import numpy as np
from tensorboardX.proto.types_pb2 import DT_DOUBLE, DT_FLOAT  # type: ignore[attr-defined]

from rollscope.core.errors import InputError
from rollscope.core.settings import flattened
from rollscope.loggers.event_files import HParams, read_events
from rollscope.loggers.jsonl import Opener, Start
from rollscope.loggers.tensorboard_overview import SECTIONS
from rollscope.loggers.trackers import OWN_EVENTS
from rollscope.runs import libraries
from rollscope.runs.run import NO_RECORD, Curve, Run, States, is_wanted, joined, seconds_of_training

_START = 1  # of SessionLog.SessionStatus
_FLOATS = {DT_FLOAT: "<f4", DT_DOUBLE: "<f8"}

Points = np.ndarray
"""A row for each point: its step, its value, its wall time and the number of its file."""


class _OwnStart(Start):
    group: str = ""
    member: str = ""


@dataclass
class _Folder:
    """What has been read of a folder's files, oldest first."""

    points: dict[str, Points] = field(default_factory=dict)
    texts: dict[str, tuple[int, str]] = field(default_factory=dict)
    hparams: dict[str, object] = field(default_factory=dict)
    starts: list[_OwnStart] = field(default_factory=list)
    states: list[States] = field(default_factory=list)
    has_restarted: bool = False

    def read(self, path: Path, number: int, opener: Opener) -> None:
        numbers: defaultdict[str, array[float]] = defaultdict(lambda: array("d"))
        with opener(path) as file:
            for event in read_events(file):
                step, time = event.step, event.wall_time
                if not (values := event.summary.value):
                    self._read_session_log(event, is_own=path.suffix == OWN_EVENTS)
                for value in values:
                    if (scalar := value.simple_value) or (scalar := self._scalar_in(value, step)) is not None:
                        numbers[value.tag].extend((step, scalar, time, number))
        self._add({tag: np.frombuffer(own).reshape(-1, 4) for tag, own in numbers.items()})

    def _read_session_log(self, event: Any, *, is_own: bool) -> None:
        """Note a start, or what our own logger says of the checks and the stages."""
        message = event.session_log.msg if is_own else ""
        if event.session_log.status == _START:
            self._void_points_from(event.step)
            self.texts = {tag: text for tag, text in self.texts.items() if text[0] < max(event.step, 1)}
            self.states = [each for each in self.states if each.step < event.step]
            if message:
                self.starts.append(msgspec.json.decode(message, type=_OwnStart))
        elif message:
            self.states.append(msgspec.json.decode(message, type=States))

    def _scalar_in(self, value: Any, step: int) -> float | None:
        """Return the number that a value holds, or else keep its text or its hyperparameters."""
        tensor = value.tensor
        if value.HasField("simple_value"):
            return value.simple_value
        if value.tag == "_hparams_/session_start_info":
            hparams = HParams.FromString(value.metadata.plugin_data.content).session_start_info.hparams
            self.hparams = {name: getattr(each, each.WhichOneof("kind")) for name, each in hparams.items()}
        elif tensor.string_val:
            self.texts.setdefault(value.tag, (step, tensor.string_val[0].decode(errors="replace")))
        elif tensor.dtype in _FLOATS and not tensor.tensor_shape.dim:  # as TensorFlow 2 writes a scalar
            packed = np.frombuffer(tensor.tensor_content, _FLOATS[tensor.dtype])
            return next(iter([*tensor.float_val, *tensor.double_val, *packed]), 0.0)
        return None

    def _add(self, new: dict[str, Points]) -> None:
        """Add a file's points. If it repeats the steps of a tag, it is a restart and replaces them."""
        repeated = [tag for tag in new if len(self.points.get(tag, ()))]
        for tag in repeated:
            self.points[tag] = self.points[tag][self.points[tag][:, 0] < new[tag][0, 0]]
        if repeated:
            self._void_points_from(int(max(new[tag][0, 0] for tag in repeated)))
            self.has_restarted |= not any(len(self.points[tag]) for tag in repeated)
        for tag, points in new.items():
            self.points[tag] = np.concatenate([self.points.get(tag, points[:0]), points])

    def _void_points_from(self, step: int) -> None:
        self.points = {tag: points[points[:, 0] < step] for tag, points in self.points.items()}


def runs_in_events(
    folders: Mapping[Path, Sequence[Path]],
    place: Path,
    source: str,
    wanted: Sequence[str] | None,
    opener: Opener,
    notes: list[str],
) -> Iterator[Run]:
    """Yield the run in the event files of each folder, all of which belong to the run at `place`."""
    for path, files in folders.items():
        folder = _Folder()
        for number, file in enumerate(files):
            try:
                folder.read(file, number, opener)
            except (OSError, ValueError) as error:
                raise InputError(f"Cannot read {file}: {getattr(error, 'strerror', error)}.") from None
        is_own = files[-1].suffix == OWN_EVENTS
        points = {tag: _rewound(own) for tag, own in folder.points.items() if len(own)}
        library = "" if is_own else libraries.library_of(points)
        if library == libraries.RSL_RL:
            points = libraries.in_env_steps(points)
        elif is_own:
            points = {tag: own for tag, own in points.items() if not tag.startswith(SECTIONS)}
        if not points:
            notes.append(NO_RECORD.format(files[0]))
            continue
        if folder.has_restarted:
            notes.append(f"{source} holds several starts from scratch, of which the last is taken.")

        curves = {
            tag: joined([_curve(own)]) if is_own else _averaged(_curve(own)) for tag, own in points.items()
        }
        settings = {name.replace("/", "."): libraries.parsed(value) for name, value in folder.hparams.items()}
        # Only a copy has the same values at the same instants.
        identity = str(min((own[0, 2], own[0, 1], tag) for tag, own in points.items()))
        run = Run(source, identity, settings, curves, _clock(points), library=library)
        if is_own:
            run = _as_described(run, folder, path.relative_to(place))
        else:
            run.settings |= libraries.settings_of(path, folder.texts, curves)
            run.curves |= libraries.under_our_keys(curves, library)
            run.total_steps = total if isinstance(total := settings.get("total_timesteps"), int) else None
        run.curves = {key: curve for key, curve in curves.items() if is_wanted(key, wanted)}
        yield run


def _as_described(run: Run, folder: _Folder, inner_path: Path) -> Run:
    """Add what our own files say of a run. In older ones, only the folders name its group and its seed."""
    inner = [part for part in inner_path.parts if part != "tensorboard"]
    group = next((unquote(name) for name in inner if "=" in name), "")
    member = next((name for name in inner if "=" not in name), "")
    starts = folder.starts or [_OwnStart(run.settings, None, run.id, None, group, member)]
    latest = starts[-1]
    users_own = inner[: max(len(inner) - bool(latest.group) - bool(latest.member), 0)]
    return replace(
        run,
        source="/".join([run.source, *users_own]),
        id=str(latest.id),
        settings=dict(flattened(latest.config, ".")),
        group=latest.group,
        member=int(latest.member.removeprefix("seed_")) if latest.member else None,
        resume_step=starts[0].resume_step,
        total_steps=latest.total_steps,
        alarms={
            tag.removeprefix("alarms/"): (step, html.unescape(text.replace("<br>", "\n")))
            for tag, (step, text) in folder.texts.items()
            if tag.startswith("alarms/")
        },
        states=folder.states,
    )


def _rewound(points: Points) -> Points:
    """Drop each point that is followed by one at an earlier step, as TensorBoard does."""
    return points[points[:, 0] <= np.minimum.accumulate(points[::-1, 0])[::-1]]


def _curve(points: Points) -> Curve:
    return Curve(points[:, 0].astype(np.int64), points[:, 1])


def _averaged(curve: Curve) -> Curve:
    """Average the values of one step, such as the returns of episodes that end together."""
    steps, places, counts = np.unique(curve.steps, return_inverse=True, return_counts=True)
    return Curve(steps, np.bincount(places, curve.values / counts[places]))


def _clock(points: dict[str, Points]) -> Curve:
    densest = max(points.values(), key=len)
    seconds = seconds_of_training(densest[:, 2], densest[:, 3])
    steps = np.unique(np.concatenate([own[:, 0] for own in points.values()]))
    return Curve(steps.astype(np.int64), np.interp(steps, densest[:, 0], seconds))
