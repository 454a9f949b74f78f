"""The examples, and the manual's `python` blocks, run as written. Fragments are marked `py`."""

import re
import shlex
import urllib.request

import pytest

from tests.helpers import ROOT, output_of, python

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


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


@pytest.mark.slow
def test_the_readmes_commands(clone):
    (block,) = blocks(ROOT / "README.md", "sh")
    for line in block.splitlines():
        process = python("-u", "-m", *shlex.split(line), cwd=clone)
        if line.startswith("rollscope view"):
            try:
                address = next(
                    found[0] for text in process.stdout if (found := re.search(r"http://127\S+\d", text))
                )
                assert b"<html" in urllib.request.urlopen(address, timeout=30).read()
            finally:
                process.kill()
                process.communicate()
        else:
            assert "tensorboard --logdir" in output_of(process)


@pytest.mark.slow
def test_the_trainers_commands(clone):
    lines = "".join(blocks(ROOT / "docs" / "trainer.md", "sh")).splitlines()
    said = "".join(output_of(python("-m", *shlex.split(line), cwd=clone)) for line in lines)
    assert "The mean return of 100 episodes" in said
    assert (clone / "policy.gif").read_bytes().startswith(b"GIF")
    assert (clone / "runs/job/metrics.jsonl").stat().st_size


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("quick_start", "Mean return after"),
        ("grpo_groups", "Never passed: [61, 62, 63]"),
        ("own_callback", "Saturated actions"),
        ("own_loop", "IQM of 4 seeds"),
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
