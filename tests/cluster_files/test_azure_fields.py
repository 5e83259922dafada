"""Ray's schema does not look inside `node_config`, which becomes the parameters of Ray's deployment template."""

import json

import pytest

from tests.cluster_files.files import AUTOSCALER, USER_CIDR, filled, launcher

TYPES = {"string": str, "int": int, "bool": bool, "object": dict, "array": list}
SET_BY_RAY = {"adminUsername", "publicKey", "vmName", "vmTags", "vmCount", "msi", "nsg", "subnet"}


def template(name):
    return json.loads((AUTOSCALER / f"_private/_azure/azure-{name}-template.json").read_text())


@pytest.mark.parametrize("kind", ["head", "a100"])
def test_the_parameters_are_those_of_rays_template(kind):
    node = launcher("azure")["available_node_types"][kind]["node_config"]
    given, known = node.pop("azure_arm_parameters"), template("vm")["parameters"]
    assert not node
    assert {key: type(value) for key, value in given.items()} == {key: TYPES[known[key]["type"]] for key in given}
    assert {key for key in known if "defaultValue" not in known[key]} - SET_BY_RAY <= set(given)
    assert given["osDiskSize"] >= (200 if kind == "head" else 300)


def test_rays_security_group_opens_only_the_rule_that_the_file_names():
    (group,) = [each for each in template("config")["resources"] if each["type"].endswith("/networkSecurityGroups")]
    (rule,) = group["properties"]["securityRules"]
    assert (rule["properties"]["destinationPortRange"], rule["properties"]["sourceAddressPrefix"]) == ("22", "*")
    assert template("config")["variables"]["nsgName"] == "[concat('ray-', parameters('clusterId'), '-nsg')]"
    config, text = launcher("azure"), filled("clusters/azure.yaml")
    assert f"--nsg-name ray-{config['cluster_name']}-{config['provider']['unique_id']}-nsg " in text
    assert f"--name {rule['name']} " in text


def test_each_nodes_firewall_lets_the_user_and_the_other_nodes_in_before_it_closes():
    """Enabled any earlier, it would cut off the connection through which Ray sends the remaining commands."""
    config = launcher("azure")
    commands = [command.split() for command in config["initialization_commands"] if " ufw " in command]
    admitted = {words[words.index("from") + 1] for words in commands if "allow" in words}
    assert admitted == {USER_CIDR, config["provider"]["subnet_mask"]}
    assert commands[-1][-1] == "enable"
