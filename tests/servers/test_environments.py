import sys

import pytest

from rollscope.cli import main

pytestmark = pytest.mark.slow

PYPROJECT = '[project]\nname = "server"\nversion = "1"\nrequires-python = ">=3.11"\ndependencies = ["{}"]\n'


@pytest.mark.parametrize(("file", "text"), [("requirements.txt", "{}\n"), ("pyproject.toml", PYPROJECT)])
def test_an_environment_is_reused_until_its_file_changes(project, file, text):
    folder = project.add_server("own", "import iniconfig; serve()")
    project.add_server("plain")
    (folder / file).write_text(text.format("iniconfig"))
    project.up()
    assert project.seen("own")["python"] == str(folder / ".venv-rollscope")
    assert project.seen("plain")["python"] == sys.prefix
    main(["servers", "down"])

    marker = folder / ".venv-rollscope/marker"
    marker.touch()
    project.up()
    main(["servers", "down"])
    assert marker.exists()

    (folder / file).write_text(text.format("idna"))
    status, output = project.finish(project.launch())
    assert status == 1
    assert "No module named 'iniconfig'" in output
    assert not marker.exists()


def test_a_failed_build_is_shown_and_not_taken_for_done(project):
    (project.add_server("own") / "requirements.txt").write_text("not a requirement !\n")
    for _ in range(2):
        status, output = project.finish(project.launch())
        assert status == 1
        assert "own.environment exited with code" in output
        assert "requirements.txt" in output


def test_tests_run_in_the_folders_environment(project):
    main(["servers", "init", "quiz"])
    (project.root / "quiz/requirements.txt").write_text("httpx\nstarlette\nuvicorn\n")
    check = "import sys\ndef test_prefix(): assert sys.prefix.endswith('.venv-rollscope')"
    (project.root / "quiz/tests/test_prefix.py").write_text(check)
    assert main(["servers", "test", "quiz"]) == 0
