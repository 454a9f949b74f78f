import errno
import fcntl
import subprocess
import sys

import pytest

from rollscope.core.errors import InputError
from rollscope.loggers.files import Claim


@pytest.fixture(params=["file", "folder"])
def path(request, tmp_path):
    (tmp_path / "file").write_text("the user's")
    yield tmp_path / "file" if request.param == "file" else tmp_path
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"file": "the user's"}


def holder(path, then):
    script = f"import os, sys\nfrom rollscope.loggers.files import Claim\nclaim = Claim(sys.argv[1])\n{then}"
    return subprocess.Popen(
        [sys.executable, "-c", script, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )


def test_a_killed_process_frees_its_claim(path):
    with holder(path, "print('held', flush=True); sys.stdin.read()") as process:
        assert process.stdout.readline() == "held\n"
        with pytest.raises(InputError, match="Another run"):
            Claim(path)
        process.kill()
    Claim(path).release()


def test_a_forked_worker_does_not_keep_a_released_claim(path):
    then = "if os.fork(): claim.release(); print('released', flush=True)\nsys.stdin.read()"
    with holder(path, then) as process:
        assert process.stdout.readline() == "released\n"
        Claim(path).release()


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_still_works(path, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, "no locks here")

    monkeypatch.setattr(fcntl, "flock", refuse)
    for claim in (Claim(path), Claim(path)):
        claim.release()
