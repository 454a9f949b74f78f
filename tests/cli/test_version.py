import json
import os
import platform
import subprocess
import sys
from importlib import metadata

import psutil
import pytest

from rollscope.cli import main
from rollscope.cli import version as command


def test_json_describes_this_machine(capsys):
    assert main(["version", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["rollscope"] == metadata.version("rollscope")
    assert report["python"] == platform.python_version()
    assert report["dependencies"]["jax"] == metadata.version("jax")
    assert report["jax_devices"][0].startswith("cpu:0")
    assert 1 <= report["cpus"] <= psutil.cpu_count()
    assert report["memory_gib"] == pytest.approx(psutil.virtual_memory().total / 2**30, abs=0.1)


def test_an_absent_package_is_listed(capsys, monkeypatch):
    monkeypatch.setattr(command, "_DEPENDENCIES", ("no-such-package",))
    assert main(["version"]) == 0
    assert capsys.readouterr().out.splitlines()[-1].split() == ["no-such-package", "not", "installed"]


@pytest.mark.heavy
def test_a_broken_jax_is_reported():
    variables = os.environ | {"JAX_PLATFORMS": "abacus"}
    output = subprocess.check_output([sys.executable, "-m", "rollscope", "version", "--json"], env=variables)
    assert "abacus" in json.loads(output)["jax_error"]
