"""The base install, in a clean environment outside the checkout."""

import subprocess
import sys

import pytest
from uv import find_uv_bin

from rollscope.loggers import read_jsonl
from tests.helpers import ROOT

pytestmark = pytest.mark.slow

ROLLOUTS = ROOT / "examples/data/rollouts.jsonl"


def run(*command, cwd, status=0):
    done = subprocess.run([*map(str, command)], cwd=cwd, capture_output=True, text=True, timeout=900)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module", params=["wheel", "git"])
def rollscope(request, tmp_path_factory):
    folder, uv = tmp_path_factory.mktemp(request.param), find_uv_bin()
    source = f"rollscope @ git+{ROOT.as_uri()}"
    if request.param == "wheel":
        run(uv, "build", "--wheel", "--out-dir", folder, ROOT, cwd=folder)
        (source,) = folder.glob("*.whl")
    run(uv, "venv", "--python", sys.executable, "env", cwd=folder)
    run(
        uv,
        "pip",
        "install",
        "--python",
        "env/bin/python",
        "--constraint",
        ROOT / "constraints.txt",
        source,
        cwd=folder,
    )
    assert list(folder.glob("env/lib/*/site-packages/rollscope/py.typed"))
    assert list(folder.glob("env/lib/*/site-packages/rollscope/__init__.pyi"))
    return folder / "env/bin/rollscope"


def test_train_and_profile(rollscope, tmp_path):
    run(rollscope, "train", "--total-steps", 4096, "--logdir", "run", cwd=tmp_path)
    assert [record.step for record in read_jsonl(tmp_path / "run/metrics.jsonl")] == [2048, 4096]
    assert "mixed" in run(rollscope, "profile", ROLLOUTS, "--logdir", "profile", cwd=tmp_path)
    assert "jax" in run(rollscope, "version", cwd=tmp_path)


def test_each_extra_says_what_to_install(rollscope, tmp_path):
    (tmp_path / "a.yaml").write_text("a: 1")
    commands = [
        ("viewer", ["view", ROLLOUTS]),
        *(
            ("servers", words)
            for words in (["servers", "up", "a.yaml"], ["config", "a.yaml"], ["collect", ROLLOUTS])
        ),
        *(
            (name, ["train", "--env", f"{name}:x"])
            for name in ("gymnax", "brax", "playground", "jaxmarl", "gymnasium", "ray")
        ),
    ]
    for extra, words in commands:
        assert f'pip install ".[{extra}]"' in run(rollscope, *words, cwd=tmp_path, status=2)
