"""The account is made by hand here; test_tofu.py launches into the one that infra/aws makes."""

import re
from fnmatch import fnmatch

import boto3
import pytest
from botocore.client import BaseClient
from click import ClickException
from moto import mock_aws
from ray.autoscaler._private.aws.node_provider import AWSNodeProvider

from tests.cluster_files.aws import REGION, launch, use_fake_account, ways_in
from tests.cluster_files.files import AWS, ROOT, USER_CIDR, launcher

ROLES = (ROOT / "infra/aws/roles.tf").read_text()


@pytest.fixture(scope="module")
def ec2(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        use_fake_account(patch, tmp_path_factory.mktemp("home"))
        with mock_aws():
            for role in ("head", "worker"):
                boto3.client("iam").create_instance_profile(InstanceProfileName=f"orchestrator-{role}")
            yield boto3.client("ec2", REGION)


@pytest.fixture(scope="module")
def group(ec2):
    vpc = ec2.describe_vpcs()["Vpcs"][0]["VpcId"]
    group = ec2.create_security_group(GroupName="nodes", Description="nodes", VpcId=vpc)["GroupId"]
    ec2.authorize_security_group_ingress(GroupId=group, IpProtocol="tcp", FromPort=22, ToPort=22, CidrIp=USER_CIDR)
    return group


@pytest.fixture(scope="module", params=AWS)
def cluster(request, group):
    config = launcher(request.param, SECURITY_GROUP_ID=group)
    return config, launch(config)


def test_only_the_users_ssh_gets_in(ec2, cluster):
    for machine in cluster[1].values():
        assert ways_in(ec2, machine) == {("tcp", 22, 22, USER_CIDR)}


def test_rays_own_group_would_admit_everyone(ec2):
    config = launcher("aws-one-gpu")
    del config["available_node_types"]["head"]["node_config"]["SecurityGroupIds"]
    assert ways_in(ec2, launch(config)["head"]) == {("tcp", 22, 22, "0.0.0.0/0")}


def test_a_group_that_is_not_filled_in_starts_nothing(ec2):
    with pytest.raises((AssertionError, ClickException)) as failure:
        launch(launcher("aws-one-gpu", SECURITY_GROUP_ID="FILL_IN_SECURITY_GROUP_ID"))
    assert "_get_vpc_id_of_sg" in [entry.name for entry in failure.traceback]


def test_each_machine_has_its_role(cluster):
    for kind, machine in cluster[1].items():
        assert machine.iam_instance_profile["Arn"].endswith(f"/orchestrator-{'head' if kind == 'head' else 'worker'}")


def test_gpu_machines_are_what_the_autoscaler_is_told(ec2, cluster):
    config, machines = cluster
    for kind, machine in machines.items():
        (real,) = ec2.describe_instance_types(InstanceTypes=[machine.instance_type])["InstanceTypes"]
        expected = {"CPU": 0}
        for gpu in real.get("GpuInfo", {}).get("Gpus", []):
            cpus = real["VCpuInfo"]["DefaultVCpus"]
            expected = {"CPU": cpus, "GPU": gpu["Count"], f"accelerator_type:{gpu['Name']}": 1}
            assert [(disk.size, disk.encrypted) for disk in machine.volumes.all()] == [(500, True)]
        assert config["available_node_types"][kind]["resources"] == expected


def test_only_the_a10g_workers_are_spot(cluster):
    for kind, machine in cluster[1].items():
        assert (machine.instance_lifecycle == "spot") == (kind == "a10g")


def test_the_heads_role_covers_the_cluster(cluster):
    (pattern,) = re.findall(r'clusters = "(.*)"', ROLES)
    (tag,) = set(re.findall(r'Tag/([\w-]+)"', ROLES))
    for machine in cluster[1].values():
        assert fnmatch({each["Key"]: each["Value"] for each in machine.tags}[tag], pattern)


def test_the_heads_role_allows_exactly_the_calls_of_a_workers_life(group, monkeypatch):
    config = AWSNodeProvider.bootstrap_config(launcher("aws-a10g-spot", SECURITY_GROUP_ID=group))
    calls, call = set(), BaseClient._make_api_call
    monkeypatch.setattr(BaseClient, "_make_api_call", lambda *args: calls.add(args[1]) or call(*args))
    provider = AWSNodeProvider(config["provider"], config["cluster_name"])
    (node,) = provider.create_node(config["available_node_types"]["a10g"]["node_config"], {}, 1)
    assert node in provider.non_terminated_nodes({}) and provider.internal_ip(node)
    provider.set_node_tags(node, {"ray-node-status": "up-to-date"})
    provider.terminate_nodes([node])
    assert calls == set(re.findall(r'"ec2:(\w+)"', "".join(re.findall(r"Action += \[.*\]", ROLES))))
