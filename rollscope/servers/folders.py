"""Find a server's folder, and give it a Python environment."""

import hashlib
import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from uv import find_uv_bin

from rollscope.core.errors import InputError
from rollscope.servers.config import Server
from rollscope.servers.state import try_lock
from rollscope.servers.supervisor import Supervisor

# Not `.venv`: a rebuild clears the folder, and that one may be the user's own.
_VENV = ".venv-rollscope"
_STAMP = "built-from"


def find_folder(server: Server, config_files: Sequence[Path]) -> Path:
    """`<type>/<folder>` in the working directory or around a config file, or the config's own folder."""
    around = [parent for file in config_files for parent in file.resolve().parents]
    candidates = [root / server.type / server.folder for root in (Path.cwd(), *around)]
    candidates += [parent for parent in around if parent.name == server.folder]
    folder = next((candidate for candidate in candidates if candidate.is_dir()), None)
    if folder is None:
        raise InputError(
            f"{server.name}: found no folder {server.type}/{server.folder} here or above a config file, "
            f"and no config file is inside a folder called {server.folder}"
        )
    if not (folder / server.entrypoint).is_file():
        raise InputError(f"{server.name}: its entrypoint {folder / server.entrypoint} does not exist")
    return folder.resolve()


def dependency_file(folder: Path) -> Path | None:
    files = [folder / name for name in ("pyproject.toml", "requirements.txt") if (folder / name).is_file()]
    if len(files) > 1:
        raise InputError(f"{folder} has both pyproject.toml and requirements.txt; keep one")
    return files[0] if files else None


def python_of(folder: Path) -> str:
    return str(folder / _VENV / "bin" / "python") if dependency_file(folder) else sys.executable


def activation(folder: Path) -> dict[str, str]:
    """The variables that put the folder's own interpreter and tools first."""
    tools = Path(python_of(folder)).parent
    path = {"PATH": f"{tools}{os.pathsep}{os.environ.get('PATH', os.defpath)}"}
    return {**path, "VIRTUAL_ENV": str(tools.parent)} if dependency_file(folder) else path


def build_environments(folders: Iterable[Path], supervisor: Supervisor) -> None:
    """Build, side by side, each environment that is missing or older than its dependency file."""
    files = [file for folder in sorted(set(folders)) if (file := dependency_file(folder))]
    with ExitStack() as locks:
        for file in files:  # another launcher may be building the same folder
            supervisor.wait(partial(try_lock, file, locks), f"another build of {file}")
        stale = {file: digest for file in files if (digest := _digest(file)) != _built_from(file)}
        _run_uv({file: ["venv", "--clear", "--force", _VENV] for file in stale}, supervisor)
        _run_uv({file: _install_arguments(file) for file in stale}, supervisor)
        for file, digest in stale.items():
            (file.parent / _VENV / _STAMP).write_text(digest)


def add_pytest(folder: Path, supervisor: Supervisor) -> None:
    """A server need not list pytest among its dependencies to be tested."""
    if (file := dependency_file(folder)) and not (folder / _VENV / "bin" / "pytest").exists():
        _run_uv({file: ["pip", "install", "--python", _VENV, "pytest"]}, supervisor)


def _install_arguments(file: Path) -> list[str]:
    if file.name == "pyproject.toml":
        return ["sync"]
    return ["pip", "install", "--python", _VENV, "--requirements", file.name]


def _run_uv(arguments: dict[Path, list[str]], supervisor: Supervisor) -> None:
    builds = []
    for file, command in arguments.items():
        venv = str(file.parent / _VENV)
        # uv takes our Python, unless the folder asks for another.
        variables = {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
            "UV_PYTHON_PREFERENCE": "system",
            "UV_PROJECT_ENVIRONMENT": venv,
            "VIRTUAL_ENV": venv,
        }
        name = f"{file.parent.name}.environment"
        builds.append(supervisor.start(name, [find_uv_bin(), *command], file.parent, variables, is_job=True))
    supervisor.wait_for_each(builds, lambda build: build.exit_code() == 0, "Building")


def _digest(file: Path) -> str:
    # An environment holds absolute paths, so it does not survive a move.
    return hashlib.sha256(os.fsencode(file) + file.read_bytes()).hexdigest()


def _built_from(file: Path) -> str | None:
    stamp = file.parent / _VENV / _STAMP
    return stamp.read_text() if stamp.exists() and Path(python_of(file.parent)).exists() else None
