"""The first release neither adapted nor quantized a mixture's experts. Its runs go on in that way."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import orchestrator
from orchestrator import Job, JobError, Run
from tests.support.command import curve
from tests.support.runs import copy_of_stored_runs
from tests.support.tiny import load_plain

STORED = Path(__file__).parents[1] / "fixtures" / "format-1-mixture"
FINISHED = STORED / "finished" / "qlora"


@pytest.fixture
def stored(tmp_path):
    return copy_of_stored_runs(STORED, tmp_path / "stored")


def test_the_users_job_resumes_on_its_curve_and_exports_the_same_adapter(stored, train):
    job = Job.load(stored / "qlora.yaml", {"output.path": stored / "stopped/qlora"})
    with pytest.raises(JobError, match=r"model\.skip_experts \(was True, is False\)"):
        train(job.replace({"model.skip_experts": False}))

    run = train(job)
    unbroken = curve(map(json.loads, (FINISHED / "metrics.jsonl").read_text().splitlines()))
    assert curve(run.metrics) == pytest.approx(unbroken, rel=1e-4)
    exported = Path(orchestrator.export(run, stored / "out", checkpoint="last", quiet=True))
    expected = load_file(FINISHED / "model/adapter_model.safetensors")
    torch.testing.assert_close(load_file(exported / "adapter_model.safetensors"), expected, rtol=1e-3, atol=1e-4)


def test_a_finished_run_scores_as_it_did_and_merges_with_its_experts_unrounded(stored):
    run = Run(stored / "finished/qlora")
    loss = json.loads((FINISHED / "summary.json").read_text())["eval"]["loss"]
    assert orchestrator.evaluate(run, quiet=True)["loss"] == pytest.approx(loss, rel=1e-5)
    merged = load_plain(orchestrator.export(run, stored / "merged", merge=True, quiet=True))
    name = "model.layers.0.mlp.experts.down_proj"
    assert torch.equal(merged.get_parameter(name), load_plain(STORED / "model").get_parameter(name))


def test_the_same_job_in_a_new_folder_adapts_the_experts(stored, train):
    run = train(Job.load(stored / "qlora.yaml", {"output.path": stored / "new", "train.steps": 2}))
    assert run.job.model.skip_experts is False
    assert any(".experts." in name for name in load_file(stored / "new/model/adapter_model.safetensors"))
