"""Run the examples, the `python` blocks of the manual, and the commands of its guides."""

import re
import shlex

import pytest

from rollscope.cli import main
from tests.helpers import ROOT, output_of, python

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```(?:{language})\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def commands(name):
    text = "".join(blocks(ROOT / "docs" / name, "sh|console"))
    return [shlex.split(line) for line in re.findall(r"^(?:\$ )?rollscope (.*)", text, re.MULTILINE)]


def output_of_short_runs(name, folder):
    said = ""
    for words in commands(name):
        if "--total-steps" in words:
            words[words.index("--total-steps") + 1] = "20000"
        elif words[0] == "train":
            words += ["--total-steps", "20000"]
        said += output_of(python("-m", "rollscope", *words, cwd=folder))
    return said


@pytest.fixture
def clone(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    return tmp_path


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_python_blocks(page, clone):
    (clone / "page.py").write_text("\n".join(blocks(page, "python")), "utf-8")
    assert "Traceback" not in output_of(python("page.py", cwd=clone))


def test_the_datasets_commands_print_what_the_guide_shows(clone, monkeypatch, capsys):
    monkeypatch.chdir(clone)
    assert {main(words) for words in commands("datasets.md")} == {0}
    printed = "".join(capsys.readouterr()).splitlines()
    (shown,) = blocks(ROOT / "docs" / "datasets.md", "console")
    assert set(shown.splitlines()[1:]) - {line.rstrip() for line in printed} == {"..."}


@pytest.mark.slow
def test_the_trainers_commands(clone):
    assert "The mean return of 100 episodes" in output_of_short_runs("trainer.md", clone)
    assert (clone / "policy.gif").read_bytes().startswith(b"GIF")
    assert (clone / "runs/job/metrics.jsonl").stat().st_size


@pytest.mark.slow
def test_the_commands_that_compare_settings(clone):
    assert "P(best beats it)  cartpole  pendulum" in output_of_short_runs("results.md", clone)
    assert (clone / "curves.pdf").read_bytes().startswith(b"%PDF")
    assert r"learning\_rate=0.002" in (clone / "table.tex").read_text("utf-8")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("quick_start", "Mean return after"),
        ("grpo_groups", "Never passed: [61, 62, 63]"),
        ("own_loop", "actor_loss matches"),
        ("dqn", "No alarm fired"),
        ("task_profile", "goal 20: always_fails"),
    ],
)
def test_examples(name, expected, clone):
    assert expected in output_of(python(f"examples/{name}.py", cwd=clone, TOTAL_STEPS="10000"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
