"""`rollscope collect`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter
from cyclopts.types import NonNegativeInt, PositiveFloat, PositiveInt

from rollscope.cli._arguments import FileOrStdin
from rollscope.cli.servers import STATE_DIR, StateDir
from rollscope.core.errors import InputError


def collect(
    tasks: Annotated[str, FileOrStdin],
    /,
    *,
    agent: str | None = None,
    output: Annotated[Path, Parameter(alias="-o")] = Path("rollouts.jsonl"),
    num_repeats: PositiveInt = 1,
    limit: PositiveInt | None = None,
    concurrency: PositiveInt = 16,
    timeout: PositiveFloat = 600,
    retries: NonNegativeInt = 3,
    state_dir: StateDir = STATE_DIR,
) -> int:
    """Collect rollouts for a task file from an agent server. Run it again to resume, and to retry failures.

    Example: `rollscope collect quiz/data/example.jsonl --num-repeats 8 --output rollouts.jsonl`

    Args:
        tasks: A JSONL file with one task a line, or - for standard input.
        agent: An instance name or a URL. By default each task's agent_ref, or the only agent that is up.
        output: The rollout file. It is continued if it exists.
        num_repeats: Rollouts for each task.
        limit: Take only this many tasks, from the top.
        concurrency: Most requests in flight.
        timeout: Seconds for one attempt at a rollout.
        retries: Further attempts after a time-out, a lost connection, or HTTP 408, 429 or 5xx.
    """
    from rollscope.servers.agents import find_agents
    from rollscope.servers.collector import Collector
    from rollscope.servers.tasks import plan_jobs

    jobs = plan_jobs(tasks, num_repeats=num_repeats, limit=limit)
    if tasks != "-" and output.exists() and output.samefile(tasks):
        raise InputError(f"--output {output} is the task file")
    agents, masker = find_agents(jobs, agent, state_dir)
    return Collector(agents, masker, concurrency, timeout, retries).collect(output)
