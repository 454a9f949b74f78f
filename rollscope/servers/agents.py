"""Find the agent for a task, and ask it for one rollout."""

import asyncio
import json
import random
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import httpx

from rollscope.core.errors import InputError
from rollscope.core.masking import Masker
from rollscope.datasets.read.lines import RowError
from rollscope.datasets.read.rows import Row, parse_row
from rollscope.servers.config.schema import AGENTS
from rollscope.servers.models import configured_model
from rollscope.servers.state import Launch
from rollscope.servers.tasks import CONFIGURED_MODEL

_LONGEST_PAUSE = 60


@dataclass(frozen=True)
class Agent:
    run_url: httpx.URL
    name: str | None = None
    model: str | None = None

    @classmethod
    def at(cls, address: str, name: str | None = None, model: str | None = None) -> Self:
        try:
            url = httpx.URL(address)
        except httpx.InvalidURL:
            url = httpx.URL()
        if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
            raise InputError("--agent must be an instance name, or a URL such as http://127.0.0.1:8000")
        return cls(url.copy_with(path=url.path.rstrip("/").removesuffix("/run") + "/run"), name, model)

    def signature(self) -> Row:
        """Give the fields that say where a rollout came from."""
        reference: Row = {"agent_ref": {"type": AGENTS, "name": self.name}} if self.name else {}
        return reference | ({CONFIGURED_MODEL: self.model} if self.model else {})


class AgentFinder:
    """`--agent` decides; without it the task's `agent_ref`; without that, the only agent that is up."""

    def __init__(self, chosen: str | None, state_dir: Path) -> None:
        self._chosen = chosen
        self._by_url = Agent.at(chosen) if chosen and ":" in chosen else None
        launch = Launch.read(state_dir)
        if launch and launch.ready and launch.launcher.is_running():
            config = json.loads(launch.private_config.read_bytes())
            self.masker = Masker([chosen, config])
            self._up = {
                each.name: Agent.at(
                    each.url, each.name, self.masker.tree(configured_model(each.name, config))
                )
                for each in launch.instances
                if each.type == AGENTS
            }
        elif self._by_url:
            self.masker = Masker(chosen)
        else:
            raise InputError(
                f"no servers are ready in {state_dir}. Run `rollscope servers up` in this folder "
                "(`servers status --wait 60` waits for it), or give --agent a URL"
            )

    def find(self, named_by_task: str | None) -> Agent:
        if self._by_url:
            return self._by_url
        name = self._chosen or named_by_task
        if name in self._up:
            return self._up[name]
        if name is None and len(self._up) == 1:
            return next(iter(self._up.values()))
        problem = f"no agent called {name!r} is up" if name else "the tasks name no agent"
        raise InputError(f"{problem}. Choose one with --agent; up now: {', '.join(self._up) or 'none'}")


class RolloutError(Exception):
    def __init__(self, reason: str, *, transient: bool = True, retry_after: str = "") -> None:
        super().__init__(reason)
        self.transient = transient
        self.retry_after = int(retry_after) if retry_after.isdecimal() else 0


class UnreachableError(RolloutError):
    """Nothing listens at the agent's address."""


def new_client(tls: ssl.SSLContext) -> httpx.AsyncClient:
    # A proxy serves remote agents, but cannot reach this machine's loopback.
    local = ("127.0.0.1", "localhost", "[::1]")
    return httpx.AsyncClient(timeout=None, verify=tls, mounts={f"all://{host}": None for host in local})


async def request_rollout(
    client: httpx.AsyncClient, agent: Agent, task: Row, *, timeout: float, retries: int
) -> Row:
    """Raises the last attempt's `RolloutError`."""
    for attempt in range(retries):
        try:
            return await _post(client, agent, task, timeout)
        except RolloutError as error:
            if not error.transient:
                raise
            # The jitter keeps requests that failed together from coming back together.
            pause = max(error.retry_after, 2 ** min(attempt, 10) * random.uniform(0.25, 0.75))
            await asyncio.sleep(min(pause, _LONGEST_PAUSE))
    return await _post(client, agent, task, timeout)


async def _post(client: httpx.AsyncClient, agent: Agent, task: Row, timeout: float) -> Row:
    try:
        async with asyncio.timeout(timeout):  # httpx's own limit restarts with every byte
            response = await client.post(
                agent.run_url, content=json.dumps(task), headers={"content-type": "application/json"}
            )
    except TimeoutError:
        raise RolloutError(f"no answer within {timeout:g} s") from None
    except httpx.ConnectError as error:
        raise UnreachableError(f"cannot connect to {agent.run_url.netloc.decode()}: {error}") from None
    except httpx.RequestError as error:
        raise RolloutError(f"{type(error).__name__}: {error}") from None
    if not response.is_success:
        raise RolloutError(
            f"HTTP {response.status_code}: {response.text}",
            transient=response.status_code in (408, 429) or response.is_server_error,
            retry_after=response.headers.get("retry-after", ""),
        )
    try:
        rollout = parse_row(response.content)
    except RowError:
        rollout = None
    if not rollout:
        raise RolloutError(f"the answer is not a rollout as a JSON object: {response.text}", transient=False)
    return rollout
