"""What watching costs CleanRL's CartPole and RSL-RL. Run it in the environment of `make test-sb3`.

CleanRL is measured when ROLLSCOPE_CLEANRL names a clone of it.
"""

import contextlib
import io
import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import wait
from pathlib import Path

import numpy as np
import torch

from benchmarks.measuring import ratios, row, spread

OPEN = contextlib.ExitStack()
ADDED = {
    "    for iteration in range": """\
    from rollscope.integrations.torch import watch
    scope = OPEN.enter_context(watch(agent, optimizer, *everything(), config=args, total_steps=500_000))
""",
    "            next_done = np.logical_or": """\
            scope.step(reward, terminations, truncations, infos)
""",
    "\n            if args.target_kl": """\
                scope.minibatch(
                    {"actor": pg_loss, "critic": v_loss, "total": loss},
                    log_ratio=logratio, log_prob=newlogprob, clip_range=args.clip_coef, entropy=entropy,
                    value=newvalue, old_value=b_values[mb_inds], value_target=b_returns[mb_inds],
                    advantage=mb_advantages,
                )
""",
    "        y_pred, y_true": """\
        scope.update(
            obs=obs, action=actions, log_prob=logprobs, value=values, value_target=returns,
            advantage=advantages,
        )
""",
}


def everything():
    from rollscope import ALL, MetricsCallback
    from rollscope.loggers import TensorBoardLogger

    return [TensorBoardLogger(tempfile.mkdtemp(dir="."))], MetricsCallback(ALL, report_every="auto")


def cleanrl(is_watched):
    """Turn the script into a generator, which gives its scope after each iteration."""
    source = (Path(os.environ["ROLLSCOPE_CLEANRL"]) / "cleanrl" / "ppo.py").read_text("utf-8")
    for line, added in ADDED.items() if is_watched else ():
        source = source.replace(line, added + line)
    source = source.replace('if __name__ == "__main__":', "def iterations():")
    source = source.replace("import tyro", "").replace("tyro.cli(Args)", "Args()")
    source = re.sub(r'print\("SPS:.*', "yield scope" if is_watched else "yield", source)
    names = {"__file__": "ppo.py", "everything": everything, "OPEN": OPEN}
    exec(source, names)
    return names["iterations"]()


def rsl_rl(is_watched):
    """Use the sizes of Isaac Lab's flat locomotion tasks, with an env that costs almost nothing."""
    from benchmarks.rsl_rl_task import make_runner

    runner, scope = make_runner(4096, 12, 1000, (128, 128, 128), counts=False), None
    if is_watched:
        from rollscope.integrations.rsl_rl.hooks import watching
        from rollscope.integrations.shared.coverage import RSL_RL
        from rollscope.integrations.shared.relay import Relay

        scope = OPEN.enter_context(watching(runner, Relay(*everything(), RSL_RL), 1500))
    while True:
        runner.learn(1)
        yield scope


def timed(work):
    start = np.array([time.perf_counter(), time.process_time()])
    work()
    return [time.perf_counter(), time.process_time()] - start


def one_round(plain, watched, scope, iterations):
    """Let the loops take turns, so that the machine's drift hits both alike. Give their wall and CPU seconds.

    The monitor takes the updates of a round as one batch, during the first iteration of the next.
    """
    worker, reporter = scope._worker, scope._relay.reporter

    def with_batch():
        worker.start_batch()
        next(watched)
        wait(worker._batch)
        reporter.flush()

    worker._next_batch, seconds = math.inf, np.zeros((2, 2))
    for iteration in range(iterations):
        with reporter.paused():  # or "auto" would count this time, and report twice as often
            seconds[0] += timed(lambda: next(plain))
        seconds[1] += timed(lambda: next(watched)) if iteration else timed(with_batch)
    return seconds


def first_iteration(name, is_watched):
    command = [sys.executable, "-m", "benchmarks.pytorch", "--first", name, str(int(is_watched))]
    output = subprocess.run(command, capture_output=True, text=True, check=True, cwd=HOME).stdout
    return tuple(map(float, output.split()[-2:]))


def measure(name, rounds, iterations):
    with contextlib.redirect_stdout(io.StringIO()):
        loops = LOOPS[name](False), LOOPS[name](True)
        scope = next(loops[1])
        wait(scope._worker._batch)  # while the monitor compiles
        found = np.array([one_round(*loops, scope, iterations) for _ in range(1 + rounds)][1:])
    first = {is_watched: first_iteration(name, is_watched) for is_watched in (False, True)}
    for clock, label in enumerate(("wall", "CPU")):
        plain, watched = found[:, :, clock].T
        milliseconds = [1000 * each / iterations for each in plain]
        more = first[True][clock] - first[False][clock]
        row(
            f"{name}, {label} time", spread(milliseconds, 0), spread(ratios(watched, plain), 3), f"{more:.1f}"
        )
    OPEN.close()


LOOPS, HOME = {"cleanrl": cleanrl, "rsl_rl": rsl_rl}, Path(__file__).parents[1]

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    sys.path.insert(0, str(HOME))
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        if sys.argv[1:2] == ["--first"]:
            start = time.perf_counter(), time.process_time()
            next(loop := LOOPS[sys.argv[2]](sys.argv[3] == "1"))
            print(time.perf_counter() - start[0], time.process_time() - start[1], flush=True)
            shutil.rmtree(folder, ignore_errors=True)  # the event writers are still at work
            os._exit(0)  # without waiting for the monitor to compile
        row("Loop", "Milliseconds an iteration", "Watched ÷ unwatched", "More seconds to the first's end")
        names = sys.argv[1:] or ["cleanrl"] * ("ROLLSCOPE_CLEANRL" in os.environ) + ["rsl_rl"]
        for name in names:
            measure(name, *((12, 14) if name == "cleanrl" else (4, 1)))
