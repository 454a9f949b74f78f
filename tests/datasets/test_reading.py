import codecs
import gzip
import io
import json
import sys
import tracemalloc

import pytest

from rollscope.core.errors import InputError
from rollscope.datasets import BadLines, ProfileConfig, aggregate_metrics, profile_rewards
from rollscope.datasets.live.follow import Follower
from rollscope.datasets.read import lines as sources
from rollscope.datasets.read.rows import read_rows
from rollscope.viewer.catalog import Catalog
from rollscope.viewer.search import Search
from tests.datasets.files import as_parquet, jsonl, rollout, task, write

ROWS = [rollout(0, 1.0, **task("café ☕")), rollout(0, 0.0, **task("café ☕")), rollout(1, 0.5, **task("b"))]
TEXT = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)

SAVED_AS = {
    "plain": TEXT.encode(),
    "no final newline": TEXT.rstrip().encode(),
    "Notepad": TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "PowerShell": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 big-endian": codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
    "UTF-16 unmarked": TEXT.encode("utf-16-le"),
    "UTF-32": TEXT.encode("utf-32"),
    "CR": TEXT.replace("\n", "\r").encode(),
    "blank lines": ("\n \n" + TEXT.replace("\n", "\n\t\r\n")).encode(),
    "cat of marked files": b"".join(line.encode("utf-8-sig") for line in TEXT.splitlines(keepends=True)),
    "DOS copy": TEXT.encode() + b"\x1a",
    "commas": TEXT.replace("\n", ",\n").encode(),
    "array": json.dumps(ROWS).encode(),
    "indented array in UTF-16": json.dumps(ROWS, indent=2).replace("\n", "\r\n").encode("utf-16"),
    "jq": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    "gzip": gzip.compress(TEXT.encode()),
    "gzip members": b"".join(gzip.compress(jsonl([row]).encode()) for row in ROWS),
    "gzipped array": gzip.compress(json.dumps(ROWS).encode("utf-8-sig")),
}


@pytest.mark.parametrize("piped", [False, True])
@pytest.mark.parametrize("form", SAVED_AS)
def test_any_way_of_saving_gives_the_same_result(form, piped, tmp_path, monkeypatch):
    def source():
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(SAVED_AS[form])))
        (tmp_path / "file").write_bytes(SAVED_AS[form])
        return "-" if piped else tmp_path / "file"

    assert [row for _, row in read_rows(source())] == ROWS
    rows = list(profile_rewards(source(), config=ProfileConfig(strict=True)).rows())
    assert [(row.avg_reward, row.total_samples) for row in rows] == [(0.5, 2), (0.5, 1)]
    assert rows[0].fields["responses_create_params"] == ROWS[0]["responses_create_params"]


@pytest.mark.parametrize("form", [*SAVED_AS, "Parquet"])
def test_every_reader_takes_every_way_of_saving(form, tmp_path):
    path, plain = tmp_path / "file", write(tmp_path / "plain", ROWS)
    as_parquet(path, ROWS) if form == "Parquet" else path.write_bytes(SAVED_AS[form])
    assert aggregate_metrics(path) == aggregate_metrics(plain)
    joined = profile_rewards(plain, path, ProfileConfig(strict=True))
    assert [row.fields for row in joined.rows()] == [ROWS[0], ROWS[2]]

    follower = Follower([str(path)], None, ProfileConfig(strict=True))
    assert [(rollouts, report["profile/reward/mean"]) for rollouts, report in follower.poll()] == [(3, 0.5)]

    catalog = Catalog([path], ProfileConfig(strict=True))
    assert catalog.finished.wait(20)
    assert (catalog.problem, catalog.notices()) == (None, [])
    assert Search(catalog.index, "CAFÉ ☕").advance(3)[1].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"reward": 1, "text": "cut', "cut off"),
        (b'{"reward": 1', "cut off"),
        (b'{"reward": 1}{"reward": 0}', "a newline is missing"),
        (b"{'reward': 1}", "json.dumps"),
        (b'{"reward": None}', "column 12"),
        (b"INFO collecting", "starts with 'INFO collecting'"),
        (b"[1, 2]", "found an array"),
        (b"null", "a bare value"),
        ('{"prompt": "café", "reward": 1}'.encode("cp1252"), "save the file as UTF-8"),
        ('{"reward": 1}'.encode("utf-16-le"), "UTF-16"),
        (b'{"reward": ' + b"9" * 5000 + b"}", "too many digits"),
        (b'{"a":' * 100_000 + b"1" + b"}" * 100_000, "limit of 200 levels"),
        (b"[" * 400_000, "limit of 200 levels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_skipped_with_its_place_and_cause(line, cause, tmp_path):
    path = tmp_path / "rollouts.jsonl"
    path.write_bytes(TEXT.encode() + b"\n" + line + b"\n" + TEXT.encode())
    skipped = BadLines()
    assert [number for number, _ in read_rows(path, skipped)] == [1, 2, 3, 6, 7, 8]
    profile = profile_rewards(path)
    assert profile.summary["rollouts"] == 6
    for bad_lines in skipped, profile.bad_lines:
        (bad,) = bad_lines.examples
        assert (bad.file, bad.line) == (str(path), 5)
        assert cause in bad.reason
    with pytest.raises(InputError, match=r"rollouts\.jsonl:5: "):
        profile_rewards(path, config=ProfileConfig(strict=True))


@pytest.mark.parametrize("half_an_emoji", ["", "\\ud83d"])  # which takes the slower parser
def test_the_nesting_limit(half_an_emoji, tmp_path):
    lines = [f'{{"a":"{half_an_emoji}","b":{"[" * depth}{"]" * depth}}}' for depth in (199, 202)]
    bad_lines = BadLines()
    assert [number for number, _ in read_rows(write(tmp_path / "f", lines), bad_lines)] == [1]
    assert "limit of 200 levels" in bad_lines.describe()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_an_overlong_line_is_skipped(encoding, tmp_path):
    rows = [ROWS[0], '{"reward": 1, "a": "' + "x" * sources.MAX_LINE_BYTES + '"}', ROWS[1], "oops"]
    (tmp_path / "f").write_bytes(jsonl(rows).encode(encoding))
    profile = profile_rewards(tmp_path / "f")
    assert profile.summary["rollouts"] == 2
    assert [bad.line for bad in profile.bad_lines.examples] == [2, 4]
    assert "limit of 32 MiB" in profile.bad_lines.examples[0].reason


def test_an_array_is_streamed_whatever_falls_on_a_buffer_edge(tmp_path, monkeypatch):
    rows = [{"n": n, "text": '\\"],{é' * n, "flags": [True, None, -1.5e-7, -float("inf")]} for n in range(40)]
    (tmp_path / "f").write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]")
    for size in range(16, 60):
        monkeypatch.setattr(sources, "_BUFFER_BYTES", size)
        assert list(read_rows(tmp_path / "f")) == list(enumerate(rows, start=2))


@pytest.mark.parametrize("pack", [json.dumps, lambda rows: gzip.compress(jsonl(rows).encode())])
def test_a_cut_off_array_or_gzip_keeps_its_whole_rows(pack, tmp_path):
    data = pack([rollout(index, 1) for index in range(1000)])
    (tmp_path / "f").write_bytes((data.encode() if isinstance(data, str) else data)[:-30])
    profile = profile_rewards(tmp_path / "f")
    assert 950 < profile.summary["rollouts"] < 1000
    assert "cut off" in profile.bad_lines.describe()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "It is empty"),
        (b"[]", "It is empty"),
        (b"Placeholder text\n", "f:1: not a JSON object"),
        (b"PAR1\x15\x04", "is a Parquet file"),
        (gzip.compress(b"PAR1\x15\x04", mtime=0), "gzipped Parquet"),
        (b"prompt,reward\nq,1\n", "looks like CSV"),
        (b'\xef\xbb\xbf"task id";"reward"\r\n0;1\r\n', "looks like CSV"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"\x1f\x8b\x08\x00" + b"\xff" * 40, "Cannot read"),
        (b'[\n{"a": 1},\n{"a": oops},\n{"a": 3, "b": 4}]', "f:3: not valid JSON"),
        (
            b'{"question": "q", "result": {"grade": 1}}',
            "--reward-key.*\nKeys found: question, result, result.grade",
        ),
        (b'{"question": "q", "reward": 1}', "--task-key.*\nKeys found: question, reward"),
    ],
)
def test_an_unusable_file_is_an_error_that_says_why(data, message, tmp_path):
    (tmp_path / "f").write_bytes(data)
    with pytest.raises(InputError, match=message):
        profile_rewards(tmp_path / "f")


def test_wrong_paths(tmp_path):
    path = write(tmp_path / "f", ROWS)
    for paths, message in (
        (tmp_path / "missing", "No such file"),
        (tmp_path, "is a folder"),
        ([path, f"{tmp_path}/./f"], "given twice"),
        ([], "at least one file"),
    ):
        with pytest.raises(InputError, match=message):
            profile_rewards(paths)


def test_many_bad_lines_are_all_counted_and_few_are_kept(profile_of):
    bad_lines = profile_of([*ROWS, *["oops"] * 500]).bad_lines
    assert (bad_lines.count, len(bad_lines.examples)) == (500, 20)
    assert bad_lines.describe().endswith("and 480 more")


@pytest.mark.parametrize("field", ["messages", "prompt", "reward_components", "traces"])
def test_a_line_of_millions_of_empty_messages_is_refused_unparsed(field, tmp_path):
    path = write(tmp_path / "r", [f'{{"reward": 1, "{field}": [{"{}," * 3_000_000}{{}}]}}'])
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="objects and arrays"):
            profile_rewards(path)
        assert tracemalloc.get_traced_memory()[1] < 60e6  # the parsed messages would take 200 MB
    finally:
        tracemalloc.stop()
