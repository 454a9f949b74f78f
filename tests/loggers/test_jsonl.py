import json
import math

import pytest

from rollscope.core.errors import InputError
from rollscope.core.host.delivery import Delivery
from rollscope.core.records import Record
from rollscope.loggers import Alarm, Histogram, JsonlLogger, RunInfo, Table, Video, read_jsonl

# As the first release wrote it. Every later one must read it.
FORMAT_1 = (
    '{"format":1,"step":5,"run":1,"num_runs":2,"scalars":{"é":0.5,"low":"-Infinity"},'
    '"histograms":{"h":{"edges":[0.0,1.0],"counts":[3]}},'
    '"tables":{"t":{"columns":["a"],"rows":[["NaN"],[{"float":"Infinity"}],[null]],"note":"n"}},'
    '"media":{"v":{"gif":"R0lG","width":2,"height":1},"s":"text"},"alarms":[{"name":"a","message":"m"}],'
    '"start":{"config":{},"total_steps":null,"id":"abc","resume_step":null}}\n'
)
RECORD = Record(
    5,
    {"é": 0.5, "low": -math.inf},
    {"h": Histogram((0.0, 1.0), (3,))},
    {"t": Table(("a",), (("NaN",), (math.inf,), (None,)), "n")},
    {"v": Video(b"GIF", 2, 1), "s": "text"},
    [Alarm("a", "m")],
    run=1,
    num_runs=2,
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "metrics.jsonl"


def test_a_record_comes_back_whole_from_strict_json(path):
    with Delivery([JsonlLogger(path)], RunInfo()) as delivery:
        delivery.send(RECORD)
    json.loads(path.read_bytes(), parse_constant=pytest.fail)
    assert read_jsonl(path) == [RECORD]


def test_a_record_that_was_filled_by_hand_does_not_spoil_the_file(path):
    table = Table({"a": 1}.keys(), ((1,),), note=None)
    with Delivery([JsonlLogger(path)], RunInfo()) as delivery:
        delivery.send(Record(1, {"solved": True}, tables={"t": table}))
    assert read_jsonl(path) == [Record(1, {"solved": 1.0}, tables={"t": Table(("a",), ((1,),), None)})]


def test_a_users_table_with_cells_of_other_types_does_not_spoil_the_file(path):
    record = Record(1, tables={"t": Table((0, "b"), (([1, 2], {"a": 1}),))})
    with Delivery([JsonlLogger(path)], RunInfo()) as delivery:
        delivery.send(record)
    assert read_jsonl(path) == [record]


def test_lone_surrogates_come_back_wherever_they_stand(path):
    odd = "a\ud800"
    tables = {odd: Table((odd,), ((odd,), (math.inf,)), odd)}
    record = Record(1, {odd: math.inf}, {odd: RECORD.histograms["h"]}, tables, {odd: odd}, [Alarm(odd, odd)])
    record.media["v"], record.group = RECORD.media["v"], odd
    # Without a `Delivery`, which would log the alarm: xdist cannot pass on a report with a surrogate.
    logger = JsonlLogger(path)
    logger.start(RunInfo())
    logger.write(record)
    logger.close()
    assert read_jsonl(path) == [record]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_format_1_opens_as_editors_save_it(path, encoding, newline):
    path.write_text(FORMAT_1 * 2 + "\n", encoding=encoding, newline=newline)
    assert read_jsonl(path) == [RECORD] * 2


def test_the_last_line_may_be_cut_anywhere(path):
    line = FORMAT_1.encode()
    for end in range(len(line) - 1):
        path.write_bytes(line + line[:end])
        assert read_jsonl(path) == [RECORD]


def test_a_resume_after_a_cut_loses_no_bytes(path):
    before = (FORMAT_1 + FORMAT_1[:30]).encode()
    path.write_bytes(before)
    with Delivery([JsonlLogger(path)], RunInfo(resume_step=4)) as delivery:
        delivery.send(Record(6))
    assert path.read_bytes().startswith(before)
    assert read_jsonl(path) == [Record(6)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a,b\n", "line 2: not one record"),
        ('{"format":1,"st\n{"format":1}\n', "line 2: not one record"),
        (FORMAT_1.replace("\n", ",\n"), "line 2: not one record"),
        ('{"format":1,}\n', "line 2: not one record"),
        ('{"step":1}\n', "line 2: not a rollscope record"),
        ('{"format":1}\n', "line 2.*missing required field `step`"),
        ('{"format":2}\n', "line 2.*newer rollscope"),
    ],
)
def test_other_damage_names_the_line(path, text, cause):
    path.write_text(FORMAT_1 + text, encoding="utf-8")
    with pytest.raises(InputError, match=cause):
        read_jsonl(path)
