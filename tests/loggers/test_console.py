import subprocess
import sys

from rollscope.core.host.delivery import Delivery
from rollscope.core.records import SUMMARY_RUN, Record
from rollscope.loggers import Alarm, ConsoleLogger, RunInfo

RETURN = "episode/return/mean"


def shown(capsys, loggers, records, **info):
    with Delivery(loggers, RunInfo(total_steps=200, **info)) as delivery:
        for record in records:
            delivery.send(record)
    assert delivery.dropped == 0
    return capsys.readouterr().err


def test_plain_lines_without_a_terminal_and_after_a_resume(capsys):
    logger = ConsoleLogger()
    text = shown(capsys, [logger], [Record(step, {RETURN: step / 2}) for step in range(101)])
    assert text.splitlines()[-2:] == [
        "step 100 of 200 (50%)  return 50",
        "Final score (the return over the last tenth of the steps): 47.50",
    ]
    text = shown(capsys, [logger], [Record(200, {"[b]own\x1b": 1.0})], resume_step=100)
    assert text == "step 200 of 200 (100%)  [b]own\\x1b 1\n"


def test_several_seeds_show_their_summary(capsys):
    summary = {RETURN: 2.0, f"{RETURN}/ci_low": 1.0, f"{RETURN}/ci_high": 3.0}
    records = [Record(8, summary, run=SUMMARY_RUN, num_runs=2), Record(8, {RETURN: 9.0}, run=1, num_runs=2)]
    assert "IQM of 2 seeds:  return 2 [1, 3]\n" in shown(capsys, [ConsoleLogger()], records)


def test_two_bars_at_once_give_the_terminal_back(capsys, monkeypatch):
    for name, value in {"TTY_COMPATIBLE": "1", "TTY_INTERACTIVE": "1", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    stderr = sys.stderr
    records = [Record(100, {RETURN: 7.0}, alarms=[Alarm("nan", "[/red] stays")])]
    text = shown(capsys, [ConsoleLogger(), ConsoleLogger()], records)
    assert text.count("[/red] stays") == 2
    assert "return 7" in text
    assert text.rindex("\x1b[?25h") > text.rindex("\x1b[?25l")  # the cursor is shown again
    assert sys.stderr is stderr


def test_importing_the_loggers_imports_no_tracker_and_no_jax():
    script = (
        "import sys, rollscope.loggers.folder; print({'jax', 'wandb', 'tensorboardX'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
