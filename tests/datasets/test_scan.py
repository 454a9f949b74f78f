import gzip
import random
import statistics
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollscope.datasets import profile_rewards
from rollscope.datasets.formats import scan
from rollscope.datasets.formats.batch import Batch, Rollout
from rollscope.datasets.profile.tally import RewardCounts, Tally
from rollscope.datasets.read.lines import lines_in_span
from tests.datasets.files import jsonl, rollout, write


def batch_of(rewards):
    return Batch.of([Rollout(reward=reward) for reward in rewards])


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.text("ab\n", max_size=40), st.integers(1, 12))
def test_spans_hold_each_line_once(tmp_path_factory, text, size):
    path = tmp_path_factory.getbasetemp() / "spans"
    path.write_bytes(data := text.encode())
    lines = [line for at in range(0, len(data), size) for line in lines_in_span(str(path), at, at + size)]
    assert [line for _, _, line in lines] == data.splitlines(keepends=True)
    assert all(data.startswith(line, offset) for _, offset, line in lines)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(st.lists(st.tuples(st.integers(0, 3), st.floats(-100, 100) | st.just(np.nan))), max_size=5))
def test_any_batching_gives_the_same_moments(batches):
    tally = Tally.of(batch_of([np.nan] * 4), 1)
    for batch in batches:
        groups = np.array([group for group, _ in batch], np.intp)
        tally.absorb(groups, Tally.of(batch_of(reward for _, reward in batch), 1))
    for group in range(4):
        rewards = [x for batch in batches for at, x in batch if at == group and not np.isnan(x)]
        expected = (statistics.fmean(rewards), statistics.pstdev(rewards)) if rewards else (np.nan, np.nan)
        assert (tally.mean()[group], tally.std()[group]) == pytest.approx(expected, abs=1e-9, nan_ok=True)


def test_shards_gzip_and_processes_give_the_result_of_one_pass(tmp_path, monkeypatch):
    rng = random.Random(0)
    rows = [
        rollout(rng.randrange(20), rng.random(), agent_ref={"name": rng.choice("ab")}) for _ in range(600)
    ]
    rows[123] = rows[345] = rows[555] = "oops"
    whole = profile_rewards(write(tmp_path / "whole", rows))
    (tmp_path / "c").write_bytes(gzip.compress(jsonl(rows[400:]).encode()))
    shards = [write(tmp_path / "a", rows[:200]), write(tmp_path / "b", rows[200:400]), tmp_path / "c"]
    monkeypatch.setattr(scan, "SPAN_BYTES", 1000)
    sizes = []
    serial = profile_rewards(shards, workers=1)
    parallel = profile_rewards(shards, workers=2, progress=sizes.append)
    assert parallel.summary == serial.summary
    for row, expected in zip(parallel.rows(), whole.rows(), strict=True):
        assert (row.fields, row.total_samples) == (expected.fields, expected.total_samples)
        assert (row.avg_reward, row.std_reward) == pytest.approx((expected.avg_reward, expected.std_reward))
    assert [(bad.file[-1], bad.line) for bad in parallel.bad_lines.examples] == [
        ("a", 124),
        ("b", 146),
        ("c", 156),
    ]
    assert sum(sizes) == sum((tmp_path / name).stat().st_size for name in "abc")


def gzip_at_full_size(data):
    """Compressed, these rows would not fill the read buffers, whose use would then grow with the file."""
    return gzip.compress(data, compresslevel=0)


@pytest.mark.parametrize("pack", [bytes, gzip_at_full_size])
def test_memory_does_not_follow_the_number_of_rollouts(pack, tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "SPAN_BYTES", 2**16)

    def peak(count):
        path = tmp_path / str(count)
        path.write_bytes(pack(jsonl(rollout(n % 10, n % 3, text="x" * 200) for n in range(count)).encode()))
        tracemalloc.start()
        try:
            assert profile_rewards(path, workers=1).summary["rollouts"] == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(30_000) < peak(3000) + 25_000  # keeping a byte a rollout would add 27 kB


def test_the_histogram_of_very_many_distinct_rewards_stays_close():
    rewards, counts = np.random.default_rng(0).normal(size=100_000), RewardCounts()
    for batch in np.split(rewards, 10):
        counts.add(batch_of(batch))
    exact, edges = np.histogram(rewards, 32)
    assert counts.histogram().edges == pytest.approx(edges)
    assert sum(counts.histogram().counts) == len(rewards)
    assert counts.histogram().counts == pytest.approx(exact, abs=60)
