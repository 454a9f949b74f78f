"""`collect`: post every task to its agent, and save the rollouts as they arrive."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import httpx

from rollscope.datasets.rows import Row
from rollscope.datasets.wording import counted
from rollscope.servers.agents import (
    Agent,
    AgentFinder,
    RolloutError,
    UnreachableError,
    new_client,
    request_rollout,
)
from rollscope.servers.config.schema import AGENTS
from rollscope.servers.journal import agent_named_in, has_failed, open_journal
from rollscope.servers.masking import Masker, mask_own_arguments
from rollscope.servers.tasks import TASK_DIGEST, Job
from rollscope.servers.terminal import progress_bar, say

_ERROR_CHARACTERS = 1000


def collect_rollouts(
    jobs: list[Job], finder: AgentFinder, output: Path, *, concurrency: int, timeout: float, retries: int
) -> int:
    """Return the exit status: 0 when every rollout is in the file and none has failed."""
    mask_own_arguments(finder.masker)
    agents = {job: finder.find(agent_named_in(job.task)) for job in jobs}
    with open_journal(output, {job: agent.name for job, agent in agents.items()}) as (to_do, save):
        earlier = len(jobs) - len(to_do)
        if earlier:
            say(f"Resuming: {earlier:,} of {len(jobs):,} rollouts are already in {output}.")
        run = _Run(agents, finder.masker, timeout, retries)
        try:
            with progress_bar(len(jobs), "Collecting", completed=earlier) as show:

                def record(row: Row) -> None:
                    save(row)
                    run.count(row)
                    failed = f", {run.failures.total():,} failed" if run.failures else ""
                    show(earlier + run.finished, f"Collecting{failed}")

                asyncio.run(run.work_through(iter(to_do), min(concurrency, len(to_do)), record))
        finally:
            say(run.summary(len(to_do), output))
    return 1 if run.failures else 0


@dataclass
class _Run:
    agents: Mapping[Job, Agent]
    masker: Masker
    timeout: float
    retries: int
    finished: int = 0
    failures: Counter[str] = field(default_factory=Counter)
    unreachable: set[Agent] = field(default_factory=set)

    async def work_through(self, jobs: Iterator[Job], workers: int, record: Callable[[Row], None]) -> None:
        tls = httpx.create_ssl_context()

        async def work() -> None:
            # A client each, since the cost of httpx's pool grows with the square of its connections.
            async with new_client(tls) as client:
                for job in jobs:
                    if self.agents[job] not in self.unreachable:
                        record(await self._rollout(client, job))

        await asyncio.gather(*(work() for _ in range(workers)))

    async def _rollout(self, client: httpx.AsyncClient, job: Job) -> Row:
        agent = self.agents[job]
        task = job.task | job.indexes()
        if agent.name:
            task["agent_ref"] = {"type": AGENTS, "name": agent.name}
        try:
            answer = await request_rollout(client, agent, task, timeout=self.timeout, retries=self.retries)
        except RolloutError as error:
            if isinstance(error, UnreachableError):
                self.unreachable.add(agent)
            answer = {"error": str(error)}
        # A verifier that failed often reports a reward of 0. A task's own `error` column is no failure.
        if answer.get("error") and answer["error"] != task.get("error"):
            reason = self.masker.text(str(answer["error"]))[:_ERROR_CHARACTERS]
            answer |= {"reward": None, "error": reason}
        # The indexes come first, which is how a cut-off line is known for ours, and no answer changes them.
        return job.indexes() | task | {"reward": None} | answer | job.indexes() | {TASK_DIGEST: job.digest}

    def count(self, row: Row) -> None:
        self.finished += 1
        if has_failed(row):
            self.failures[str(row["error"])] += 1

    def summary(self, planned: int, output: Path) -> str:
        failed, untried = self.failures.total(), planned - self.finished
        lines = [f"Collected {counted(self.finished - failed, 'rollout')} into {output}."]
        if failed:
            lines.append(f"{failed:,} failed, and are recorded as unscored:")
            lines += [f"  {count:,} x {reason[:200]}" for reason, count in self.failures.most_common(3)]
        if untried:
            lines.append(f"{untried:,} remain{', as the agent is unreachable' if self.unreachable else ''}.")
        if failed or untried:
            lines.append("Run the same command again to collect the rest.")
        return "\n".join(lines)
