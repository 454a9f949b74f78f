import pytest

from rollscope.datasets import ProfileConfig, profile_rewards
from tests.datasets.files import write


@pytest.fixture
def profile_of(tmp_path_factory):
    """Profile these rollouts, and tasks if any, with the rest as settings."""

    def run(rollouts, tasks=None, **settings):
        folder = tmp_path_factory.mktemp("profile")
        tasks_path = None if tasks is None else write(folder / "tasks.jsonl", tasks)
        return profile_rewards(
            write(folder / "rollouts.jsonl", rollouts), tasks_path, ProfileConfig(**settings)
        )

    return run
