import pytest

from tests.servers.harness import Project


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ROLLSCOPE_STATE_DIR", raising=False)
    project = Project(tmp_path)
    yield project
    project.close()
