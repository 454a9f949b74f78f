import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rollscope.cli import main
from rollscope.core.errors import InputError
from rollscope.datasets import ProfileConfig, aggregate_metrics, profile_rewards, read_profile
from tests.datasets.files import (
    EXAMPLE_ROLLOUTS,
    as_parquet,
    read,
    rollout,
    rollouts_with,
    verl_rollout,
    verl_task,
    write,
)


@pytest.fixture
def verl(tmp_path):
    """A task set with types that JSON lacks, and a folder of two steps in which every third task is mixed."""
    tasks = [
        verl_task(f"What is {n} + 1?", str(n + 1), images=[{"bytes": b"\xff%d" % n}]) for n in range(600)
    ]
    table = pa.Table.from_pylist(tasks).append_column("level", pa.array([1] * 600, pa.int8()))
    table = table.append_column("source", pa.array(["a", "b"] * 300).dictionary_encode())
    pq.write_table(table.replace_schema_metadata({"huggingface": "{}"}), tmp_path / "train.parquet", 250)
    (tmp_path / "steps").mkdir()
    for step, numbers in (1, range(300, 600)), (2, range(300)):
        rows = [
            verl_rollout(f"What is {n} + 1?", str(n + 1), x or n % 3 > 0, step)
            for n in numbers
            for x in (0, 1)
        ]
        write(tmp_path / "steps" / f"{step}.jsonl", rows)
    return ["profile", str(tmp_path / "steps"), "--tasks", str(tmp_path / "train.parquet")]


def test_a_verl_task_set_gives_a_parquet_subset_in_one_command(verl, tmp_path):
    assert main([*verl, "--subset", str(tmp_path / "subset.parquet")]) == 0
    whole, subset = (pq.read_table(tmp_path / f"{name}.parquet") for name in ("train", "subset"))
    assert subset.schema.equals(whole.schema, check_metadata=True)
    assert subset.to_pylist() == whole.to_pylist()[::3]


def test_an_empty_subset_has_the_schema_and_is_said_loudly(verl, tmp_path, capsys):
    assert main([*verl, "--subset", str(tmp_path / "subset.parquet"), "--only", "too_few"]) == 0
    assert pq.read_table(tmp_path / "subset.parquet") == pq.read_table(tmp_path / "train.parquet").slice(0, 0)
    assert "subset.parquet is empty. No task passes the filters" in capsys.readouterr().err


def test_jsonl_is_refused_where_it_would_lose_bytes(verl, tmp_path, capsys):
    assert main([*verl, "--subset", str(tmp_path / "subset.jsonl")]) == 2
    assert "would lose the bytes in 'images'" in capsys.readouterr().err


def test_parquet_rollouts_give_what_their_jsonl_gives(tmp_path):
    path, config = as_parquet(tmp_path / "r.parquet", read(EXAMPLE_ROLLOUTS)), ProfileConfig(k=(1, 4))
    assert (
        profile_rewards(path, config=config).summary
        == profile_rewards(EXAMPLE_ROLLOUTS, config=config).summary
    )
    assert aggregate_metrics(path)["reward"] == aggregate_metrics(EXAMPLE_ROLLOUTS)["reward"]


def test_jsonl_tasks_and_profiles_are_written_as_parquet_when_so_named(profile_of, tmp_path):
    rows = [*rollouts_with({0: [0, 1, 1]}), *(rollout(1, n, reward_components={"a": n}) for n in (0, 1))]
    profile = profile_of(rows, [{"q": "a"}, {"q": "b", "hint": [1]}], k=(3,))
    assert profile.write_subset(tmp_path / "s.parquet") == profile.write(tmp_path / "p.parquet") == 2
    assert pq.read_table(tmp_path / "s.parquet").to_pydict() == {"q": ["a", "b"], "hint": [None, [1]]}
    found = [(row.pass_at_k, row.avg_components) for row in read_profile(tmp_path / "p.parquet")]
    assert found == [({3: 1}, {}), ({}, {"a": 0.5})]


@pytest.mark.parametrize(
    ("values", "cause"), [((1, "one"), "'answer' fits no Parquet type"), (({}, {}), "answer")]
)
def test_what_parquet_cannot_hold_is_named_and_nothing_is_written(values, cause, profile_of, tmp_path):
    tasks = [{"n": n, "answer": value} for n, value in enumerate(values)]
    with pytest.raises(InputError, match=cause):
        profile_of(rollouts_with({0: [0, 1], 1: [0, 1]}), tasks).write_subset(tmp_path / "s.parquet")
    assert list(tmp_path.iterdir()) == []


def test_without_pyarrow_the_extra_is_named(verl, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert main(verl) == 2
    assert "'parquet' extra" in capsys.readouterr().err
