import io
from pathlib import Path

import pytest
import yaml

from rollscope.cli import main

BASE = """\
size: 1
agent:
  responses_api_agents:
    simple:
      entrypoint: app.py
      batch: ${size}
      model_server: {type: responses_api_models, name: model}
model:
  responses_api_models:
    vllm: {entrypoint: app.py, port: 8000}
"""
AGENT = "agent.responses_api_agents.simple"


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("base.yaml").write_text(BASE)


def resolved(capsys, *arguments):
    assert main(["config", *arguments]) == 0
    return yaml.safe_load(capsys.readouterr().out)


def test_files_merge_in_order_then_overrides_then_interpolation(capsys):
    Path("lr=3.yaml").write_text("size: 2\nother: 2")
    config = resolved(capsys, "size=3", "base.yaml", "lr=3.yaml", "+new.list=[1,2]")
    assert (config["size"], config["other"], config["new"]) == (3, 2, {"list": [1, 2]})
    assert config["agent"]["responses_api_agents"]["simple"]["batch"] == 3


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(capsys, encoding):
    Path("windows.yaml").write_text(BASE + "title: café", encoding=encoding, newline="\r\n")
    assert resolved(capsys, "windows.yaml") == resolved(capsys, "base.yaml") | {"title": "café"}


def test_an_ascii_terminal_gets_the_same_values(monkeypatch):
    monkeypatch.setattr("sys.stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert main(["config", "base.yaml", "title=café"]) == 0
    terminal.seek(0)
    assert yaml.safe_load(terminal)["title"] == "café"


def test_secrets_are_masked_by_name_and_wherever_they_are_copied(capsys, monkeypatch):
    monkeypatch.setenv("JUDGE_TOKEN", "from-the-environment")
    cases = {
        "policy_api_key": ("sk-123456", "***"),
        "password": (12, "***"),
        "headers": ({"X-Auth-Token": "abc", "Accept": "json"}, {"X-Auth-Token": "***", "Accept": "json"}),
        "apiKeys": (["one", "two"], ["***", "***"]),
        "flags": ("--key ${policy_api_key} -v", "--key *** -v"),
        "judge": ("${oc.env:JUDGE_TOKEN}", "***"),
        "database": ("postgres://me:p%40ss@db/x", "postgres://me:***@db/x"),
        "url": ("http://model/v1?api_key=qwerty&n=1", "http://model/v1?api_key=***&n=1"),
    }
    server = {"resources_servers": {"find_key": {"entrypoint": "app.py"}}}
    kept = {"max_tokens": 5, "eos_token": "</s>", "reward_key": "score", "hf_token": None, "find_key": server}
    Path("secrets.yaml").write_text(yaml.safe_dump(kept | {key: case[0] for key, case in cases.items()}))
    assert resolved(capsys, "secrets.yaml") == kept | {key: case[1] for key, case in cases.items()}


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("absent.yaml", "absent.yaml: No such file"),
        (
            f"{AGENT}.model_server.name=modle",
            "refers to 'modle', which is not among the servers: agent, model",
        ),
        (f"{AGENT}.model_server.type=resources_servers", "but it is one of responses_api_models"),
        (f"{AGENT}.port=70000", f"{AGENT}.port: Input should be less than or equal to 65535"),
        (f"{AGENT}.port=8000", "agent and model both ask for port 8000"),
        (f"{AGENT}.datasets=[{{name: a, type: b}}]", "datasets.0.jsonl_fpath: Field required"),
        ("agent.responses_api_agents.simpel.port=1", "expected exactly one folder, found simple, simpel"),
        ("x.resource_servers.x.entrypoint=app.py", "'resource_servers' is not a server type"),
        ("x.resources_servers.x.port=1", "x.resources_servers.x.entrypoint: Field required"),
        ("size=${nowhere}", "'nowhere' not found"),
        ("size=???", "Missing mandatory value"),
        ("size=[1,", "override size"),
        ("head_server.host=0.0.0.0", "head_server.host"),
        ("ray={address: auto, num_cpus: 2}", "address joins one"),
        ("ray.adress=x", "ray.adress"),
    ],
)
def test_a_wrong_setting_is_named(capsys, argument, message):
    assert main(["config", "base.yaml", argument]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b'a: 1\napi_key: "sk-private', "bad.yaml, line 2: not valid YAML"),
        (b"api_key: sk-private${", "api_key: bad `${...}`"),
        (b"api_key: sk-private\napi_key: x", "duplicate key"),
        (b"api_key: sk-private\nray: {num_cpus: '${api_key}'}", "ray.num_cpus"),
        ("a:\xa0sk-private\nb: 1".encode(), "no-break space"),
        (b"- sk-private", "expected a mapping"),
        (b"API_KEY=sk-private", "expected a mapping"),
        (b"api_key: sk-private\ntitle: caf\xe9", "UTF-8"),
    ],
)
def test_a_bad_file_is_named_without_quoting_its_secrets(capsys, text, message):
    Path("bad.yaml").write_bytes(text)
    assert main(["config", "bad.yaml"]) == 2
    shown = capsys.readouterr().err
    assert message in shown
    assert "sk-private" not in shown
