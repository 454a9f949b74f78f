"""Run `rollscope view` as a user does."""

import re
import signal
import subprocess
import sys
from contextlib import contextmanager


@contextmanager
def viewing(*arguments, stdin=None):
    """Yield the address that the command prints, then stop it with Ctrl-C and check that it went quietly."""
    command = [sys.executable, "-m", "rollscope", "view", *map(str, arguments)]
    with subprocess.Popen(
        command, stdin=stdin, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as view:
        try:
            address = re.search(r"http://\S+", view.stdout.readline())
            assert address, view.stderr.read()
            yield address[0]
            view.send_signal(signal.SIGINT)
            assert view.communicate(timeout=20) == ("", "")
        finally:
            view.kill()
