import json
import math
import random
import statistics
import tracemalloc

import pytest

from rollscope.core.errors import InputError
from rollscope.datasets import BadLines, aggregate_metrics
from rollscope.datasets.formats.conversation import conversation_of
from tests.datasets.files import each_sample, task, write


def numbers(count, mean, low, high, std):
    names = ("Total # non-null values", "Average", "Min", "Max", "Standard deviation")
    return dict(zip(names, (count, mean, low, high, std), strict=True))


@each_sample
def test_the_published_metrics_are_reproduced(sample):
    published = list(json.loads((sample / "example_metrics.json").read_bytes()).items())
    expected = dict(published[[name for name, _ in published].index("Number of examples") :])
    metrics = aggregate_metrics(sample / "example.jsonl", median="Median" in expected["Temperature"])
    assert json.dumps(metrics) == json.dumps(expected)


def test_each_rule_of_the_layout(tmp_path):
    rows = [
        {
            "responses_create_params": {"input": "a b", "tools": [], "temperature": None},
            "response": "left out",
        },
        task("c", flag=True, tags=["x", "y", "x"], mapping={"a": 1}, nested=[[1]], mixed=1, Temperature=9),
        {"responses_create_params": {"input": []}, "flag": [False, False], "mixed": "one", "loss": math.nan},
    ]
    assert aggregate_metrics(write(tmp_path / "f", rows)) == {
        "Number of examples": 3,
        "Number of tools": numbers(1, 0, 0, 0, 0),
        "Json-dumped number of words (proxy for token count)": numbers(3, 4.67, 2, 7, 2.52),
        "Number of turns": numbers(2, 1, 1, 1, 0),
        "Temperature": numbers(0, 0, 0, 0, 0),
        "flag": numbers(3, 0.333, 0, 1, 0.577),
        "tags": {"unique_count": 2, "total_count": 3},
        "mixed": {**numbers(1, 1, 1, 1, 0), "unique_count": 1, "total_count": 1},
        "Temperature (column)": numbers(1, 9, 9, 9, 0),
        "loss": numbers(0, 0, 0, 0, 0),
    }


@pytest.mark.parametrize("count", [1, 2, 101, 500])
def test_the_median_is_exact_and_the_std_does_not_cancel(count, tmp_path):
    rng = random.Random(count)
    values = [10**12 + rng.randrange(60) ** 2 for _ in range(count)]
    column = aggregate_metrics(write(tmp_path / "f", [{"x": x} for x in values]), median=True)["x"]
    assert column["Median"] == statistics.median(values)
    assert column["Standard deviation"] == pytest.approx(
        statistics.stdev(values) if count > 1 else 0, abs=0.01
    )


def test_a_temperature_written_as_text_counts(tmp_path):
    rows = [{"responses_create_params": {"temperature": value}} for value in ("0.5", "n/a", 1)]
    assert aggregate_metrics(write(tmp_path / "f", rows))["Temperature"]["Average"] == 0.75


def test_bad_lines_are_never_dropped_unseen(tmp_path):
    path, bad_lines = write(tmp_path / "f", [{"x": 1}, "oops"]), BadLines()
    assert (aggregate_metrics(path, bad_lines=bad_lines)["Number of examples"], bad_lines.count) == (1, 1)
    with pytest.raises(InputError, match="f:2"):
        aggregate_metrics(path)
    with pytest.raises(InputError, match="No rows"):
        aggregate_metrics(write(tmp_path / "empty", []))


def test_a_role_in_capitals_is_a_turn(tmp_path):
    row = {
        "responses_create_params": {"input": [{"role": role, "content": "q"} for role in ("USER", "User")]}
    }
    assert aggregate_metrics(write(tmp_path / "f", [row]))["Number of turns"]["Max"] == 2
    assert [entry.turn for entry in conversation_of(row).entries] == [1, 2]


def test_a_long_text_takes_a_small_multiple_of_its_size(tmp_path):
    write(path := tmp_path / "f", [{"responses_create_params": {"input": "ab " * 500_000}}])
    tracemalloc.start()
    try:
        aggregate_metrics(path)
        assert tracemalloc.get_traced_memory()[1] < 8 * path.stat().st_size
    finally:
        tracemalloc.stop()
