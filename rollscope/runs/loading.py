"""Find the runs in folders and read them, so that each counts once."""

import difflib
import io
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rollscope.core.errors import InputError
from rollscope.core.progress import task_display
from rollscope.loggers.jsonl_reader import Opener
from rollscope.loggers.names import OWN_EVENTS, SUMMARY_MEMBERS
from rollscope.runs.jsonl import runs_in_jsonl
from rollscope.runs.run import Curve, Run, is_wanted, joined

JSONL = "metrics.jsonl"


class Source(NamedTuple):
    """A JSONL file, or the event files of one folder. `place` is the folder that stands for the run."""

    place: Path
    files: list[Path]

    @property
    def is_events(self) -> bool:
        return "tfevents" in self.files[0].name


def load(
    paths: Iterable[str | os.PathLike[str]], keys: Sequence[str] | None = None, *, needs_times: bool = False
) -> tuple[list[Run], list[str]]:
    """Return the runs in or under the paths, and notes on what was left out.

    Args:
        keys: Those to keep. They may be glob patterns.
        needs_times: Take a run's event files in place of a `metrics.jsonl` that has no times.
    """
    notes: list[str] = []
    sources = sources_under(paths, notes)
    shared = Path(os.path.commonpath([source.place for source in sources]))
    root = shared.parent if any(source.place == shared for source in sources) else shared
    by_source: dict[Path, list[Run]] = {}
    with progress(sources) as opener:
        for source in sorted(sources, key=lambda source: source.is_events):
            file, name = source.files[0], source.place.relative_to(root).as_posix()
            twin = by_source.get(source.place / JSONL, [])
            if twin and not (needs_times and np.isnan(twin[0].clock.values).any()):
                continue
            if source.is_events:
                from rollscope.runs.events import run_in_events  # protobuf is slow to import

                run = run_in_events(source.files, source.place, name, keys, opener, notes)
                by_source[file] = [run] if run else []
                if run and twin:
                    notes.append(f"{name} has no times in its {JSONL}, so its event files are read.")
            else:
                by_source[file] = list(runs_in_jsonl(file, name, keys, opener))
            if not by_source[file]:
                notes.append(f"{file} holds no whole record: the run ended before its first report.")
    for source in sources:
        if source.is_events and by_source.get(source.files[0]):
            by_source.pop(source.place / JSONL, None)
    runs = _once_each([run for own in by_source.values() for run in own], notes)
    if not runs:
        raise InputError(notes[-1])
    return runs, list(dict.fromkeys(notes))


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


def sources_under(paths: Iterable[str | os.PathLike[str]], notes: list[str]) -> list[Source]:
    """Return each file that is named, and those of every run at any depth in a folder, links included."""
    files: dict[Path, Path] = {}
    for path in (Path(os.path.abspath(Path(path).expanduser())) for path in paths):  # noqa: PTH100
        # Unlike pathlib's, this test does not raise for a folder that is closed to us.
        found = sorted(_files_under(path, notes)) if os.path.isdir(path) else [path]  # noqa: PTH112
        if not found:
            raise InputError(f"{path} holds no run, as there is no {JSONL} and no event file in or under it.")
        for file in found:
            files.setdefault(Path(os.path.realpath(file)), file)
    if not files:
        raise InputError("Name at least one run, or a folder of runs.")
    sources, events = [], defaultdict(list)
    for file in files.values():
        if "tfevents" not in file.name:
            sources.append(Source(file.parent if file.name == JSONL else file, [file]))
        elif not (file.suffix == OWN_EVENTS and file.parent.name in SUMMARY_MEMBERS):
            events[file.parent].append(file)
    sources += [Source(_place_of(own[-1]), own) for own in events.values()]
    if not sources:
        raise InputError(f"{path} holds only a summary over seeds. Name the folder that has the seeds too.")
    return sources


def _files_under(top: Path, notes: list[str]) -> Iterator[Path]:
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


def _place_of(event_file: Path) -> Path:
    """Go up from rollscope's `tensorboard/<group>/<seed>/` to the folder of the run."""
    folder = event_file.parent
    for pattern in (r"seed_-?\d+", ".*=.*", "tensorboard") if event_file.suffix == OWN_EVENTS else ():
        if re.fullmatch(pattern, folder.name) and not (folder / JSONL).exists():
            folder = folder.parent
    return folder


@contextmanager
def progress(sources: Sequence[Source]) -> Iterator[Opener]:
    """Yield a way to open the sources' files that moves a bar, where standard error is a terminal."""
    total = sum(os.path.getsize(file) for each in sources for file in each.files if os.path.isfile(file))  # noqa: PTH113, PTH202
    with task_display(counts_bytes=True) as bar:
        task = bar.add_task("Reading", total=total)
        yield lambda path: io.BufferedReader(bar.open(path, "rb", total=total, task_id=task), 2**20)  # type: ignore[arg-type]


def _once_each(runs: list[Run], notes: list[str]) -> list[Run]:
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
    )
