import runpy

from tests.datasets.files import EXAMPLE, read


def test_the_example_is_what_its_generator_writes(tmp_path):
    runpy.run_path(str(EXAMPLE / "generate.py"))["main"](tmp_path)
    for name in ("tasks.jsonl", "rollouts.jsonl"):
        assert read(tmp_path / name) == read(EXAMPLE / name)
