import json

import pytest

from rollscope.cli import main
from rollscope.core.host.delivery import Delivery
from rollscope.loggers import JsonlLogger, RunInfo
from tests.diagnosis.made import FLAT, RISING, records_of
from tests.helpers import ROOT, output_of, python

STORED = ROOT / "tests/stored"


def found(path, capsys):
    capsys.readouterr()
    assert main(["diagnose", str(path), "--json"]) == 0
    return [finding["name"] for finding in json.loads(capsys.readouterr().out)["findings"]]


def test_a_folder_or_a_file_with_its_config_and_without_what_a_resume_voided(tmp_path, capsys):
    def store(records, **info):
        with Delivery([JsonlLogger(tmp_path / "metrics.jsonl")], RunInfo(**info)) as delivery:
            for record in records:
                delivery.send(record)

    flat = records_of(FLAT, {"grad_norm/mean": 900})
    store(flat, config={"max_grad_norm": 0.5})
    assert found(tmp_path, capsys) == ["every_step_clipped", "never_learnt"]
    store(records_of(RISING)[1:], resume_step=flat[0].step)
    assert found(tmp_path / "metrics.jsonl", capsys) == []


def test_runs_of_the_first_release_open_with_their_alarms(capsys):
    assert found(STORED / "format_1", capsys) == []
    assert "kl_spike" in found(STORED / "format_1_training", capsys)
    assert len(found(STORED / "format_1_own_loop", capsys)) == 8


def test_it_imports_no_jax():
    code = "import sys; from rollscope.cli import main; main(sys.argv[1:]); print('jax' in sys.modules)"
    text = output_of(python("-c", code, "diagnose", STORED / "format_1_training"))
    assert "Alarm kl_spike at step 300" in text
    assert text.endswith("False\n")


@pytest.mark.parametrize(
    ("files", "run", "cause"),
    [
        ({}, "absent\n", "absent\\n: No such file"),
        ({}, ".", "no metrics.jsonl and no event file"),
        ({"a/metrics.jsonl": "", "b/metrics.jsonl": ""}, ".", "Name one run, such as"),
        ({"metrics.jsonl": ""}, ".", "holds no whole record"),
        ({"metrics.jsonl": '{"format":1,"step":'}, ".", "holds no whole record"),
        ({"metrics.jsonl": "step,return\n1,2\n"}, ".", "line 1: not one record of JSON"),
        ({"other.jsonl": '{"loss":1}\n'}, "other.jsonl", "not a rollscope record"),
        ({"metrics.jsonl": '{"format":1,"step":1}\n'}, ".", "missing required field `run`"),
        ({"metrics.jsonl": '{"format":9}\n'}, ".", "needs a newer rollscope"),
    ],
)
def test_what_is_no_run_gets_one_line_with_the_cause(files, run, cause, tmp_path, capsys):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert main(["diagnose", str(tmp_path / run), "--json"]) == 2
    output, (line,) = (shown := capsys.readouterr()).out, shown.err.splitlines()
    assert (output, cause in line) == ("", True), line


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rate", "expected"),
    [("1e-3", []), ("1e-6", ["learning_rate_too_low", "critic_explains_nothing", "never_learnt"])],
)
def test_a_good_cartpole_run_is_told_from_one_with_a_tiny_learning_rate(rate, expected, tmp_path, capsys):
    assert main(["train", "--logdir", str(tmp_path), "--total-steps", "1e5", "--learning-rate", rate]) == 0
    console = capsys.readouterr().err
    assert found(tmp_path, capsys) == expected
    main(["diagnose", str(tmp_path)])
    assert capsys.readouterr().out in console
