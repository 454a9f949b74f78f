import json
import os
import signal
import socket
import stat
import time
from pathlib import Path

import httpx
import psutil
import pytest

from rollscope.cli import main
from tests.servers.harness import eventually, is_running

IGNORE = "signal.signal(signal.{0}, lambda *_: print('ignored {0}'))\n"


@pytest.mark.heavy
def test_servers_start_together_and_are_listed(project, capsys):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    # Each waits for the other, so starting them one after another would never end.
    meet = "while not Path('../{}/seen.json').exists(): time.sleep(0.01)\nserve()"
    project.add_server("a", meet.format("b"), port=port)
    project.add_server("b", meet.format("a"), friend={"type": "resources_servers", "name": "a"})
    project.config["api_key"] = "sk-not-for-your-eyes"
    launcher = project.up()

    a, b = project.seen("a"), project.seen("b")
    assert (a["ROLLSCOPE_SERVER"], a["ROLLSCOPE_HOST"], a["ROLLSCOPE_PORT"]) == ("a", "127.0.0.1", str(port))
    private = Path(a["ROLLSCOPE_CONFIG"])
    assert stat.S_IMODE(private.stat().st_mode) == 0o600
    given = json.loads(private.read_text())
    assert given["api_key"] == "sk-not-for-your-eyes"
    assert given["b"]["resources_servers"]["b"]["port"] == int(b["ROLLSCOPE_PORT"])

    row = {"name": "a", "type": "resources_servers", "url": f"http://127.0.0.1:{port}", "pid": a["pids"][0]}
    with httpx.Client(base_url=project.record()["head_url"], trust_env=False) as head:
        assert head.get("/server_instances").json()[0] == row
        assert head.get("/config").json() == given | {"api_key": "***"}
        assert head.get("/config", headers={"host": "elsewhere.test"}).status_code == 400

    cells = list(map(str, row.values()))
    assert main(["servers", "status"]) == 0
    assert [*cells, "up"] in map(str.split, capsys.readouterr().out.splitlines())
    assert main(["servers", "up", "config.yaml"]) == 2
    assert "already up" in capsys.readouterr().err

    assert main(["servers", "down"]) == 0
    project.assert_nothing_left("a", "b")
    status, output = project.finish(launcher)
    assert status == 0
    assert cells in map(str.split, output.splitlines())
    assert (main(["servers", "status"]), main(["servers", "down"])) == (1, 0)


@pytest.mark.heavy
def test_a_crash_at_start_stops_the_others(project):
    project.add_server("good")
    project.add_server(
        "bad",
        "while not Path('../good/seen.json').exists(): time.sleep(0.01)\n"
        "print('[bold]no such model\\x1b]0;title\\x07'); sys.exit(3)",
    )
    status, output = project.finish(project.launch())
    assert status == 1
    assert "bad exited with code 3" in output
    assert r"[bold]no such model\x1b]0;title\x07" in output
    assert "no such model" in (project.root / ".rollscope/logs/bad.log").read_text()
    project.assert_nothing_left("good", "bad")


@pytest.mark.heavy
def test_a_later_crash_is_noticed_within_two_seconds(project):
    project.add_server("good")
    project.add_server("bad", "print('last words'); serve()")
    launcher = project.up()
    killed_at = time.monotonic()
    os.kill(project.seen("bad")["pids"][0], signal.SIGKILL)
    assert any("bad exited with code -9" in line for line in launcher.stdout)
    assert time.monotonic() - killed_at < 2
    assert "last words" in launcher.stdout.read()
    assert launcher.wait() == 1
    project.assert_nothing_left("good", "bad")


@pytest.mark.heavy
def test_a_server_that_never_answers_meets_the_deadline(project):
    listen = "import socket; s = socket.create_server(('127.0.0.1', int(given['ROLLSCOPE_PORT'])))\n"
    project.add_server("mute", listen + "print('loading'); time.sleep(600)")
    status, output = project.finish(project.launch("--timeout", 3))
    assert status == 1
    assert "Starting mute (0/1)" in output
    assert "mute did not answer" in output
    assert "loading" in output
    project.assert_nothing_left("mute")


@pytest.mark.heavy
def test_ignored_signals_escalate_to_sigkill(project):
    project.add_server("deaf", IGNORE.format("SIGINT") + IGNORE.format("SIGTERM") + "serve()")
    launcher = project.up("--grace", 0.7)
    launcher.send_signal(signal.SIGINT)
    assert project.finish(launcher)[0] == 0
    assert (
        (project.root / ".rollscope/logs/deaf.log").read_text().endswith("ignored SIGINT\nignored SIGTERM\n")
    )
    project.assert_nothing_left("deaf")


@pytest.mark.heavy
def test_a_second_ctrl_c_skips_the_grace_period(project):
    project.add_server("deaf", IGNORE.format("SIGINT") + IGNORE.format("SIGTERM") + "serve()")
    launcher = project.up("--grace", 600)
    launcher.send_signal(signal.SIGINT)
    eventually(lambda: "ignored" in (project.root / ".rollscope/logs/deaf.log").read_text())
    launcher.send_signal(signal.SIGINT)
    project.finish(launcher)
    project.assert_nothing_left("deaf")


def test_a_taken_port_starts_nothing(project):
    with socket.create_server(("127.0.0.1", 0)) as stranger:
        port = stranger.getsockname()[1]
        project.add_server("first")
        project.add_server("second", port=port)
        status, output = project.finish(project.launch())
    assert status == 2
    assert f"second cannot listen on 127.0.0.1:{port}: Address already in use" in output
    assert not list(project.root.rglob("*.log"))
    assert not project.record()


@pytest.mark.heavy
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_to_the_launcher_stops_everything(project, number, request):
    before = signal.signal(number, signal.SIG_DFL)  # under nohup, the launcher would inherit SIG_IGN
    request.addfinalizer(lambda: signal.signal(number, before))
    project.add_server("a", "away = subprocess.Popen(['sleep', '600'], start_new_session=True)\nserve()")
    launcher = project.up()
    family = psutil.Process(launcher.pid).children(recursive=True)
    assert len(family) == 3
    launcher.send_signal(number)
    assert project.finish(launcher)[0] == 0
    assert not any(is_running(process.pid) for process in family)
    project.assert_nothing_left("a")


def test_sigterm_during_the_start_stops_everything(project):
    project.add_server("slow", "time.sleep(600)")
    launcher = project.launch()
    project.seen("slow")
    launcher.terminate()
    assert project.finish(launcher)[0] == 128 + signal.SIGTERM
    project.assert_nothing_left("slow")


def test_down_finds_what_a_dead_server_of_a_killed_launcher_left(project):
    project.add_server("orphan")
    launcher = project.up()
    launcher.kill()
    launcher.wait()
    server, helper = project.seen("orphan")["pids"]
    os.kill(server, signal.SIGKILL)
    eventually(lambda: not is_running(server))
    assert is_running(helper)
    assert main(["servers", "down"]) == 0
    project.assert_nothing_left("orphan")


@pytest.mark.heavy
def test_down_clears_up_after_a_killed_launcher(project, capsys):
    project.add_server("orphan")
    launcher = project.up()
    launcher.kill()
    launcher.wait()
    assert main(["servers", "status"]) == 1
    assert "launcher was killed" in capsys.readouterr().err
    assert main(["servers", "down"]) == 0
    project.assert_nothing_left("orphan")


def test_down_spares_a_process_that_inherited_a_recorded_pid(project):
    project.add_server("a")
    project.up()
    stale = project.record() | {"private_config": str(project.root / "gone.json")}
    for process in (stale["launcher"], *stale["children"]):
        process["started"] -= 1000
    (project.root / "stale").mkdir()
    (project.root / "stale/launch.json").write_text(json.dumps(stale))
    assert main(["servers", "down", "--state-dir", "stale"]) == 0
    assert main(["servers", "status"]) == 0


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (None, "found no folder resources_servers/x"),
        ([], "app.py does not exist"),
        (["app.py", "pyproject.toml", "requirements.txt"], "both pyproject.toml and requirements.txt"),
    ],
)
def test_a_wrong_folder_is_named(project, capsys, files, message):
    Path("config.yaml").write_text("x: {resources_servers: {x: {entrypoint: app.py}}}")
    if files is not None:
        Path("resources_servers/x").mkdir(parents=True)
        for name in files:
            Path("resources_servers/x", name).touch()
    assert main(["servers", "up", "config.yaml"]) == 2
    assert message in capsys.readouterr().err
