"""Ray's schema does not look inside `node_config`, which goes to Compute Engine as the body of a request."""

import runpy
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from tests.cluster_files.files import AUTOSCALER, USER_CIDR, filled, launcher

SDK = ["google_auth_httplib2", "httplib2", "googleapiclient", "googleapiclient.discovery", "googleapiclient.errors"]


@pytest.fixture(scope="module")
def requests():
    """What Ray's provider sends for each node type, with a stand-in for Google's client."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [*SDK, "google.oauth2", "google.oauth2.credentials"]:
            patch.setitem(sys.modules, name, MagicMock())
        node = runpy.run_path(AUTOSCALER / "_private/gcp/node.py")
        patch.setitem(sys.modules, "ray.autoscaler._private.gcp.node", SimpleNamespace(**node))
        bootstrap = runpy.run_path(AUTOSCALER / "_private/gcp/config.py")
    config = bootstrap["_configure_subnet"](launcher("gcp"), None)
    client, provider, bodies = MagicMock(), config["provider"], {}
    compute = node["GCPCompute"](client, provider["project_id"], provider["availability_zone"], config["cluster_name"])
    for kind, each in config["available_node_types"].items():
        assert bootstrap["get_node_type"](each["node_config"]) == node["GCPNodeType"].COMPUTE
        labels = {"ray-node-name": f"ray-{config['cluster_name']}-worker"}
        compute.create_instance(each["node_config"], labels, wait_for_operation=False)
        bodies[kind] = client.instances().insert.call_args.kwargs["body"]
    return bodies


def test_all_nodes_are_in_the_network_that_admits_only_the_users_ssh(requests):
    text = " ".join(filled("clusters/gcp.yaml").replace("\\\n#", "").split())
    assert f"--network orchestrator --allow tcp:22 --source-ranges {USER_CIDR} " in text
    for body in requests.values():
        assert [interface["network"] for interface in body["networkInterfaces"]] == ["global/networks/orchestrator"]


def test_a_worker_has_an_account_for_the_bucket_and_room_for_an_11b_model(requests):
    (account,), (disk,) = requests["l4"]["serviceAccounts"], requests["l4"]["disks"]
    assert f"--member serviceAccount:{account['email']}\n" in filled("clusters/gcp.yaml")
    assert disk["initializeParams"]["diskSizeGb"] >= 300 and disk["autoDelete"]
    assert disk["initializeParams"]["diskType"].split("/")[:2] == requests["l4"]["machineType"].split("/")[:2]
