"""What NeMo Gym's servers and clients are given. Those that need a Ray cluster are in test_ray.py."""

import json
import platform
import socket
import subprocess
from pathlib import Path

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from rollscope.cli import main
from rollscope.core.errors import InputError
from rollscope.core.masking import Masker
from rollscope.servers import gym
from rollscope.servers.config import load_config
from rollscope.servers.folders import build_environments, python_of
from rollscope.servers.head import head_server
from rollscope.servers.supervisor import Supervisor

KEY = "sk-for-the-servers-alone"
ASKS_THE_HEAD = """
import httpx, yaml
config = yaml.safe_load(os.environ["NEMO_GYM_CONFIG_DICT"])
print(config)
head = "http://{host}:{port}/global_config_dict_yaml".format(**config["head_server"])
shown = yaml.safe_load(httpx.get(head, trust_env=False).json())
Path("gym.json").write_text(json.dumps([os.environ["NEMO_GYM_CONFIG_PATH"], config, shown]))
serve()
"""


def as_gym_reads(text):
    return OmegaConf.to_container(OmegaConf.create(text), resolve=True)


@pytest.mark.heavy
def test_a_server_gets_the_secrets_and_the_open_route_does_not(project):
    folder = project.add_server("reader", ASKS_THE_HEAD, api_key="${policy_api_key}")
    project.add_server("plain", "assert not any(name.startswith('NEMO') for name in os.environ); serve()")
    Path("env.yaml").write_text(f"policy_api_key: {KEY}")
    project.up()
    name, config, shown = json.loads((folder / "gym.json").read_text())
    own = {"entrypoint": "app.py", "host": "127.0.0.1", "port": int(project.seen("reader")["ROLLSCOPE_PORT"])}
    assert config[name]["resources_servers"]["reader"] == own | {"api_key": KEY}
    assert shown[name]["resources_servers"]["reader"] == own | {"api_key": "***"}
    assert "'api_key': '***'" in Path(".rollscope/logs/reader.log").read_text()
    assert not [file for file in Path(".rollscope").rglob("*.*") if KEY in file.read_text()]


def test_only_the_login_opens_the_private_page():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        with head_server(listener, {"/page": "masked"}, "me:right", {"/page": "whole"}):
            hosts = "127.0.0.1", "me:wrong@127.0.0.1", "me:right@127.0.0.1"
            pages = [httpx.get(f"http://{host}:{port}/page", trust_env=False).json() for host in hosts]
    assert pages == ["masked", "masked", "whole"]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from(["\\", "${", "}", "$", "a", " ", "1e-3", "no", "é😀", "\n", "'"])).map("".join)
)
def test_text_reaches_a_server_as_it_is(text):
    assert as_gym_reads(gym.as_yaml({"a": [{"b": text}]})) == {"a": [{"b": text}]}


def test_a_configuration_too_large_for_a_variable_is_named():
    with pytest.raises(InputError, match="start fewer servers"):
        gym.variables_for("agent", {"prompt": "x" * 2**17})


@pytest.mark.parametrize(
    ("file", "text", "expected"),
    [
        ("app.py", "from nemo_gym.server_utils import request", True),
        ("helper.py", "def f():\n    import nemo_gym", True),
        ("requirements.txt", "-e nemo-gym[dev] @ ../../", True),
        ("pyproject.toml", 'dependencies = ["httpx", "nemo-gym[dev]"]', True),
        ("app.py", "# Ported from nemo_gym\nimport nemo_gymnastics", False),
        ("requirements.txt", "# nemo-gym is not needed", False),
    ],
)
def test_a_folder_that_uses_the_library_is_known(tmp_path, file, text, expected):
    (tmp_path / file).write_text(text)
    assert gym.uses_gym(tmp_path) is expected


@pytest.mark.parametrize(
    ("override", "address"),
    [("ray=false", None), ("ray_head_node_address=local", None), ("ray_head_node_address=node:1", "node:1")],
)
def test_a_server_is_never_left_to_start_a_cluster(project, override, address):
    Path("empty.yaml").touch()
    assert gym.ray_settings(load_config(["empty.yaml", override])).address == address


def test_defaults_are_added_and_an_agents_own_setting_stays(project):
    agents = {"a": {}, "b": {"skip_verification": False}}
    values = {name: {"responses_api_agents": {"simple": own}} for name, own in agents.items()}
    full = gym.with_defaults(values | {"skip_verification": True, "cache_dir": "c"}, project.root / "x", [80])
    assert [full[name]["responses_api_agents"]["simple"]["skip_verification"] for name in "ab"] == [
        True,
        False,
    ]
    assert (full["cache_dir"], full["results_dir"]) == (
        str(project.root / "c"),
        str(project.root / "results"),
    )
    assert (full["dry_run"], full["disallowed_ports"]) == (False, [80])


@pytest.mark.slow
def test_an_environment_has_the_shared_requirements_and_the_overrides(project):
    folder = project.add_server("own")
    (folder / "app.py").write_text("import nemo_gym")
    (folder / "requirements.txt").write_text("idna==0.0.0.1\n")
    (folder / "overrides.txt").write_text("idna\n")
    for shared in ("iniconfig", "six"):
        values = {"python_version": platform.python_version(), "head_server_deps": [shared]}
        with Supervisor(project.root, Masker(), grace=1) as supervisor:
            build_environments([folder], supervisor, values)
        subprocess.run([python_of(folder), "-c", f"import idna, pip, {shared}"], check=True)


@pytest.fixture
def accepted(project):
    """The least that Gym accepts."""
    data = Path("resources_servers/least/data")
    data.mkdir(parents=True)
    (data / "example.jsonl").write_text('{"question": 1}\n' * 5)
    (data / "example_rollouts.jsonl").write_text("placeholder\n" * 5)
    (data / "example_metrics.json").write_text('{"Number of examples": 5}')
    return data


def test_what_gym_accepts_passes_with_warnings(accepted, capsys):
    Path("responses_api_agents/agent/data").mkdir(parents=True)
    Path("responses_api_agents/agent/data/example.jsonl").write_text("{}\n")
    Path("responses_api_agents/agent.egg-info").mkdir()
    assert main(["servers", "validate", "--all"]) == 0
    shown = capsys.readouterr()
    assert "warning: responses_api_agents/agent/data/example.jsonl:1: responses_create_params" in shown.err
    assert "2 passed" in shown.out
    assert "warning: resources_servers/least/data/example_rollouts.jsonl:1: not a JSON object" in shown.err


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("example.jsonl", "{}\n" * 4),
        ("example_rollouts.jsonl", ""),
        ("example_metrics.json", '{"Number of examples": 4}'),
        ("example_metrics.json", "[]"),
        ("metrics_conflict.json", ""),
    ],
)
def test_what_gym_refuses_fails(accepted, file, text):
    (accepted / file).write_text(text)
    assert main(["servers", "validate", "--all"]) == 1
