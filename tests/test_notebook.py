import nbformat
import pytest
from nbclient import NotebookClient

from rollscope.loggers import read_jsonl

CELL = """
from rollscope import MetricsCallback, PPOConfig, Trainer
from rollscope.envs import make
from rollscope.loggers import ConsoleLogger, JsonlLogger, WandbLogger

loggers = [ConsoleLogger(), JsonlLogger("{name}.jsonl"), WandbLogger()]
config = PPOConfig(total_steps=4096)
Trainer(make("cartpole"), config, loggers=loggers, callbacks=[MetricsCallback()]).fit().step
"""


@pytest.mark.slow
def test_two_runs_in_a_real_kernel(tmp_path, monkeypatch):
    monkeypatch.delenv("WANDB_SERVICE", raising=False)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    notebook = nbformat.v4.new_notebook(
        cells=[nbformat.v4.new_code_cell(CELL.format(name=name)) for name in "ab"]
    )
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    for name, cell in zip("ab", notebook.cells, strict=True):
        assert "return" in str(cell.outputs)
        assert "Traceback" not in str(cell.outputs)
        assert [record.step for record in read_jsonl(tmp_path / f"{name}.jsonl")] == [2048, 4096]
