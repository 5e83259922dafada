"""The files of clusters/ and infra/, filled in as by a user."""

import re
from pathlib import Path

import ray
import yaml
from ray.autoscaler._private.util import prepare_config

ROOT = Path(__file__).parents[2]
AUTOSCALER = Path(ray.__file__).parent / "autoscaler"
LAUNCHERS = sorted(path.stem for path in ROOT.glob("clusters/*.yaml"))
AWS = [name for name in LAUNCHERS if name.startswith("aws-")]
USER_CIDR = "203.0.113.7/32"
VALUES = {
    "BUCKET": "runs",
    "HEAD_IP": "127.0.0.1",
    "IMAGE": "example/orchestrator",
    "IMAGE_ID": "ami-12345678",
    "PROJECT_ID": "example",
    "SECURITY_GROUP_ID": "sg-12345678",
    "SERVICE_ACCOUNT": "trainer",
    "SSH_KEY_PATH": "key",
    "SSH_USER": "root",
    "WORKER_IPS": "127.0.0.2",
    "YOUR_CIDR": USER_CIDR,
}


def filled(path, **values):
    return re.sub(r"FILL_IN_([A-Z_]+)", lambda mark: str((VALUES | values)[mark[1]]), (ROOT / path).read_text())


def written(name, **values):
    return yaml.safe_load(filled(f"clusters/{name}.yaml", **values))


def launcher(name, **values):
    """With Ray's defaults for whatever the file leaves out."""
    return prepare_config(written(name, **values))


def manifest(name):
    return yaml.safe_load(filled(f"infra/kubernetes/{name}.yaml"))


def cluster_spec(name):
    spec = manifest(name)["spec"]
    return spec.get("rayClusterSpec", spec)


def provider_keys(folder):
    """The keys of `provider` that Ray's code for a cloud reads."""
    source = "".join(path.read_text() for path in (AUTOSCALER / "_private" / folder).glob("*.py"))
    return {"type", *re.findall(r'(?:provider_config|\["provider"\])(?:\[|\.get\(\s*)"(\w+)"', source)}
