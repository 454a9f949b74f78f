"""How long the command and the import take, with Python's own start."""

import subprocess
import sys
from functools import partial

from benchmarks.measuring import interleaved, row, seconds, spread

COMMANDS = {
    "rollscope --help": ["-m", "rollscope", "--help"],
    "rollscope train --help": ["-m", "rollscope", "train", "--help"],
    "import rollscope": ["-c", "import rollscope"],
}

if __name__ == "__main__":
    run = partial(subprocess.run, check=True, stdout=subprocess.DEVNULL)
    runs = {
        name: partial(seconds, partial(run, [sys.executable, *words])) for name, words in COMMANDS.items()
    }
    for name, times in interleaved(runs, 9).items():
        row(f"`{name}`, seconds", spread(times))
