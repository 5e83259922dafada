import re

import pytest
from ray.autoscaler._private.util import validate_config
from ray.scripts.scripts import start
from ray.util import accelerators

from orchestrator.cluster.ray import spot
from tests.cluster_files.files import LAUNCHERS, ROOT, launcher, provider_keys, written

CLOUDS = [name for name in LAUNCHERS if name != "on-premises"]


def start_options(command):
    """As `ray start` itself reads them."""
    words = re.sub(r"\$\(.*\)", "", command).partition("ray start")[2].split()
    return start.make_context("start", words).params


def test_every_kind_of_cluster_has_a_file():
    assert {written(name)["provider"]["type"] for name in LAUNCHERS} == {"aws", "gcp", "azure", "local"}


@pytest.mark.parametrize("name", LAUNCHERS)
def test_the_file_passes_rays_schema(name):
    validate_config(launcher(name))


@pytest.mark.parametrize("name", LAUNCHERS)
def test_ray_reads_every_key_of_the_provider(name):
    provider = written(name)["provider"]
    assert set(provider) <= provider_keys(provider["type"].replace("azure", "_azure"))


@pytest.mark.parametrize("name", LAUNCHERS)
def test_the_dashboard_is_on_loopback_behind_a_token(name):
    config = launcher(name)
    assert start_options(config["head_start_ray_commands"][-1])["dashboard_host"] == "127.0.0.1"
    assert config["auth_mode"] == "token"
    assert "~/.ray/auth_token" not in config["file_mounts"]  # or Ray would not send the user's


@pytest.mark.parametrize("name", LAUNCHERS)
def test_workers_join_the_heads_port(name):
    config = launcher(name)
    port = start_options(config["head_start_ray_commands"][-1])["port"]
    assert start_options(config["worker_start_ray_commands"][1])["address"] == f"$RAY_HEAD_IP:{port}"


@pytest.mark.parametrize("name", LAUNCHERS)
def test_spot_workers_and_no_others_watch_for_their_clouds_warning(name):
    config = launcher(name)
    is_spot = (
        "spot" in str([kind.get("node_config") for kind in config.get("available_node_types", {}).values()]).lower()
    )
    watch = f"-m {spot.__name__} {config['provider']['type']} --address=$RAY_HEAD_IP:6379 "
    assert (watch in config["worker_start_ray_commands"][-1]) == is_spot
    assert not is_spot or config["provider"]["type"] in spot.CLOUDS


@pytest.mark.parametrize("name", LAUNCHERS)
def test_the_setup_uses_only_files_that_are_sent(name):
    config = launcher(name)
    mounts = config["file_mounts"]
    assert all(remote == f"~/finetune-orchestrator/{local}" for remote, local in mounts.items())
    assert all((ROOT / local).exists() for local in mounts.values())
    assert {"orchestrator", "pyproject.toml", "constraints.txt", "README.md"} <= set(mounts.values())
    for commands in (config["head_setup_commands"], config["worker_setup_commands"]):
        used = re.findall(r"~/finetune-orchestrator/(\S+)", " ".join(commands))
        assert "clusters/setup/install.sh" in used
        assert all((ROOT / path).is_file() and path.startswith(tuple(mounts.values())) for path in used)


@pytest.mark.parametrize("name", CLOUDS)
def test_a_node_has_gpus_of_a_named_type_or_is_a_head_without_cpus(name):
    config = launcher(name)
    known = {f"accelerator_type:{value}" for key, value in vars(accelerators).items() if key.startswith("NVIDIA")}
    for kind, node in config["available_node_types"].items():
        if node["resources"].get("GPU"):
            assert len(known & set(node["resources"])) == 1 and node["resources"]["CPU"] > 0
        else:
            assert (kind, node["resources"]) == (config["head_node_type"], {"CPU": 0})


@pytest.mark.parametrize("name", CLOUDS)
def test_idle_workers_cost_nothing(name):
    config = launcher(name)
    nodes = config["available_node_types"].values()
    assert {node["min_workers"] for node in nodes} == {0}
    assert sum(node["max_workers"] for node in nodes) == config["max_workers"]
    assert config["idle_timeout_minutes"] <= 10
    assert config["provider"]["cache_stopped_nodes"] is False
