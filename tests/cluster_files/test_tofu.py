"""Needs conda-forge's opentofu and terraform-provider-aws in one environment, with `tofu` on the PATH."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import boto3
import pytest
from moto.server import ThreadedMotoServer

from tests.cluster_files.aws import REGION, launch, use_fake_account, ways_in
from tests.cluster_files.files import AWS, ROOT, USER_CIDR, launcher

pytestmark = pytest.mark.slow

VARIABLES = ["-var=bucket=runs", "-var=image_parameter=/image", "-input=false"]
MINE = f'-var=ssh_cidrs=["{USER_CIDR}"]'


@pytest.fixture(scope="module")
def tofu(tmp_path_factory):
    program = shutil.which("tofu") or pytest.skip("needs tofu")
    plugins = Path(program).resolve().parents[1] / "plugins"
    providers = list(plugins.glob("*/hashicorp/aws")) or pytest.skip("needs terraform-provider-aws beside tofu")
    folder = tmp_path_factory.mktemp("tofu")
    for path in ROOT.glob("infra/aws/*.tf"):
        shutil.copy(path, folder)
    mirror = folder / "mirror"  # conda-forge files the provider under Terraform's registry
    shutil.copytree(providers[0], mirror / "registry.opentofu.org/hashicorp/aws", copy_function=os.symlink)

    def run(*words, status=0):
        done = subprocess.run([program, *words], cwd=folder, capture_output=True, text=True, timeout=300)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stderr if status else done.stdout

    run("init", f"-plugin-dir={mirror}")
    return run


@pytest.fixture(scope="module")
def account(tofu, tmp_path_factory):
    """The outputs of infra/aws, applied to moto's server."""
    with pytest.MonkeyPatch.context() as patch:
        use_fake_account(patch, tmp_path_factory.mktemp("home"))
        server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
        server.start()
        try:
            # As the proxy too, since S3 Control's client puts the account's number before the host.
            for name in ("AWS_ENDPOINT_URL", "HTTP_PROXY", "http_proxy"):
                patch.setenv(name, f"http://127.0.0.1:{server.get_host_and_port()[1]}")
            for name in ("NO_PROXY", "no_proxy"):
                patch.delenv(name, raising=False)
            boto3.client("ssm", REGION).put_parameter(Name="/image", Value="ami-12345678", Type="String")
            tofu("apply", "-auto-approve", MINE, *VARIABLES)
            yield {name.upper(): output["value"] for name, output in json.loads(tofu("output", "-json")).items()}
            tofu("destroy", "-auto-approve", MINE, *VARIABLES)
        finally:
            server.stop()


def test_the_files_are_valid_and_formatted(tofu):
    assert json.loads(tofu("validate", "-json"))["diagnostics"] == []
    tofu("fmt", "-check")


@pytest.mark.parametrize("cidrs", ['["0.0.0.0/0"]', '["::/64"]', '["203.0.113.7"]', "[]"])
def test_ssh_for_everyone_or_no_one_is_refused(tofu, account, cidrs):
    assert "at least one IPv4 range" in tofu("plan", f"-var=ssh_cidrs={cidrs}", *VARIABLES, status=1)


@pytest.mark.parametrize("name", AWS)
def test_a_cluster_filled_in_with_the_outputs_admits_only_the_users_ssh(account, name):
    ec2 = boto3.client("ec2", REGION)
    machines = launch(launcher(name, **account)).values()
    try:
        for machine in machines:
            assert ways_in(ec2, machine) == {("tcp", 22, 22, USER_CIDR)}
            assert "/orchestrator-" in machine.iam_instance_profile["Arn"]
    finally:
        ec2.terminate_instances(InstanceIds=[machine.id for machine in machines])


def test_the_nodes_reach_one_another(account):
    group = boto3.resource("ec2", REGION).SecurityGroup(account["SECURITY_GROUP_ID"])
    (rule,) = [rule for rule in group.ip_permissions if rule["IpProtocol"] == "-1"]
    assert [pair["GroupId"] for pair in rule["UserIdGroupPairs"]] == [group.id]


def test_the_bucket_is_private_and_encrypted(account):
    s3 = boto3.client("s3", REGION)
    assert list(s3.get_public_access_block(Bucket="runs")["PublicAccessBlockConfiguration"].values()) == [True] * 4
    (rule,) = s3.get_bucket_encryption(Bucket="runs")["ServerSideEncryptionConfiguration"]["Rules"]
    assert rule["ApplyServerSideEncryptionByDefault"]["SSEAlgorithm"] == "AES256"


def test_a_worker_may_use_the_bucket_and_nothing_else(account):
    (role,) = boto3.resource("iam", REGION).InstanceProfile("orchestrator-worker").roles
    (policy,) = role.policies.all()
    assert not list(role.attached_policies.all())
    assert {each["Resource"]: set(each["Action"]) for each in policy.policy_document["Statement"]} == {
        "arn:aws:s3:::runs": {"s3:ListBucket"},
        "arn:aws:s3:::runs/*": {"s3:GetObject", "s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"},
    }
