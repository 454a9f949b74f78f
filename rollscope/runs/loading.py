"""Find the runs in folders and read them, so that each counts once."""

import difflib
import io
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from rollscope.core.errors import InputError
from rollscope.core.progress import task_display
from rollscope.loggers.jsonl import Opener
from rollscope.loggers.trackers import OWN_EVENTS, SUMMARY_MEMBERS
from rollscope.runs.jsonl import runs_in_jsonl
from rollscope.runs.run import NO_RECORD, Curve, Run, is_wanted, joined

JSONL = "metrics.jsonl"


@dataclass
class RunFiles:
    """The files of the run at one `place`. Its event files are listed by folder, as each seed has one."""

    place: Path
    jsonl: Path | None = None
    events: dict[Path, list[Path]] = field(default_factory=dict)

    def __iter__(self) -> Iterator[Path]:
        return filter(None, [self.jsonl, *(file for files in self.events.values() for file in files)])


def load(
    paths: Iterable[str | os.PathLike[str]], keys: Sequence[str] | None = None, *, needs_times: bool = False
) -> tuple[list[Run], list[str]]:
    """Return the runs in or under the paths, and notes on what was left out.

    Args:
        keys: Those to keep. They may be glob patterns.
        needs_times: Take a run's event files in place of a `metrics.jsonl` that has no times.
    """
    runs: list[Run] = []
    notes: list[str] = []
    found = files_under(paths, notes)
    shared = Path(os.path.commonpath([files.place for files in found]))
    root = shared.parent if any(files.place == shared for files in found) else shared
    with progress(found) as opener:
        # Of two copies the first stays, and event files round the values.
        for files in sorted(found, key=lambda files: files.jsonl is None):
            name = files.place.relative_to(root).as_posix()
            own = list(runs_in_jsonl(files.jsonl, name, keys, opener)) if files.jsonl else []
            if files.jsonl and not own:
                notes.append(NO_RECORD.format(files.jsonl))
            if files.events and (not own or (needs_times and np.isnan(own[0].clock.values).any())):
                from rollscope.runs.events import runs_in_events  # protobuf is slow to import

                in_events = list(runs_in_events(files.events, files.place, name, keys, opener, notes))
                if own and in_events:
                    notes.append(f"{name} has no times in its {JSONL}, so its event files are read.")
                own = in_events or own
            runs += own
    if not runs:
        raise InputError(notes[-1])
    return _deduplicated(runs, notes), list(dict.fromkeys(notes))


def check_keys(runs: Sequence[Run], keys: Sequence[str], paths: Iterable[str | os.PathLike[str]]) -> None:
    """Refuse a key or a pattern that no run has, and offer the nearest among all that the paths hold."""
    for wanted in keys:
        if not any(is_wanted(key, [wanted]) for run in runs for key in run.curves):
            known = {key for run in load(paths)[0] for key in run.curves}
            raise InputError(f"No run has the key {wanted!r}. {nearest(wanted, known)}")


def nearest(wanted: str, known: Iterable[str]) -> str:
    """Write a sentence with the names that may have been meant."""
    names = sorted(known, key=lambda name: (not name.endswith("/mean"), len(name), name))
    holding = [name for name in names if wanted.lower() in name.lower()]
    near = dict.fromkeys([*holding[:5], *difflib.get_close_matches(wanted, names, 5, 0.5)]) or names[:8]
    return f"The nearest are: {', '.join(near)}." if near else "There is none."


def files_under(paths: Iterable[str | os.PathLike[str]], notes: list[str]) -> list[RunFiles]:
    """Return each file that is named, and those of every run at any depth in a folder, links included."""
    files: dict[str, Path] = {}
    for path in (Path(os.path.abspath(Path(path).expanduser())) for path in paths):  # noqa: PTH100
        # Unlike pathlib's, this test does not raise for a folder that is closed to us.
        found = sorted(_walk(path, notes)) if os.path.isdir(path) else [path]  # noqa: PTH112
        if not found:
            raise InputError(f"{path} holds no run, as there is no {JSONL} and no event file in or under it.")
        for file in found:
            files.setdefault(os.path.realpath(file), file)
    if not files:
        raise InputError("Name at least one run, or a folder of runs.")
    runs: dict[Path, RunFiles] = {}
    events = defaultdict(list)
    for file in files.values():
        if "tfevents" not in file.name:
            place = file.parent if file.name == JSONL else file
            runs[place] = RunFiles(place, file)
        elif not (file.suffix == OWN_EVENTS and file.parent.name in SUMMARY_MEMBERS):
            events[file.parent].append(file)
    for folder, own in events.items():
        place = _place_of(folder) if own[-1].suffix == OWN_EVENTS else folder
        runs.setdefault(place, RunFiles(place)).events[folder] = own
    if not runs:
        raise InputError(f"{path} holds only a summary over seeds. Name the folder that has the seeds too.")
    return list(runs.values())


def _walk(top: Path, notes: list[str]) -> Iterator[Path]:
    def note(error: OSError) -> None:
        notes.append(f"Cannot read {error.filename}: {error.strerror}.")

    seen = set()
    for folder, inner, names in os.walk(top, onerror=note, followlinks=True):
        seen.add(os.path.realpath(folder))
        inner[:] = [name for name in sorted(inner) if os.path.realpath(Path(folder, name)) not in seen]
        for file in (Path(folder, name) for name in names):
            if file.is_symlink() and not file.exists():
                notes.append(f"{file} is a link to nothing.")
            elif file.name == JSONL or ("tfevents" in file.name and not file.name.startswith(".")):
                yield file


def _place_of(folder: Path) -> Path:
    """Go up from rollscope's `tensorboard/<group>/<seed>/` to the folder of the run."""
    for pattern in (r"seed_-?\d+", ".*=.*", "tensorboard"):
        if re.fullmatch(pattern, folder.name) and not (folder / JSONL).exists():
            folder = folder.parent
    return folder


@contextmanager
def progress(runs: Iterable[RunFiles]) -> Iterator[Opener]:
    """Yield a way to open the runs' files that moves a bar, where standard error is a terminal."""
    total = sum(map(os.path.getsize, filter(os.path.isfile, (file for files in runs for file in files))))
    with task_display(counts_bytes=True) as bar:
        task = bar.add_task("Reading", total=total)
        yield lambda path: io.BufferedReader(bar.open(path, "rb", total=total, task_id=task), 2**20)  # type: ignore[arg-type]


def _deduplicated(runs: list[Run], notes: list[str]) -> list[Run]:
    """Drop the copies of a run, and join it with its continuations in other folders."""
    by_identity: defaultdict[object, list[Run]] = defaultdict(list)
    for run in sorted(runs, key=lambda run: (run.resume_step or 0, -run.last_step)):
        alike = by_identity[run.id or run.source, run.group, run.member]
        if original := next((other for other in alike if _is_copy(run, other)), None):
            notes.append(f"{run.source} is a copy of {original.source}, so it is counted once.")
        elif alike and run.resume_step:
            earlier = alike[-1]
            # After a crash, the steps since the checkpoint are void. With other settings, both are results.
            if earlier.last_step <= run.resume_step or earlier.settings == run.settings:
                alike.pop()
            alike.append(_continued(earlier, run))
            notes.append(f"{run.source} continues {earlier.source} from step {run.resume_step:,}.")
        else:
            alike.append(run)
    return sorted((run for alike in by_identity.values() for run in alike), key=lambda run: run.source)


def _is_copy(run: Run, other: Run) -> bool:
    """Tell whether a run adds nothing to the other. Event files round the values to float32."""
    for key in run.curves.keys() & other.curves.keys():
        own, others = run.curves[key], other.curves[key]
        _, here, there = np.intersect1d(own.steps, others.steps, assume_unique=True, return_indices=True)
        with np.errstate(all="ignore"):
            if not np.allclose(own.values[here], others.values[there], rtol=1e-6, equal_nan=True):
                return False
    if run.last_step == other.last_step:
        return run.settings == other.settings
    return run.last_step < other.last_step and run.settings.get("seed") == other.settings.get("seed")


def _continued(earlier: Run, later: Run) -> Run:
    step = later.resume_step or 0
    curves = {key: curve.where(curve.steps <= step) for key, curve in earlier.curves.items()}
    for key, curve in later.curves.items():
        curves[key] = joined([curves.get(key, curve), curve])
    clock = earlier.clock.where(earlier.clock.steps <= step)
    return replace(
        later,
        curves={key: curve for key, curve in curves.items() if curve.steps.size},
        clock=joined([clock, Curve(later.clock.steps, later.clock.values + clock.values[-1:].sum())]),
        resume_step=earlier.resume_step,
        alarms=later.alarms | {name: each for name, each in earlier.alarms.items() if each[0] <= step},
        states=[each for each in earlier.states if each.step <= step] + later.states,
    )
