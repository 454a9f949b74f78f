"""The `rollscope` command. A command's module is imported only when that command is asked for."""

import sys
from collections.abc import Sequence

from cyclopts import App

from rollscope.core.errors import InputError, MissingExtraError

_COMMANDS = {
    "train": "Train PPO and log the run to wandb, TensorBoard and JSONL.",
    "profile": "Profile the rewards of each task in rollout files.",
    "compare": "Compare two reward profiles task by task.",
    "stats": "Print the aggregate metrics of a task or rollout file.",
    "view": "Read rollouts in a local web page.",
    "servers": "Create, start, test and stop environment servers.",
    "collect": "Collect rollouts for a task file from an agent server.",
    "config": "Print a resolved server configuration, with secrets masked.",
    "version": "Print versions of rollscope, its dependencies and this machine.",
}

app = App(
    name="rollscope",
    help="See what an RL run is doing, in wandb and TensorBoard.\n\n"
    "Example: `rollscope train --env cartpole --level all --logdir runs/first`",
    result_action="return_value",
)
for _name, _summary in _COMMANDS.items():
    app.command(f"rollscope.cli.{_name}:{_name}", name=_name, help=_summary)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    try:
        return app(arguments) or 0
    except (InputError, MissingExtraError) as error:
        print(f"rollscope: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
