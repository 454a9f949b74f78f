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
from rollscope.loggers.files import Claim
from rollscope.servers import gym
from rollscope.servers.config.schema import Server, Settings
from rollscope.servers.config.sources import search_roots
from rollscope.servers.supervisor import Supervisor
from rollscope.servers.terminal import say

# Not `.venv`: a rebuild clears the folder, and that one may be the user's own.
_VENV = ".venv-rollscope"
_STAMP = "built-from"


def find_folder(server: Server, config_files: Sequence[Path]) -> Path:
    """Find `<type>/<folder>` in the working directory or around a config file, or the config's folder."""
    candidates = [root / server.type / server.folder for root in search_roots(config_files)]
    around = (parent for file in config_files for parent in file.resolve().parents)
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
    """Give the variables that put the folder's own interpreter and tools first."""
    tools = Path(python_of(folder)).parent
    variables = {"PATH": _put_first("PATH", tools, otherwise=os.defpath)}
    if dependency_file(folder):
        variables["VIRTUAL_ENV"] = str(tools.parent)
    if gym.uses_gym(folder):  # its modules are imported as `app`, and as `<type>.<folder>.app`
        variables["PYTHONPATH"] = _put_first("PYTHONPATH", folder, folder.parent.parent)
    return variables


def build_environments(folders: Iterable[Path], supervisor: Supervisor, values: Settings) -> None:
    """Build, side by side, each environment that is missing or was built from something else."""
    files = [file for folder in sorted(set(folders)) if (file := dependency_file(folder))]
    with ExitStack() as locks:
        for file in files:
            if not _try_lock(file, locks):
                say(f"Waiting for another build of {file}")
                supervisor.wait(partial(_try_lock, file, locks))
        create, install, stamps = {}, {}, {}
        for file in files:
            creation, installation, digest = _recipe(file, values)
            stamp = file.parent / _VENV / _STAMP
            if not (Path(python_of(file.parent)).exists() and stamp.exists() and stamp.read_text() == digest):
                create[file], install[file], stamps[stamp] = creation, installation, digest
        _run_uv(create, supervisor)
        _run_uv(install, supervisor)
        for stamp, digest in stamps.items():
            stamp.write_text(digest)


def add_pytest(folder: Path, supervisor: Supervisor) -> None:
    """Install pytest, which a server need not list among its dependencies."""
    if (file := dependency_file(folder)) and not (folder / _VENV / "bin" / "pytest").exists():
        _run_uv({file: ["pip", "install", "--python", _VENV, "pytest"]}, supervisor)


def _try_lock(file: Path, locks: ExitStack) -> bool:
    try:
        locks.callback(Claim(file).release)
    except InputError:
        return False
    return True


def _recipe(file: Path, values: Settings) -> tuple[list[str], list[str], str]:
    """Give the arguments of uv's two steps, and a digest of all that the environment depends on."""
    create, install = ["venv", "--clear", "--force", _VENV], ["pip", "install", "--python", _VENV]
    is_project = file.name == "pyproject.toml"
    inputs = os.fsencode(file) + file.read_bytes()  # an environment holds absolute paths, and cannot move
    if gym.uses_gym(file.parent):
        create += ["--seed", "--python", str(values.get("python_version") or gym.PYTHON)]
        install += ["--editable", "."] if is_project else ["--requirements", file.name]
        install += gym.shared_requirements(values)
        if (overrides := file.with_name("overrides.txt")).is_file():
            install += ["--overrides", overrides.name]
            inputs += overrides.read_bytes()
        inputs += repr(create + install).encode()
    else:
        install = ["sync"] if is_project else [*install, "--requirements", file.name]
    return create, install, hashlib.sha256(inputs).hexdigest()


def _run_uv(arguments: dict[Path, list[str]], supervisor: Supervisor) -> None:
    builds = []
    for file, command in arguments.items():
        venv = str(file.parent / _VENV)
        # uv takes our Python, unless the folder asks for another.
        variables = {
            "PATH": _put_first("PATH", Path(sys.executable).parent, otherwise=os.defpath),
            "UV_PYTHON_PREFERENCE": "system",
            "UV_PROJECT_ENVIRONMENT": venv,
            "VIRTUAL_ENV": venv,
        }
        name = f"{file.parent.name}.environment"
        builds.append(supervisor.start(name, [find_uv_bin(), *command], file.parent, variables, is_job=True))
    supervisor.wait_for_each("Building", builds)


def _put_first(variable: str, *folders: Path, otherwise: str = "") -> str:
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(variable, otherwise)]))
