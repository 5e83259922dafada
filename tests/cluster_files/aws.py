"""Ray's AWS provider against moto. Nothing here may connect to a machine: moto gives them real public addresses."""

import boto3
import pytest
from ray.autoscaler._private.aws import utils
from ray.autoscaler._private.aws.node_provider import AWSNodeProvider

REGION = "us-west-2"


def use_fake_account(patch: pytest.MonkeyPatch, home):
    for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL"):
        patch.delenv(name, raising=False)
    patch.setenv("HOME", str(home))  # Ray writes a key there
    patch.setenv("AWS_ACCESS_KEY_ID", "test")
    patch.setenv("AWS_SECRET_ACCESS_KEY", "test")
    patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    patch.setenv("MOTO_EC2_LOAD_DEFAULT_AMIS", "false")  # saves seconds
    patch.setattr(boto3, "DEFAULT_SESSION", None)
    utils.resource_cache.cache_clear()
    utils.client_cache.cache_clear()


def launch(config):
    """One machine of each node type, as EC2 describes it."""
    config = AWSNodeProvider.bootstrap_config(config)
    provider, machines = AWSNodeProvider(config["provider"], config["cluster_name"]), {}
    for name, node in config["available_node_types"].items():
        (machines[name],) = provider.create_node(node["node_config"], {"ray-user-node-type": name}, 1).values()
        machines[name].reload()
    return machines


def ways_in(ec2, machine):
    """(protocol, first port, last port, source) of each rule that admits anything but the machine's own group."""
    ids = [group["GroupId"] for group in machine.security_groups]
    assert ids
    return {
        (rule["IpProtocol"], rule.get("FromPort"), rule.get("ToPort"), source[key])
        for group in ec2.describe_security_groups(GroupIds=ids)["SecurityGroups"]
        for rule in group["IpPermissions"]
        for kind, key in _SOURCES.items()
        for source in rule.get(kind, [])
        if source[key] != group["GroupId"]
    }


_SOURCES = {
    "IpRanges": "CidrIp",
    "Ipv6Ranges": "CidrIpv6",
    "PrefixListIds": "PrefixListId",
    "UserIdGroupPairs": "GroupId",
}
