"""What a job needs of the machines that it runs on."""

import pytest
from packaging.requirements import Requirement

import orchestrator
from orchestrator import JobError
from orchestrator.cluster import software
from orchestrator.cluster.ray.inspection import difference
from orchestrator.cluster.software import LIBRARIES
from tests.support.s3 import S3

VANISHING = "/tmp/ray/session_1/runtime_resources/working_dir_files/_ray_pkg_1/runs/one"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"output.path": VANISHING}, "deleted after the job"),
        ({"resources.env": "NOT_SET_ANYWHERE"}, "NOT_SET_ANYWHERE, which is not set"),
        ({"resources.env": ["CUDA_VISIBLE_DEVICES"]}, "each node has its own"),
        ({"resources.pip": ["numpy<1"]}, "numpy<1 is not installed here"),
        ({"resources.pip": ["-r requirements.txt"]}, "is not a requirement"),
        ({"resources.pip": ["a @ git+https://me:word@example.com/a"]}, "holds a password"),
        ({"resources.wait": "5m"}, "set accelerator"),
    ],
)
def test_what_is_lacking_is_named_before_ray_starts(tiny_job, changes, message):
    with pytest.raises(JobError, match=message):
        orchestrator.run(tiny_job(changes), address="127.0.0.1:9", quiet=True)


@pytest.mark.parametrize("given", [["HF_TOKEN=hunter2"], {"HF_TOKEN": "hunter2"}, ["hf_" + "hunter2" * 5]])
def test_a_value_in_the_place_of_a_name_is_not_repeated(tiny_job, given):
    with pytest.raises(JobError, match="only the names") as refusal:
        tiny_job({"resources.env": given})
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("key", ["output.path", "output.cache"])
def test_a_missing_bucket_is_named(tiny_job, key):
    with S3() as s3, pytest.raises(JobError, match=f"{key}: there is no bucket 'other-"):
        orchestrator.run(tiny_job({key: s3.uri("runs/one").replace("bucket-", "other-")}), ray=False, quiet=True)


def test_a_node_with_other_software_is_told_apart():
    here, added = software.versions([*LIBRARIES, "numpy"]), [Requirement("numpy>=2")]
    assert difference(here, here, added) is None
    assert "another version of orchestrator" in difference(here, here | {"orchestrator": "0"}, added)
    assert f"has peft 0.1, and this one has peft {here['peft']}" in difference(here, here | {"peft": "0.1"}, added)
    assert "lacks numpy>=2" in difference(here, here | {"numpy": "1.26"}, added)


def test_plan_takes_the_accelerator_for_its_card(tiny_job):
    job = tiny_job({"resources": {"accelerator": "T4", "workers": 2}})
    assert orchestrator.plan(job) == orchestrator.plan(job, gpu="T4") != orchestrator.plan(job, gpu="A10G")
