import threading

import pytest

from rollscope.core.errors import InputError
from rollscope.core.host import delivery as delivery_module
from rollscope.core.host.delivery import MAX_RECORDS, Delivery
from rollscope.core.records import Record
from rollscope.loggers import Alarm, ConsoleLogger, JsonlLogger, MemoryLogger, RunInfo, Video


class Gated(MemoryLogger):
    patience = 0.05

    def __init__(self):
        super().__init__()
        self.gate, self.entered, self.flushed = threading.Event(), threading.Event(), threading.Event()

    def write(self, record):
        self.entered.set()
        self.gate.wait()
        super().write(record)

    def flush(self):
        if len(self.records) == 2:
            self.flushed.set()


class FailsOnOddSteps(MemoryLogger):
    def write(self, record):
        if record.step % 2:
            raise OSError("out of ink")
        super().write(record)


def send(delivery, steps):
    for step in steps:
        delivery.send(Record(step))


def steps_of(logger):
    return [record.step for record in logger.records]


def test_a_burst_loses_nothing():
    logger = MemoryLogger()
    with Delivery([logger], RunInfo()) as delivery:
        send(delivery, range(50_000))
    assert steps_of(logger) == [*range(50_000)]
    assert delivery.dropped == 0
    assert delivery.busy_seconds > 0


def test_records_gather_until_a_flush_asks_for_them(monkeypatch):
    monkeypatch.setattr(delivery_module, "GATHER_SECONDS", 600)
    logger = Gated()
    logger.patience = 60
    logger.gate.set()
    with Delivery([logger], RunInfo()) as delivery:
        send(delivery, range(3))
        assert not logger.entered.wait(0.1)
        delivery.flush()
        assert steps_of(logger) == [0, 1, 2]


def test_a_burst_waits_for_a_logger_that_is_slow_to_begin():
    logger = Gated()
    logger.patience = 60
    threading.Timer(0.3, logger.gate.set).start()
    with Delivery([logger], RunInfo()) as delivery:
        send(delivery, range(3 * MAX_RECORDS))
    assert steps_of(logger) == [*range(3 * MAX_RECORDS)]


def test_a_blocked_logger_loses_its_oldest_records_and_harms_no_other(caplog):
    blocked, healthy = Gated(), MemoryLogger()
    with Delivery([blocked, healthy], RunInfo()) as delivery:
        send(delivery, [0])
        blocked.entered.wait()
        send(delivery, range(1, 3000))
        delivery.flush()
        assert steps_of(healthy) == [*range(3000)]
        blocked.gate.set()
    assert steps_of(blocked) == [0, *range(3000 - MAX_RECORDS, 3000)]
    assert delivery.dropped == 1999
    assert caplog.text.count("kept the run waiting") == 1
    assert "Gated lost 1,999 of 3,000 records" in caplog.text


def test_the_queue_is_bounded_in_bytes_too():
    blocked = Gated()
    video = Video(bytes(delivery_module.MAX_BYTES // 4), 1, 1)
    with Delivery([blocked], RunInfo()) as delivery:
        for step in range(20):
            delivery.send(Record(step, media={"video": video}))
        blocked.gate.set()
    assert len(blocked.records) <= 5
    assert delivery.dropped == 20 - len(blocked.records)


def test_flush_and_close_give_up_at_their_deadlines(caplog):
    blocked = Gated()
    delivery = Delivery([blocked], RunInfo())
    send(delivery, range(5))
    delivery.flush(timeout=0.01)
    delivery.close(timeout=0.01)
    delivery.close()
    assert delivery.dropped == 5
    assert caplog.text.count("did not flush") == caplog.text.count("did not close") == 1
    with pytest.raises(RuntimeError, match="closed"):
        send(delivery, [5])
    blocked.gate.set()


def test_a_failure_is_shown_once_and_later_records_are_tried(caplog):
    failing, healthy = FailsOnOddSteps(), MemoryLogger()
    with Delivery([failing, healthy], RunInfo()) as delivery:
        send(delivery, range(6))
    assert (steps_of(failing), len(healthy.records), delivery.dropped) == ([0, 2, 4], 6, 3)
    assert caplog.text.count("out of ink") == 1


def test_a_logger_is_flushed_though_no_further_record_arrives():
    logger = Gated()
    logger.gate.set()
    with Delivery([logger], RunInfo()) as delivery:
        send(delivery, range(2))
        assert logger.flushed.wait(30)


@pytest.mark.parametrize("logger_type", [MemoryLogger, ConsoleLogger])
def test_an_alarm_is_shown_exactly_once(logger_type, caplog, capsys):
    with Delivery([logger_type()], RunInfo()) as delivery:
        delivery.send(Record(7, alarms=[Alarm("nan", "100% broken")], run=1, num_runs=2))
    assert (caplog.text + capsys.readouterr().err).count("nan at step 7 of seed 1: 100% broken") == 1


def test_a_failed_start_leaves_nothing_that_fails_the_retry(tmp_path):
    logger = JsonlLogger(tmp_path / "metrics.jsonl")
    with pytest.raises(InputError, match="Cannot write"):
        Delivery([logger, JsonlLogger(tmp_path)], RunInfo())
    with Delivery([logger], RunInfo()) as delivery:
        send(delivery, [1])
    assert (tmp_path / "metrics.jsonl").read_text().count("\n") == 1


@pytest.mark.parametrize(
    ("loggers", "cause"),
    [("wandb", "Pass a list of"), ([MemoryLogger], "not a logger"), ([MemoryLogger()] * 2, "twice")],
)
def test_bad_loggers_are_named(loggers, cause):
    with pytest.raises(InputError, match=cause):
        Delivery(loggers, RunInfo())
