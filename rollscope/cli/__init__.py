"""The `rollscope` command. A command's module is imported only when that command is asked for."""

import os
import sys
from collections.abc import Sequence

from cyclopts import App, CycloptsError

from rollscope.core.errors import InputError, MissingExtraError

_COMMANDS = {
    "train": "Train PPO and log the run to wandb, TensorBoard and JSONL.",
    "diagnose": "Say whether a stored run learnt, and if not, why.",
    "plot": "Draw the learning curves of stored runs, and rank their settings.",
    "profile": "Profile the rewards of each task in rollout files.",
    "compare": "Compare two reward profiles task by task.",
    "stats": "Print the aggregate metrics of a task or rollout file.",
    "view": "Read rollouts in a local web page.",
    "servers": "Create, start, test and stop environment servers.",
    "collect": "Collect rollouts for a task file from an agent server.",
    "config": "Print a resolved server configuration, with secrets masked.",
    "version": "Print versions of rollscope, its dependencies and this machine.",
}


def _app(asked_for: Sequence[str]) -> App:
    app = App(
        name="rollscope",
        help="See what an RL run is doing, in wandb and TensorBoard.\n\n"
        "Example: `rollscope train --env cartpole --level all --logdir runs/first`",
        result_action="return_value",
    )
    for name, summary in _COMMANDS.items():
        # A summary spares the import, but would replace the command's own help with its example.
        app.command(f"rollscope.cli.{name}:{name}", name=name, help=None if name in asked_for else summary)
    return app


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        return _app(arguments[:1])(arguments, exit_on_error=False, print_error=False) or 0
    except CycloptsError as error:
        from rollscope.cli._validation import explained  # `--help` need not import pydantic

        print(f"rollscope: {explained(error)}", file=sys.stderr)
        return 2
    except (InputError, MissingExtraError) as error:
        print(f"rollscope: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
