"""`collect`: post every task to its agent, and save the rollouts as they arrive."""

import asyncio
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import httpx

from rollscope.core.masking import Masker
from rollscope.core.wording import counted
from rollscope.datasets.read.rows import Row
from rollscope.servers.agents import Agent
from rollscope.servers.journal import Journal
from rollscope.servers.processes import mask_own_arguments
from rollscope.servers.tasks import TASK_DIGEST, Job, cause_of_failure, has_failed, is_final
from rollscope.servers.terminal import progress_bar, say

_ERROR_CHARACTERS = 1000
# A proxy serves remote agents, but cannot reach this machine's loopback.
_NO_PROXY = dict.fromkeys(("all://127.0.0.1", "all://localhost", "all://[::1]"))


@dataclass
class Collector:
    agents: Mapping[Job, Agent]
    masker: Masker
    concurrency: int
    timeout: float
    retries: int
    finished: int = 0
    failed_for_good: int = 0
    failures: Counter[str] = field(default_factory=Counter)

    def collect(self, output: Path) -> int:
        """Return the exit status: 0 when nothing is left to collect and no rollout of this run has failed."""
        mask_own_arguments(self.masker)
        with ExitStack() as stack:
            journal, total = Journal(output, self.agents, stack), len(self.agents)
            if earlier := total - len(journal.to_do):
                failed = journal.failed_for_good
                final = f", of which {failed:,} failed for good" if failed else ""
                say(f"Resuming: {earlier:,} of {total:,} rollouts are already in {output}{final}.")
            try:
                with progress_bar(total, "Collecting", completed=earlier) as show:
                    asyncio.run(self._fill(journal, lambda text: show(earlier + self.finished, text)))
            except KeyboardInterrupt:
                self._summarise(len(journal.to_do), output)
                raise
        self._summarise(len(journal.to_do), output)
        for names in journal.models.mixtures():
            say(f"warning: {output} mixes the models {names}.")
        return 1 if self.failures else 0

    async def _fill(self, journal: Journal, show: Callable[[str], None]) -> None:
        jobs, tls = iter(journal.to_do), httpx.create_ssl_context()

        async def work() -> None:
            # A client each, since the cost of httpx's pool grows with the square of its connections.
            async with httpx.AsyncClient(timeout=None, verify=tls, mounts=_NO_PROXY) as client:
                for job in (job for job in jobs if not self.agents[job].is_unreachable):
                    journal.save(row := await self._rollout(client, job, self.agents[job]))
                    self.finished += 1
                    if has_failed(row):
                        self.failures[str(row["error"])] += 1
                        self.failed_for_good += is_final(row)
                    show(f"Collecting, {self.failures.total():,} failed" if self.failures else "Collecting")

        await asyncio.gather(*(work() for _ in journal.to_do[: self.concurrency]))

    async def _rollout(self, client: httpx.AsyncClient, job: Job, agent: Agent) -> Row:
        task = job.task | job.indexes | agent.reference
        answer = await agent.run(client, task, timeout=self.timeout, retries=self.retries)
        if cause := cause_of_failure(answer, task):
            answer |= {"reward": None, "error": self.masker.text(cause)[:_ERROR_CHARACTERS]}
        # The digest and the model are for the file alone: an agent may refuse a field that it does not know.
        ours = job.indexes | {TASK_DIGEST: job.digest} | agent.configured
        # The indexes come first, which is how a cut-off line is known for ours, and no answer changes them.
        return job.indexes | task | {"reward": None} | answer | ours

    def _summarise(self, planned: int, output: Path) -> None:
        failed, untried = self.failures.total(), planned - self.finished
        say(f"Collected {counted(self.finished - failed, 'rollout')} into {output}.")
        if failed:
            say(f"{failed:,} failed, and have no score:")
        for cause, count in self.failures.most_common(3):
            say(f"  {count:,} x {cause[:200]}")
        if self.failed_for_good:
            say(f"The agent says that {self.failed_for_good:,} of them must not be tried again.")
        if untried:
            is_unreachable = any(agent.is_unreachable for agent in self.agents.values())
            say(f"{untried:,} remain{', as the agent is unreachable' if is_unreachable else ''}.")
        if failed > self.failed_for_good or untried:
            say("Run the same command again to collect the rest.")
