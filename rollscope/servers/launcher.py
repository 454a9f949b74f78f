"""`servers up`: start the servers of a configuration and stay with them until one ends or we are told to."""

import copy
import secrets
import socket
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import httpx
from pydantic_core import to_json

from rollscope import local_ray
from rollscope.core.errors import InputError, require
from rollscope.core.masking import Masker
from rollscope.servers import gym
from rollscope.servers.config.schema import LOOPBACK, SERVER_TYPES, Config, RaySettings, Server, Settings
from rollscope.servers.folders import activation, build_environments, find_folder, python_of
from rollscope.servers.head import head_server
from rollscope.servers.processes import mask_own_arguments
from rollscope.servers.state import CONFIG_VARIABLE, Instance, Launch, log_folder, new_launch
from rollscope.servers.supervisor import Child, ChildError, Signalled, Supervisor
from rollscope.servers.terminal import print_table, say

_REACHABLE = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Launcher:
    def __init__(self, config: Config) -> None:
        self._config, self._password = config, secrets.token_hex(16)
        self._masker = Masker([config.values, {"password": self._password}])
        mask_own_arguments(self._masker)
        if not config.servers:
            types = ", ".join(SERVER_TYPES)
            raise InputError(f"the configuration has no servers: no entry holds one of {types}")
        self._folders = {server.name: find_folder(server, config.files) for server in config.servers}
        self._gym_folders = list(filter(gym.uses_gym, self._folders.values()))
        # Given no cluster, each of Gym's servers would start one. Ours must have their Python and their Ray.
        self._ray = gym.ray_settings(config) if self._gym_folders else config.ray
        self._ray_python = python_of(self._gym_folders[0]) if self._gym_folders else sys.executable
        if self._ray and self._ray_python == sys.executable:
            require("ray", extra="ray")

    def run(self, state_dir: Path, *, timeout: float, grace: float) -> int:
        """Return the exit status, once no child is left."""
        logs = log_folder(state_dir)
        with ExitStack() as stack:
            supervisor = stack.enter_context(Supervisor(logs, self._masker, grace))
            launch = stack.enter_context(new_launch(state_dir, grace))
            supervisor.on_start = launch.add_child
            stack.callback(supervisor.stop)
            try:
                self._start(launch, supervisor, stack, timeout)
                print_table(Instance.HEADING, *map(Instance.cells, launch.instances))
                say(f"{launch.addresses()}\nLogs: {logs}\nStop with Ctrl-C or `rollscope servers down`.")
                supervisor.wait(lambda: False)
            except ChildError as error:
                say(f"rollscope: {error}")
            except Signalled as signalled:
                say("Stopping the servers.")
                return 0 if launch.ready else signalled.exit_status
            finally:
                launch.save(ready=False)
        return 1

    def _start(self, launch: Launch, supervisor: Supervisor, stack: ExitStack, timeout: float) -> None:
        config = self._config
        wanted = [("head_server", LOOPBACK, config.head.port)]
        wanted += [(server.name, server.host, server.port) for server in config.servers]
        wanted.sort(key=lambda each: each[2] is None)  # so that no free port is one that is asked for later
        listeners = {name: stack.enter_context(_reserve(name, host, port)) for name, host, port in wanted}
        ports = {name: listener.getsockname()[1] for name, listener in listeners.items()}
        build_environments(self._folders.values(), supervisor, config.values)

        deadline = time.monotonic() + timeout
        shared = _start_ray(self._ray, self._ray_python, supervisor, deadline) if self._ray else {}
        launch.ray_address = shared.get("RAY_ADDRESS")
        launch.head_url = f"http://{LOOPBACK}:{ports['head_server']}"
        values = self._with_addresses(ports, launch.ray_address)
        launch.private_config.write_bytes(to_json(values, indent=2))
        shared[CONFIG_VARIABLE] = str(launch.private_config)

        # The head server is first, since a server may ask it for the configuration as it starts.
        shown, private = self._masker.tree(values), {gym.CONFIG_ROUTE: gym.as_yaml(values)}
        pages = {
            "/server_instances": launch.instances,
            "/config": shown,
            gym.CONFIG_ROUTE: gym.as_yaml(shown),
        }
        stack.enter_context(head_server(listeners["head_server"], pages, f"server:{self._password}", private))

        running: dict[Child, Instance] = {}
        stack.callback(supervisor.stop, running)  # while Ray and the head server still answer them
        for server in config.servers:
            folder, port = self._folders[server.name], ports[server.name]
            command = [python_of(folder), str(folder / server.entrypoint)]
            variables = shared | self._variables(server, port, values)
            listeners[server.name].close()
            child = supervisor.start(server.name, command, folder, variables)
            url = httpx.URL(scheme="http", host=_REACHABLE.get(server.host, server.host), port=port)
            running[child] = Instance(name=server.name, type=server.type, url=str(url), pid=child.process.pid)
        launch.instances += running.values()
        launch.save()
        supervisor.wait_for_each("Starting", running, lambda child: running[child].answers(), deadline)
        launch.save(ready=True)

    def _variables(self, server: Server, port: int, values: Settings) -> dict[str, str]:
        folder = self._folders[server.name]
        if folder in self._gym_folders:
            # Gym's client pastes the host into a URL, so this makes it log in with no change to its code.
            host = f"server:{self._password}@{LOOPBACK}"
            values = values | {"head_server": values["head_server"] | {"host": host}}
        own = {"ROLLSCOPE_SERVER": server.name, "ROLLSCOPE_HOST": server.host, "ROLLSCOPE_PORT": str(port)}
        for_gym = gym.variables_for(server.name, values) if gym.reads_gym_variables(folder) else {}
        return activation(folder) | for_gym | own

    def _with_addresses(self, ports: dict[str, int], ray_address: str | None) -> Settings:
        values = copy.deepcopy(self._config.values)
        values["head_server"] = {"host": LOOPBACK, "port": ports["head_server"]}
        if ray_address:
            values["ray"] = {"address": ray_address}
        for server in self._config.servers:
            values[server.name][server.type][server.folder].update(host=server.host, port=ports[server.name])
        if not self._gym_folders:
            return values
        values[gym.RAY_ADDRESS] = ray_address
        return gym.with_defaults(values, self._gym_folders[0], list(ports.values()))


def _reserve(name: str, host: str, port: int | None) -> socket.socket:
    """Hold `port`, or a free one. If a stranger has it, its answers must not pass for our server's."""
    try:
        return socket.create_server(
            (host, port or 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise InputError(f"{name} cannot listen on {host}:{port or 'any port'}: {cause}") from error


def _start_ray(settings: RaySettings, python: str, supervisor: Supervisor, deadline: float) -> dict[str, str]:
    """Start or join a cluster from a child, and return the variables with which `ray.init()` finds it."""
    variables = {"RAY_USAGE_STATS_ENABLED": "0"}
    if settings.address is None:
        # Despite its name, this is what keeps Ray on loopback on Linux too.
        variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    with tempfile.TemporaryDirectory() as scratch:
        address, own = Path(scratch, "address"), variables | {"ROLLSCOPE_RAY": settings.model_dump_json()}
        child = supervisor.start("ray", [python, "-P", local_ray.__file__, str(address)], Path.cwd(), own)
        supervisor.wait_for_each("Starting", [child], lambda _: address.exists(), deadline)
        return variables | {"RAY_ADDRESS": address.read_text()}
