"""`rollscope view`."""

from typing import Annotated

from rollscope.cli._arguments import CommaSeparated, FileOrStdin, Flag


def view(
    *files: Annotated[str, FileOrStdin],
    task: str | None = None,
    host: str = "127.0.0.1",
    port: int | None = None,
    pass_threshold: float | None = None,
    task_key: str | None = None,
    reward_key: str | None = None,
    reward_weights: CommaSeparated = None,
    step_key: str | None = None,
    strict: Flag = False,
) -> None:
    """Read rollouts in a local web page.

    Example: `rollscope view examples/data/rollouts.jsonl`

    Args:
        files: JSONL or Parquet files, or a folder of them; `-` is standard input.
        task: Give the address of this task's page, such as 17@40 for task 17 at step 40.
        host: The address to listen on. One that is not loopback may let others read the file.
        port: Default: 7860, or the next free one.
        pass_threshold: A reward of at least this passes. Where every reward is 0 or 1, it is 1.
        task_key: The field that names a rollout's task, as a dotted path such as meta.id.
        reward_key: The field that has the reward, as a dotted path.
        reward_weights: The reward is this weighted sum of components, such as accuracy=1,format=0.1.
        step_key: The field that has the training step, if not `step`. `none` pools all steps.
        strict: Fail at the first bad line instead of skipping it.
    """
    from rollscope.core.errors import require

    for module in ("jinja2", "starlette", "uvicorn"):
        require(module, extra="viewer")
    from rollscope.cli._datasets import settings, weights_in
    from rollscope.datasets import ProfileConfig
    from rollscope.viewer.server import serve

    config = settings(
        ProfileConfig,
        pass_threshold=pass_threshold,
        task_key=task_key,
        reward_key=reward_key,
        reward_weights=weights_in(reward_weights),
        step_key=step_key,
        strict=strict,
    )
    serve(files, config, host=host, port=port, task=task)
