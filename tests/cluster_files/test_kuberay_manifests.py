import json

import jsonschema
import pytest
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr

from tests.cluster_files.files import cluster_spec, manifest

NAMES = ["raycluster", "rayjob"]


def closed(schema):
    """Kubernetes drops unknown keys; this schema refuses them."""
    if "properties" in schema:
        properties = {key: closed(inner) for key, inner in schema["properties"].items()}
        return {"additionalProperties": False, **schema, "properties": properties}
    return {**schema, "items": closed(schema["items"])} if "items" in schema else schema


def errors(shared, name, document):
    schema = closed(json.loads((shared / f"reference/kuberay/{name}.schema.json").read_text()))
    return [error.message for error in jsonschema.Draft4Validator(schema).iter_errors(document)]


@pytest.mark.parametrize("name", NAMES)
def test_the_manifest_passes_kuberays_schema(shared, name):
    document = manifest(name)
    assert (document["apiVersion"], document["kind"].lower()) == ("ray.io/v1", name)
    assert errors(shared, name, document) == []


def test_a_typo_deep_in_a_manifest_is_found(shared):
    document = manifest("raycluster")
    document["spec"]["workerGroupSpecs"][0]["template"]["spec"]["containers"][0]["resourses"] = {}
    (error,) = errors(shared, "raycluster", document)
    assert "resourses" in error


@pytest.mark.parametrize("name", NAMES)
def test_the_autoscaler_knows_the_gpus_before_a_worker_is_up(name):
    spec = cluster_spec(name)
    config = _derive_autoscaling_config_from_ray_cr({"metadata": {"name": name, "namespace": "default"}, "spec": spec})
    head, worker = (config["available_node_types"][kind] for kind in (config["head_node_type"], "a10g"))
    assert spec["enableInTreeAutoscaling"] and config["idle_timeout_minutes"] <= 10
    assert head["resources"]["CPU"] == 0
    assert (worker["min_workers"], worker["resources"]["GPU"], worker["resources"]["accelerator_type:A10G"]) == (
        0,
        1,
        1,
    )


@pytest.mark.parametrize("name", NAMES)
def test_the_dashboard_stays_inside_kubernetes_behind_a_token(name):
    spec = cluster_spec(name)
    assert spec["authOptions"] == {"mode": "token"}
    assert spec["headGroupSpec"]["serviceType"] == "ClusterIP"
    assert not {"enableIngress", "headService"} & set(spec["headGroupSpec"])
