import psutil
import pytest

from tests.servers.harness import is_running

pytest.importorskip("ray")

USE_RAY = """
import ray
ray.init()
Path("result").write_text(f"{os.environ['RAY_ADDRESS']} {ray.get(ray.remote(lambda: 6 * 7).remote())}")
Path("cpus").write_text(str(ray.cluster_resources()["CPU"]))
serve()
"""


@pytest.fixture(autouse=True)
def private_home(project):
    """Given this file, Ray does not look for a cloud's metadata service."""
    (project.root / "ray_bootstrap_config.yaml").write_text("{}")
    project.variables["HOME"] = str(project.root)


def test_a_cluster_is_started_joined_and_stopped(project):
    owner = project.add_server("owner", USE_RAY)
    project.config["ray"] = {"num_cpus": 1}
    launcher = project.up()
    address = project.record()["ray_address"]
    assert address.startswith("127.0.0.1:")
    assert (owner / "result").read_text() == f"{address} 42"
    assert (owner / "cpus").read_text() == "1.0"

    family = psutil.Process(launcher.pid).children(recursive=True)
    raylet = next(process for process in family if process.name() == "raylet")
    assert not any("dashboard.py" in " ".join(process.cmdline()) for process in family)
    listening = {
        each.laddr.ip for process in family for each in process.net_connections() if each.status == "LISTEN"
    }
    assert listening <= {"127.0.0.1", "::ffff:127.0.0.1"}

    del project.config["owner"]
    guest = project.add_server("guest", USE_RAY)
    project.config["ray"] = {"address": address}
    project.variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    project.launch("--state-dir", "guest")
    assert project.run("servers", "status", "--state-dir", "guest", "--wait", 80)[0] == 0
    assert (guest / "result").read_text() == f"{address} 42"
    assert project.run("servers", "down", "--state-dir", "guest")[0] == 0
    assert is_running(raylet.pid)  # a cluster that was only joined is not ours to stop

    assert project.run("servers", "down")[0] == 0
    assert not any(is_running(process.pid) for process in family)
    project.assert_nothing_left("owner", "guest")


LIKE_GYM = """
import httpx, ray, yaml
import nemo_gym
config = yaml.safe_load(os.environ["NEMO_GYM_CONFIG_DICT"])
print(config)
ray.init(address=config["ray_head_node_address"] or sys.exit("no cluster was given"))
head = "http://{host}:{port}/global_config_dict_yaml".format(**config["head_server"])
asked = yaml.safe_load(httpx.get(head, trust_env=False).json())
Path("result").write_text(f"{config['ray_head_node_address']} {config['dry_run']} {asked['policy_api_key']}")
serve()
"""


def test_a_server_of_gyms_gets_a_cluster_unasked_and_its_secrets_from_the_head_server(project):
    folder = project.add_server("gym", LIKE_GYM)
    (folder / "nemo_gym.py").touch()
    project.config["policy_api_key"] = "sk-for-the-servers-alone"
    launcher = project.up()
    assert (
        folder / "result"
    ).read_text() == f"{project.record()['ray_address']} False sk-for-the-servers-alone"
    assert "'host': 'server:***@127.0.0.1'" in (project.root / ".rollscope/logs/gym.log").read_text()
    family = psutil.Process(launcher.pid).children(recursive=True)
    assert project.run("servers", "down")[0] == 0
    assert not any(is_running(process.pid) for process in family)
