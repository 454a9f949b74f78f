"""`servers test` and `servers validate`: check folders one by one, and end with a table."""

import os
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from rollscope.core.errors import InputError, require
from rollscope.core.masking import Masker
from rollscope.servers.config.schema import SERVER_TYPES
from rollscope.servers.example_data import find_problems, gym_accepts
from rollscope.servers.folders import activation, add_pytest, build_environments, dependency_file, python_of
from rollscope.servers.state import log_folder
from rollscope.servers.supervisor import ChildError, Signalled, Supervisor
from rollscope.servers.terminal import print_table, say

PASSED, FAILED, MISSING_TESTS, BAD_DATA = "passed", "failed", "missing tests", "bad data"
_PYTEST_FOUND_NOTHING = 5


def select_folders(given: Sequence[Path], *, search: bool) -> list[Path]:
    for folder in given:
        if not folder.is_dir():
            raise InputError(f"{folder} is not a folder")
    if not search:
        if not given:
            raise InputError("name a server folder, or use --all")
        return list(given)
    if found := [folder for root in given or [Path()] for folder in _server_folders(root)]:
        return found
    types = ", ".join(SERVER_TYPES)
    raise InputError(f"found no server: no folder is in {types}, or has app.py and config.yaml")


def validate_folders(folders: Sequence[Path]) -> int:
    return _conclude({folder: _validate(folder) for folder in folders}, (BAD_DATA,))


def run_tests(folders: Sequence[Path], state_dir: Path, timeout: float) -> int:
    logs = log_folder(state_dir)
    try:
        faults = {folder: _test(folder, logs, timeout) + _validate(folder) for folder in folders}
    except Signalled as signalled:
        return signalled.exit_status
    return _conclude(faults, (FAILED, MISSING_TESTS, BAD_DATA))


def _server_folders(root: Path) -> Iterator[Path]:
    for top, subfolders, files in os.walk(root):
        is_server = Path(top).resolve().parent.name in SERVER_TYPES or {"app.py", "config.yaml"} <= set(files)
        if is_server:
            yield Path(top)
        # Building a server leaves an `.egg-info` behind.
        own = (
            name for name in subfolders if not (name.startswith((".", "__")) or name.endswith(".egg-info"))
        )
        subfolders[:] = [] if is_server or "pyvenv.cfg" in files else sorted(own)


def _validate(folder: Path) -> list[str]:
    problems = find_problems(folder)
    passes = not problems or gym_accepts(folder)
    for problem in problems:
        say(f"warning: {problem}" if passes else problem)
    return [] if passes else [BAD_DATA]


def _test(given: Path, logs: Path, timeout: float) -> list[str]:
    folder = given.resolve()
    if not (folder / "tests").is_dir():
        return [MISSING_TESTS]
    say(f"Testing {given}")
    with Supervisor(logs, Masker(), grace=2) as supervisor:
        try:
            if not dependency_file(folder):
                require("pytest", extra="servers")
            build_environments([folder], supervisor, {})
            add_pytest(folder, supervisor)
            command = [python_of(folder), "-m", "pytest", "-q", "--tb=short", "tests"]
            job = supervisor.start(f"{folder.name}.tests", command, folder, activation(folder), is_job=True)
            supervisor.wait_for_each("Running", [job], deadline=time.monotonic() + timeout)
        except (ChildError, InputError) as error:
            if isinstance(error, ChildError) and error.exit_code == _PYTEST_FOUND_NOTHING:
                return [MISSING_TESTS]
            say(str(error))
            return [FAILED]
    return []


def _conclude(faults: dict[Path, list[str]], kinds: Sequence[str]) -> int:
    results = {folder: found or [PASSED] for folder, found in faults.items()}
    print_table(("folder", "result"), *((folder, ", ".join(result)) for folder, result in results.items()))
    totals = Counter(kind for result in results.values() for kind in result)
    print(", ".join(f"{totals[kind]} {kind}" for kind in (PASSED, *kinds)))
    return 1 if any(faults.values()) else 0
