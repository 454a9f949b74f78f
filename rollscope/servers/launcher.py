"""`servers up`: start the servers of a configuration and stay with them until one ends or we are told to."""

import copy
import os
import socket
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import psutil
from pydantic_core import to_json

from rollscope.core.errors import InputError, require
from rollscope.core.masking import Masker
from rollscope.servers import gym
from rollscope.servers.config.schema import LOOPBACK, SERVER_TYPES, Config, Server
from rollscope.servers.folders import activation, build_environments, find_folder, python_of
from rollscope.servers.head import Head
from rollscope.servers.network import answers, reserve, url_of
from rollscope.servers.processes import Child, mask_own_arguments
from rollscope.servers.ray_cluster import start_ray
from rollscope.servers.state import CONFIG_VARIABLE, Instance, Launch, ProcessId, claim, log_folder
from rollscope.servers.supervisor import ChildError, Signalled, Supervisor
from rollscope.servers.terminal import print_table, say


class Launcher:
    def __init__(self, config: Config, state_dir: Path, *, timeout: float, grace: float) -> None:
        self._config, self._state_dir, self._timeout, self._grace = config, state_dir, timeout, grace
        self._head = Head()
        self._masker = Masker([config.values, {"password": self._head.password}])
        mask_own_arguments(self._masker)
        if not config.servers:
            raise InputError(
                f"the configuration has no servers: no entry holds one of {', '.join(SERVER_TYPES)}"
            )
        self._folders = {server.name: find_folder(server, config.files) for server in config.servers}
        self._gym_folders = list(filter(gym.uses_gym, self._folders.values()))
        # Given no cluster, each of Gym's servers would start one. Ours must have their Python and their Ray.
        self._ray = gym.ray_settings(config) if self._gym_folders else config.ray
        self._ray_python = python_of(self._gym_folders[0]) if self._gym_folders else sys.executable
        if self._ray and self._ray_python == sys.executable:
            require("ray", extra="ray")

    def run(self) -> int:
        """Return the exit status, once no child is left."""
        logs = log_folder(self._state_dir)
        supervisor = Supervisor(logs, self._masker, self._grace, self._remember)
        with claim(self._state_dir), supervisor, ExitStack() as stack:
            descriptor, private_config = tempfile.mkstemp(prefix="rollscope-", suffix=".json")  # mode 600
            os.close(descriptor)
            self._launch = Launch(
                launcher=ProcessId.of(os.getpid()), private_config=Path(private_config), grace=self._grace
            )
            stack.callback(self._launch.clean_up, self._state_dir)
            stack.callback(supervisor.stop_all)
            self._launch.write(self._state_dir)
            try:
                self._start(supervisor, stack)
                print_table(("name", "type", "address", "pid"), map(Instance.cells, self._launch.instances))
                say(f"{self._launch.summary()}\nLogs: {logs}\nStop with Ctrl-C or `rollscope servers down`.")
                supervisor.wait(lambda: False)
            except ChildError as error:
                say(f"rollscope: {error}")
            except Signalled as signalled:
                say("Stopping the servers.")
                return 0 if self._launch.ready else signalled.exit_status
            finally:
                self._launch.ready = False
                self._launch.write(self._state_dir)
        return 1

    def _start(self, supervisor: Supervisor, stack: ExitStack) -> None:
        config, launch = self._config, self._launch
        listeners = self._reserve_ports(stack)
        ports = {name: listener.getsockname()[1] for name, listener in listeners.items()}
        build_environments(self._folders.values(), supervisor, config.values)

        deadline = time.monotonic() + self._timeout
        shared = start_ray(self._ray, self._ray_python, supervisor, deadline) if self._ray else {}
        launch.ray_address = shared.get("RAY_ADDRESS")
        launch.head_url = url_of(LOOPBACK, ports["head_server"])
        values = self._with_addresses(ports)
        launch.private_config.write_bytes(to_json(values, indent=2))

        # The head server is first, since a server may ask it for the configuration as it starts.
        shown = self._masker.tree(values)
        pages = {
            "/server_instances": launch.instances,
            "/config": shown,
            gym.CONFIG_ROUTE: gym.as_yaml(shown),
        }
        private = {gym.CONFIG_ROUTE: gym.as_yaml(values)}
        stack.enter_context(self._head.serve(listeners["head_server"], pages, private))

        urls: dict[Child, str] = {}
        stack.callback(lambda: supervisor.stop(list(urls)))  # while Ray and the head server still answer them
        for server in config.servers:
            folder, port = self._folders[server.name], ports[server.name]
            variables = shared | self._variables(server, port, values)
            listeners[server.name].close()
            child = supervisor.start(
                server.name, [python_of(folder), str(folder / server.entrypoint)], folder, variables
            )
            urls[child] = url_of(server.host, port)
            launch.instances.append(
                Instance(name=server.name, type=server.type, url=urls[child], pid=child.pid)
            )
        launch.write(self._state_dir)

        supervisor.wait_for_each(list(urls), lambda child: answers(urls[child]), "Starting", deadline)
        launch.ready = True
        launch.write(self._state_dir)

    def _variables(self, server: Server, port: int, values: dict[str, Any]) -> dict[str, str]:
        folder = self._folders[server.name]
        if folder in self._gym_folders:
            values = values | {"head_server": values["head_server"] | {"host": self._head.host_with_login}}
        return {
            **activation(folder),
            **(gym.variables_for(server.name, values) if gym.reads_gym_variables(folder) else {}),
            "ROLLSCOPE_SERVER": server.name,
            "ROLLSCOPE_HOST": server.host,
            "ROLLSCOPE_PORT": str(port),
            CONFIG_VARIABLE: str(self._launch.private_config),
        }

    def _reserve_ports(self, stack: ExitStack) -> dict[str, socket.socket]:
        wanted = [("head_server", LOOPBACK, self._config.head.port)]
        wanted += [(server.name, server.host, server.port) for server in self._config.servers]
        wanted.sort(key=lambda each: each[2] is None)  # so that no free port is one that is asked for later
        return {name: stack.enter_context(reserve(name, host, port)) for name, host, port in wanted}

    def _with_addresses(self, ports: dict[str, int]) -> dict[str, Any]:
        values = copy.deepcopy(self._config.values)
        values["head_server"] = {"host": LOOPBACK, "port": ports["head_server"]}
        if self._launch.ray_address:
            values["ray"] = {"address": self._launch.ray_address}
        for server in self._config.servers:
            values[server.name][server.type][server.folder].update(host=server.host, port=ports[server.name])
        if not self._gym_folders:
            return values
        values[gym.RAY_ADDRESS] = self._launch.ray_address
        return gym.with_defaults(values, self._gym_folders[0], list(ports.values()))

    def _remember(self, child: Child) -> None:
        """Record the child, so that `down` finds it even if the launcher is killed outright."""
        with suppress(psutil.NoSuchProcess):
            self._launch.children.append(ProcessId.of(child.pid))
        self._launch.write(self._state_dir)
