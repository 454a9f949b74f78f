"""`rollscope view`."""

from typing import Annotated

from rollscope.cli._arguments import FileOrStdin, Flag, RolloutOptions


def view(
    *files: Annotated[str, FileOrStdin],
    task: str | None = None,
    host: str = "127.0.0.1",
    port: int | None = None,
    options: RolloutOptions | None = None,
    strict: Flag = False,
) -> None:
    """Read rollouts in a local web page.

    Example: `rollscope view examples/data/rollouts.jsonl`

    Args:
        files: JSONL or Parquet files, or a folder of them; `-` is standard input.
        task: Give the address of this task's page, such as 17@40 for task 17 at step 40.
        host: The address to listen on. One that is not loopback may let others read the file.
        port: Default: 7860, or the next free one.
        strict: Fail at the first bad line instead of skipping it.
    """
    from rollscope.core.errors import require

    for module in ("jinja2", "starlette", "uvicorn"):
        require(module, extra="viewer")
    from rollscope.cli._datasets import config_of
    from rollscope.viewer.server import serve

    serve(files, config_of(options, strict=strict), host=host, port=port, task=task)
