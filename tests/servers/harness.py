"""Run the real command in a scratch project, and find whatever it leaves behind."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import yaml

PATIENCE = 90  # for a loaded machine; nothing waits this long when it works

# Every test server notes its pid, port and variables, and starts a grandchild that must not outlive it.
PRELUDE = """
import http.server, json, os, signal, subprocess, sys, time
from pathlib import Path

helper = subprocess.Popen(["sleep", "600"], process_group=0)
given = {name: value for name, value in os.environ.items() if name.startswith("ROLLSCOPE_")}
Path("draft").write_text(json.dumps({"pids": [os.getpid(), helper.pid], "python": sys.prefix, **given}))
Path("draft").replace("seen.json")

def serve():
    address = given["ROLLSCOPE_HOST"], int(given["ROLLSCOPE_PORT"])
    http.server.HTTPServer(address, http.server.BaseHTTPRequestHandler).serve_forever()
"""


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


class Project:
    def __init__(self, root):
        self.root, self.config, self.variables, self._started = root, {}, {}, []

    def add_server(self, name, code="serve()", **settings):
        folder = self.root / "resources_servers" / name
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "app.py").write_text(PRELUDE + code)
        self.config[name] = {"resources_servers": {name: {"entrypoint": "app.py", **settings}}}
        return folder

    def start(self, *arguments):
        process = subprocess.Popen(
            [sys.executable, "-m", "rollscope", *map(str, arguments)],
            cwd=self.root,
            env=os.environ | self.variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self._started.append(process)
        return process

    def run(self, *arguments):
        return self.finish(self.start(*arguments))

    def finish(self, process):
        output, _ = process.communicate(timeout=PATIENCE)
        return process.returncode, output

    def launch(self, *options):
        (self.root / "config.yaml").write_text(yaml.safe_dump(self.config))
        return self.start("servers", "up", "config.yaml", *options)

    def up(self, *options):
        return self.when_ready(self.launch(*options))

    def when_ready(self, launcher):
        def is_ready():
            assert launcher.poll() is None, launcher.stdout.read()
            return self.record().get("ready") and self.record()["launcher"]["pid"] == launcher.pid

        eventually(is_ready)
        return launcher

    def record(self):
        with suppress(FileNotFoundError):
            return json.loads((self.root / ".rollscope/launch.json").read_text())
        return {}

    def seen(self, name):
        file = self.root / "resources_servers" / name / "seen.json"
        eventually(file.exists)
        return json.loads(file.read_text())

    def assert_nothing_left(self, *names):
        for seen in map(self.seen, names):
            assert not any(map(is_running, seen["pids"]))
            socket.create_server(("127.0.0.1", int(seen["ROLLSCOPE_PORT"]))).close()
            assert not (self.root / seen["ROLLSCOPE_CONFIG"]).exists()
        assert not self.record()

    def close(self):
        for process in self._started:
            if process.poll() is None:
                process.terminate()
                self.finish(process)
            process.stdout.close()
        if self.record():
            self.run("servers", "down")
