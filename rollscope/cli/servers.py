"""`rollscope servers`."""

import shlex
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import App, Parameter
from cyclopts.types import NonNegativeFloat, PositiveFloat

STATE_DIR = Path(".rollscope")
StateDir = Annotated[
    Path, Parameter(env_var="ROLLSCOPE_STATE_DIR", help="Folder for the logs and the record of what is up.")
]
All = Annotated[
    bool,
    Parameter(name="--all", negative=(), help="Take every server found under FOLDERS, or under this folder."),
]

servers = App(
    name="servers",
    help="Create, start, test and stop environment servers.\n\n"
    "Example: `rollscope servers init quiz`, then `rollscope servers up quiz/config.yaml`",
)


@servers.command
def init(folder: Path, /, *, template: Literal["agent", "resources"] = "agent") -> None:
    """Write a server that works at once, with tests and example data.

    Example: `rollscope servers init quiz`, or `rollscope servers init game --template resources`

    Args:
        folder: A folder that does not exist yet.
        template: An agent that asks once and scores the answer itself, or a resources server with tools and
            a verifier, beside an agent that runs the tool loop.
    """
    from rollscope.servers.scaffold import create_server
    from rollscope.servers.terminal import say

    create_server(folder, template)
    config, tasks = (shlex.quote(str(folder / name)) for name in ("config.yaml", "data/example.jsonl"))
    say(
        f"Wrote {folder}. A random guesser answers until you name a model: see its README. Next:\n"
        f"  rollscope servers up {config} &\n"
        "  rollscope servers status --wait 60\n"
        f"  rollscope collect {tasks} --num-repeats 8\n"
        f"  rollscope profile rollouts.jsonl --tasks {tasks} --logdir runs/profile\n"
        "  rollscope servers down"
    )


@servers.command
def up(
    *config: str, timeout: PositiveFloat = 120, grace: NonNegativeFloat = 5, state_dir: StateDir = STATE_DIR
) -> int:
    """Start the servers of a configuration, and watch them until Ctrl-C or `servers down`.

    Example: `rollscope servers up quiz/config.yaml policy_base_url=http://127.0.0.1:8000/v1`

    Args:
        config: YAML files, merged in order, and key=value overrides.
        timeout: Seconds for all servers to answer HTTP, once their environments are built.
        grace: Seconds from SIGINT to SIGTERM, and again to SIGKILL, when they are stopped.
    """
    from rollscope.servers.config import load_config
    from rollscope.servers.launcher import Launcher

    return Launcher(load_config(config)).run(state_dir, timeout=timeout, grace=grace)


@servers.command
def status(*, wait: NonNegativeFloat = 0, state_dir: StateDir = STATE_DIR) -> int:
    """List the servers. The exit status is 0 only when all of them answer.

    Example: `rollscope servers status --wait 60`

    Args:
        wait: Seconds to wait for a `servers up` that is still starting.
    """
    from rollscope.servers.state import show_status

    return show_status(state_dir, wait)


@servers.command
def down(*, state_dir: StateDir = STATE_DIR) -> None:
    """Stop the servers, and return when they have ended.

    Example: `rollscope servers down`
    """
    from rollscope.servers.state import shut_down

    shut_down(state_dir)


@servers.command(name="test")
def check(
    *folders: Path, search: All = False, timeout: PositiveFloat = 600, state_dir: StateDir = STATE_DIR
) -> int:
    """Run each folder's tests in its environment, and validate its data.

    Example: `rollscope servers test quiz`, or `rollscope servers test --all`

    Args:
        folders: Server folders.
        timeout: Seconds that one folder's tests may take.
    """
    from rollscope.servers.checks import run_tests, select_folders

    return run_tests(select_folders(folders, search=search), state_dir, timeout)


@servers.command
def validate(*folders: Path, search: All = False) -> int:
    """Parse each folder's example data, and recompute its metrics.

    Example: `rollscope servers validate quiz`

    Args:
        folders: Server folders.
    """
    from rollscope.servers.checks import select_folders, validate_folders

    return validate_folders(select_folders(folders, search=search))
