"""Signals to a loop of one's own."""

import signal
import sys

import pytest

from rollscope import Callback, Monitor, Reporter
from rollscope.loggers import MemoryLogger, read_jsonl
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


def test_a_handler_that_a_callback_sets_stays(request):
    class Handle(Callback):
        def on_report(self, record, reporter):
            signal.signal(signal.SIGTERM, print)

    before = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    request.addfinalizer(lambda: signal.signal(signal.SIGTERM, before))
    with Reporter(Monitor([Handle()]), []) as reporter:
        reporter.log({"x": 1})
    assert signal.getsignal(signal.SIGTERM) is print


INTERRUPTED = """
import os, random, signal, sys, threading
import jax, jax.numpy as jnp
from rollscope import MetricsCallback, Monitor, Reporter, Rollout
from rollscope.loggers import MemoryLogger

signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background inherits it ignored
rollout, rng, wrong = Rollout(jnp.ones((1, 1)), jnp.ones((1, 1), bool)), random.Random(0), []
for every in ("auto", 1):
    monitor = Monitor([MetricsCallback("episodes", report_every=every)])
    update = jax.jit(lambda state: monitor.drain(monitor.observe(state, rollout=rollout)))
    first = monitor.init(rollout=rollout)
    for attempt in range(101):  # the first compiles
        memory, state, begun, handed_over = MemoryLogger(), first, 0, 0
        number = (signal.SIGINT, signal.SIGTERM)[attempt % 2]
        try:
            with Reporter(monitor, memory) as reporter:
                while True:
                    if begun == 30:
                        threading.Timer(rng.uniform(0, 0.02), os.kill, (os.getpid(), number)).start()
                    state, packet = update(state)
                    begun += 1
                    reporter.report(packet)
                    handed_over += 1
                    if begun > 20_000:  # Python drops an exception that a signal raises in a finaliser
                        sys.exit()
        except (KeyboardInterrupt, SystemExit):
            counted = sum(record.scalars["episode/count"] for record in memory.records)
        if not (handed_over <= counted <= begun and counted == memory.records[-1].scalars["episode/total"]):
            wrong.append((every, handed_over, counted))
print("wrong:", wrong)
"""


@pytest.mark.heavy
def test_200_interrupts_at_random_moments_lose_and_repeat_nothing():
    assert "wrong: []" in output_of(python("-c", INTERRUPTED))


def test_a_callback_that_exits_does_not_take_its_record_with_it():
    class Exit(Callback):
        def on_report(self, record, reporter):
            sys.exit(3)

    memory = MemoryLogger()
    with pytest.raises(SystemExit), Reporter(Monitor([Exit()]), memory) as reporter:
        reporter.log({"x": 1}, 5)
    assert [record.scalars for record in memory.records] == [{"x": 1}]
