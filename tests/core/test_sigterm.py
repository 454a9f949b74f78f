"""SIGTERM to a loop of one's own."""

import signal

import pytest

from rollscope import Monitor, Reporter
from rollscope.loggers import read_jsonl
from tests.helpers import output_of, python

LOOP = """
import signal, sys
from rollscope import Monitor, Reporter
from rollscope.loggers import JsonlLogger

with Reporter(Monitor([]), JsonlLogger(sys.argv[1])) as reporter:
    for step in range(50):
        reporter.log({"x": step}, step)
    signal.raise_signal(signal.SIGTERM)
    reporter.log({"x": -1}, 50)
"""


@pytest.mark.heavy
def test_queued_records_are_written(tmp_path):
    output_of(python("-c", LOOP, tmp_path / "m.jsonl"), 143)
    assert [record.scalars["x"] for record in read_jsonl(tmp_path / "m.jsonl")] == list(range(50))


def test_a_handler_of_ones_own_stays_and_ours_leaves():
    before = signal.getsignal(signal.SIGTERM)
    try:
        for handler in (print, signal.SIG_DFL):
            signal.signal(signal.SIGTERM, handler)
            with Reporter(Monitor([]), []):
                assert (signal.getsignal(signal.SIGTERM) is handler) == (handler is print)
            assert signal.getsignal(signal.SIGTERM) is handler
    finally:
        signal.signal(signal.SIGTERM, before)
