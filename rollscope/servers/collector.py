"""`collect`: post every task to its agent, and save the rollouts as they arrive."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import httpx

from rollscope.core.masking import Masker
from rollscope.core.wording import counted
from rollscope.datasets.read.rows import Row
from rollscope.servers.agents import (
    Agent,
    AgentFinder,
    RolloutError,
    UnreachableError,
    new_client,
    request_rollout,
)
from rollscope.servers.failures import cause_of_failure, has_failed, is_final
from rollscope.servers.journal import Journal
from rollscope.servers.processes import mask_own_arguments
from rollscope.servers.tasks import CONFIGURED_MODEL, TASK_DIGEST, Job, agent_named_in
from rollscope.servers.terminal import progress_bar, say

_ERROR_CHARACTERS = 1000


def collect_rollouts(
    jobs: list[Job], finder: AgentFinder, output: Path, *, concurrency: int, timeout: float, retries: int
) -> int:
    """Return the exit status: 0 when nothing is left to collect and no rollout of this run has failed."""
    mask_own_arguments(finder.masker)
    agents = {job: finder.find(agent_named_in(job.task)) for job in jobs}
    with ExitStack() as stack:
        journal = Journal(output, agents, stack)
        to_do = journal.to_do
        if earlier := len(jobs) - len(to_do):
            final = (
                f", of which {journal.failed_for_good:,} failed for good" if journal.failed_for_good else ""
            )
            say(f"Resuming: {earlier:,} of {len(jobs):,} rollouts are already in {output}{final}.")
        run = _Run(agents, finder.masker, timeout, retries)
        try:
            with progress_bar(len(jobs), "Collecting", completed=earlier) as show:

                def record(row: Row) -> None:
                    journal.save(row)
                    run.count(row)
                    failed = f", {run.failures.total():,} failed" if run.failures else ""
                    show(earlier + run.finished, f"Collecting{failed}")

                asyncio.run(run.work_through(iter(to_do), min(concurrency, len(to_do)), record))
        except KeyboardInterrupt:
            say(run.summary(len(to_do), output))
            raise
        say(run.summary(len(to_do), output))
        for names in journal.models.mixtures():
            say(f"warning: {output} mixes the models {names}.")
    return 1 if run.failures else 0


@dataclass
class _Run:
    agents: Mapping[Job, Agent]
    masker: Masker
    timeout: float
    retries: int
    finished: int = 0
    failed_for_good: int = 0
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
        task = job.task | job.indexes() | agent.signature()
        ours = job.indexes() | {TASK_DIGEST: job.digest}
        if agent.model:  # for the file alone: an agent may refuse a field that it does not know
            ours[CONFIGURED_MODEL] = task.pop(CONFIGURED_MODEL)
        try:
            answer = await request_rollout(client, agent, task, timeout=self.timeout, retries=self.retries)
        except RolloutError as error:
            if isinstance(error, UnreachableError):
                self.unreachable.add(agent)
            answer = {"error": str(error)}
        if cause := cause_of_failure(answer, task):
            answer |= {"reward": None, "error": self.masker.text(cause)[:_ERROR_CHARACTERS]}
        # The indexes come first, which is how a cut-off line is known for ours, and no answer changes them.
        return job.indexes() | task | {"reward": None} | answer | ours

    def count(self, row: Row) -> None:
        self.finished += 1
        if has_failed(row):
            self.failures[str(row["error"])] += 1
            self.failed_for_good += is_final(row)

    def summary(self, planned: int, output: Path) -> str:
        failed, untried = self.failures.total(), planned - self.finished
        lines = [f"Collected {counted(self.finished - failed, 'rollout')} into {output}."]
        if failed:
            lines.append(f"{failed:,} failed, and have no score:")
            lines += [f"  {count:,} x {reason[:200]}" for reason, count in self.failures.most_common(3)]
        if self.failed_for_good:
            lines.append(f"The agent says that {self.failed_for_good:,} of them must not be tried again.")
        if untried:
            lines.append(f"{untried:,} remain{', as the agent is unreachable' if self.unreachable else ''}.")
        if failed > self.failed_for_good or untried:
            lines.append("Run the same command again to collect the rest.")
        return "\n".join(lines)
