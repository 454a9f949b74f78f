"""Find the agent for each task, and ask it for rollouts."""

import asyncio
import json
import random
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import httpx

from rollscope.core.errors import InputError
from rollscope.core.masking import Masker
from rollscope.datasets.read.lines import RowError
from rollscope.datasets.read.rows import Row, parse_row
from rollscope.servers.config.schema import AGENTS, MODELS, Settings, references
from rollscope.servers.state import Launch
from rollscope.servers.tasks import CONFIGURED_MODEL, Job, agent_named_in

_LONGEST_PAUSE = 60
_NAMES_A_MODEL = re.compile(r"(^|_)model(_name|_id|_path)?$")


class Agent:
    """An agent server. One that was given as a URL has no `name`, and no `model` that we know of.

    Attributes:
        reference: The field that names it in a task.
        configured: The field that names its model in a stored rollout.
        is_unreachable: Whether it has refused a connection through all retries.
    """

    def __init__(self, address: str, name: str | None = None, model: str | None = None) -> None:
        try:
            url = httpx.URL(address)
        except httpx.InvalidURL:
            url = httpx.URL()
        if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
            raise InputError("--agent must be an instance name, or a URL such as http://127.0.0.1:8000")
        self._url = url.copy_with(path=url.path.rstrip("/").removesuffix("/run") + "/run")
        self.name, self.is_unreachable = name, False
        self.reference: Row = {"agent_ref": {"type": AGENTS, "name": name}} if name else {}
        self.configured: Row = {CONFIGURED_MODEL: model} if model else {}

    async def run(self, client: httpx.AsyncClient, task: Row, *, timeout: float, retries: int) -> Row:
        """Return the agent's answer, or else the `error` of the last attempt."""
        content, headers = json.dumps(task), {"content-type": "application/json"}
        for attempt in range(retries + 1):
            retry_after = ""
            try:
                async with asyncio.timeout(timeout):  # httpx's own limit restarts with every byte
                    response = await client.post(self._url, content=content, headers=headers)
            except TimeoutError:
                cause = f"no answer within {timeout:g} s"
            except httpx.ConnectError as error:
                cause = f"cannot connect to {self._url.netloc.decode()}: {error}"
                self.is_unreachable |= attempt == retries
            except httpx.RequestError as error:
                cause = f"{type(error).__name__}: {error}"
            else:
                if response.is_success:
                    return _rollout_in(response)
                cause = f"HTTP {response.status_code}: {response.text}"
                if not (response.status_code in (408, 429) or response.is_server_error):
                    break
                retry_after = response.headers.get("retry-after", "")
            if attempt < retries:
                # The jitter keeps requests that failed together from coming back together.
                backoff = 2 ** min(attempt, 10) * random.uniform(0.25, 0.75)
                pause = max(backoff, int(retry_after) if retry_after.isdecimal() else 0)
                await asyncio.sleep(min(pause, _LONGEST_PAUSE))
        return {"error": cause}


def _rollout_in(response: httpx.Response) -> Row:
    with suppress(RowError):
        if rollout := parse_row(response.content):
            return rollout
    return {"error": f"the answer is not a rollout as a JSON object: {response.text}"}


def find_agents(jobs: Sequence[Job], chosen: str | None, state_dir: Path) -> tuple[dict[Job, Agent], Masker]:
    """Return each job's agent, and a masker for the servers' secrets.

    The agent is the `chosen` one, or else the task's `agent_ref`, or else the only one that is up.
    """
    by_url, launch = Agent(chosen) if chosen and ":" in chosen else None, Launch.read(state_dir)
    if launch and not (launch.ready and launch.launcher.is_running()):
        launch = None
    config = json.loads(launch.private_config.read_bytes()) if launch else {}
    masker = Masker([chosen, config])
    if by_url:
        return dict.fromkeys(jobs, by_url), masker
    if not launch:
        raise InputError(
            f"no servers are ready in {state_dir}. Run `rollscope servers up` in this folder "
            "(`servers status --wait 60` waits for it), or give --agent a URL"
        )
    up = {
        each.name: Agent(each.url, each.name, masker.tree(_configured_model(each.name, config)))
        for each in launch.instances
        if each.type == AGENTS
    }
    agents = {}
    for job in jobs:
        name = chosen or agent_named_in(job.task) or (min(up) if len(up) == 1 else "")
        if name not in up:
            problem = f"no agent called {name!r} is up" if name else "the tasks name no agent"
            raise InputError(f"{problem}. Choose one with --agent; up now: {', '.join(up) or 'none'}")
        agents[job] = up[name]
    return agents, masker


def _configured_model(agent: str, config: Settings) -> str:
    """Give the model names in the settings of an agent and its model servers. URLs may change."""
    servers = [str(each["name"]) for _, each in references(config[agent], agent) if each["type"] == MODELS]
    names = {
        value
        for instance in (agent, *servers)
        for folders in config[instance].values()
        for settings in folders.values()
        for key, value in settings.items()
        if _NAMES_A_MODEL.search(key) and isinstance(value, str) and value
    }
    return ", ".join(sorted(names))
