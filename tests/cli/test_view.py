import socket
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import pytest

from rollscope.cli import main
from tests.datasets.files import EXAMPLE_ROLLOUTS, rollout, write
from tests.viewer.serving import viewing


def test_it_takes_the_next_free_port_and_answers_only_to_local_names():
    with ExitStack() as stack:
        with suppress(OSError):  # held by someone else serves as well
            stack.enter_context(socket.create_server(("127.0.0.1", 7860)))
        address = stack.enter_context(viewing("-", stdin=stack.enter_context(Path(EXAMPLE_ROLLOUTS).open())))
        client = stack.enter_context(httpx.Client(base_url=address, trust_env=False))
        assert client.base_url.host == "127.0.0.1"
        assert 7860 < client.base_url.port < 7960
        page = client.get("/rollouts/108", headers={"Host": "localhost:9000"})
        assert "A shop has" in page.text
        assert "default-src 'none'" in page.headers["Content-Security-Policy"]
        for foreign in ("other.invalid", "127.0.0.1.other.invalid:7860"):
            assert client.get("/", headers={"Host": foreign}).status_code == 400


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([], [], "It is empty"),
        (["Placeholder"], [], "r:1: not a JSON object"),
        ([{"colour": "red"}], [], "Keys found: colour"),
        ([rollout(0, 1), "oops"], ["--strict"], "r:2"),
        ([rollout(0, 1)], ["missing"], "No such file"),
    ],
)
def test_a_file_with_nothing_to_show_is_refused(rows, options, message, tmp_path, capsys):
    assert main(["view", write(tmp_path / "r", rows), *options, "--port", "0"]) == 2
    assert message in capsys.readouterr().err


def test_a_port_that_was_asked_for_is_not_swapped(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["view", EXAMPLE_ROLLOUTS, "--port", str(taken.getsockname()[1])]) == 2
    assert "is in use" in capsys.readouterr().err


def test_without_the_extra_it_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert main(["view", EXAMPLE_ROLLOUTS]) == 2
    assert "[viewer]" in capsys.readouterr().err
