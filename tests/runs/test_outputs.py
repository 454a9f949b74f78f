"""The table and the figure that `rollscope plot` writes."""

import csv
import math
import re
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from rollscope.cli import main
from tests.helpers import ROOT
from tests.runs.made import store, store_seeds

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


def written(folder, name, *flags):
    assert main(["plot", str(folder), "--output", str(folder / name), *flags]) == 0
    return folder / name


def cells(capsys):
    return [re.split("  +", line) for line in capsys.readouterr().out.split("\n\n")[0].splitlines()[1:]]


def test_each_score_has_its_significant_digits(tmp_path, capsys):
    for n, score in enumerate([1.5e6, 1000.4, 1000.2, 0.0305, 0.0105]):
        store(tmp_path / str(n), score, n=n)
    written(tmp_path, "a.md")
    assert [row[2] for row in cells(capsys)] == ["1,500,000", "1,000.4", "1,000.2", "0.030500", "0.010500"]


def test_text_stays_text_in_each_table(tmp_path):
    names = ["=cmd|' /C calc'!A0", "[a]_b & 5% $x^2$ \\input{z} --~#<b>*", "学 é"]
    for score, name in enumerate(names):
        store(tmp_path / name.replace("/", ""), -score)
    names = [name.replace("/", "") for name in names]
    with written(tmp_path, "a.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [(row["name"], float(row["score"])) for row in rows] == [
        ("'" + names[0], 0),
        (names[1], -1),
        (names[2], -2),
    ]
    page = MarkdownIt().enable("table").render(written(tmp_path, "a.md").read_text("utf-8"))
    assert [row[0].text for row in ElementTree.fromstring(f"<p>{page}</p>").findall(".//tbody/tr")] == names
    latex = written(tmp_path, "a.tex").read_text("utf-8")
    assert r"{[a]\_b \& 5\% \$x\textasciicircum{}2\$ \textbackslash{}input\{z\} -{}-" in latex
    assert r"{\ifdefined\Umathcode 学\else[U+5B66]\fi{} é} & $1$ & $-2.000$ &  & $1.00$ \\" in latex


def test_the_figure_keeps_text_as_text_and_fits_a_column(tmp_path, capsys):
    store_seeds(tmp_path / "a", [1, 2], _a="$x^$<b>&")
    store_seeds(tmp_path / "b", [3, 4], _a="\x1b[2J学\U00013000")
    store_seeds(tmp_path / "c", [math.nan] * 2, _a="broken")
    texts = "".join(ElementTree.parse(written(tmp_path, "a.svg", "--wall-time")).getroot().itertext())
    for text in ("_a=$x^$<b>&: 1.500", "_a=\\x1b[2J", "_a=broken: diverged", "Seconds of training"):
        assert text in texts
    assert cells(capsys)[-1] == ["_a=broken", "2 (2 diverged)", "diverged", "1.00"]
    pdf = written(tmp_path, "new/a.PDF").read_bytes()
    assert re.search(rb"/MediaBox \[ 0 0 (\S+)", pdf)[1] == b"234"  # points, of which 72 make an inch
    assert (b"/Type3" in pdf, b"/FontFile2" in pdf) == (False, True)


def test_thirty_settings_repeat_no_pen_in_grey(tmp_path):
    from rollscope.runs.figure import _pen

    for n in range(30):
        store(tmp_path / str(n), n, n=n)
    texts = set(ElementTree.parse(written(tmp_path, "a.svg")).getroot().itertext())
    assert {"n=29: 29.00", "n=20: 20.00", "20 more"} <= texts
    assert len({(_pen(place).get("linestyle"), _pen(place).get("marker")) for place in range(11)}) == 11


@pytest.mark.parametrize("envs", ["x", "xy"])
def test_the_largest_floats_are_ranked_and_drawn(tmp_path, capsys, envs):
    for env in envs:
        store_seeds(tmp_path / f"a{env}", [1.7e308, 1.6e308], n=1, env=env)
        store_seeds(
            tmp_path / f"b{env}", [-1.7e308, lambda step: 1.7e308 * (-1) ** (step // 10)], n=2, env=env
        )
    texts = set(ElementTree.parse(written(tmp_path, "a.svg")).getroot().itertext())
    assert [row[0] for row in cells(capsys)] == ["n=1", "n=2"]
    assert ({"x", "y", "Performance profile"} <= texts) == (envs == "xy")


def test_json_writes_no_file_and_old_runs_have_no_times(tmp_path, monkeypatch, capsys, ranked):
    monkeypatch.chdir(tmp_path)
    stored = ROOT / "tests/stored/format_1_training/metrics.jsonl"
    assert ranked(stored).column("seeds") == [2]
    assert main(["plot", str(stored), "--wall-time"]) == 2
    assert "has no wall times" in capsys.readouterr().err
    assert not any(tmp_path.iterdir())
