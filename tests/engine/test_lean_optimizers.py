"""8-bit AdamW and Muon follow their libraries in a plain loop, under every plan that takes them, and resume."""

import functools
import importlib
from dataclasses import replace

import pytest
import torch

from orchestrator.engine.optimizers.muon import MuonInFp32
from orchestrator.models.bitsandbytes_import import import_bitsandbytes
from tests.support.ranks import assign, checkpoint_of, train_all, train_here
from tests.support.reference import reference_curve


def adamw_8bit_for(name, weight):
    import_bitsandbytes()
    is_quantized = ".mlp." in name  # only these are large enough, besides the embeddings
    return importlib.import_module("bitsandbytes.optim").AdamW8bit if is_quantized else torch.optim.AdamW


def muon_for(name, weight):
    if weight.dim() == 2 and ".layers." in name:
        return functools.partial(MuonInFp32, adjust_lr_fn="match_rms_adamw")
    return torch.optim.AdamW


LIBRARIES = {"adamw_8bit": adamw_8bit_for, "muon": muon_for}


@pytest.fixture(params=LIBRARIES)
def job_of(request, tiny_job, tiny_model):
    keys = {"train.optimizer": request.param, "data.eval": None, "output.checkpoint_every": 2}
    keys["model.path"] = str(tiny_model(intermediate_size=130))
    return lambda changes={}: tiny_job(keys | changes)


def test_it_follows_a_plain_loop_and_resumes_with_its_state_offloaded(job_of, tiny_rows):
    job = job_of()
    unbroken = train_here(assign(job))
    expected = reference_curve(job, tiny_rows["train"], optimizer_for=LIBRARIES[job.train.optimizer.type])
    assert unbroken.curve == pytest.approx(expected, rel=1e-4)

    resumed = replace(assign(job_of(), offload_optimizer="cpu"), resume_from=checkpoint_of(unbroken, 2))
    assert train_here(resumed).curve == unbroken.curve[2:4] + unbroken.curve[6:]


@pytest.mark.parametrize("shape", [(24, 40), (40, 24)])
def test_muon_in_fp32_is_torchs_but_for_the_rounding_of_bf16(shape):
    def change_by(optimizer_class):
        start, *gradients = torch.randn(4, *shape, generator=torch.Generator().manual_seed(0))
        weight = start.clone()
        optimizer = optimizer_class([weight], lr=0.1, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
        for gradient in gradients:
            weight.grad = gradient
            optimizer.step()
        return weight - start

    expected = change_by(torch.optim.Muon)
    assert (change_by(MuonInFp32) - expected).norm() < 8 * 2**-8 * expected.norm()


@pytest.mark.slow
def test_plans_agree(job_of):
    plans = {
        "plain": {},
        "single": {"micro_batch": 1, "kernels": "reference"},
        "two": {"workers": 2, "packing": True, "recompute": 1.0, "offload_optimizer": "cpu"},
    }
    outcomes = train_all({name: assign(job_of({"train.steps": 12}), **plan) for name, plan in plans.items()})
    for outcome in outcomes.values():
        assert outcome.curve == pytest.approx(outcomes["plain"].curve, rel=1e-4)


@pytest.mark.parametrize("optimizer", ["adamw", pytest.param("adafactor", marks=pytest.mark.slow)])
def test_offloaded_masters_change_no_digit_and_are_read_from_a_checkpoint(tiny_job, optimizer):
    keys = {"train.optimizer": optimizer, "train.precision": "bf16", "data.eval": None, "output.checkpoint_every": 2}
    offloaded = train_here(assign(tiny_job(keys), offload_optimizer="cpu"))
    assert offloaded.curve == train_here(assign(tiny_job(keys))).curve
    resumed = replace(assign(tiny_job(keys), offload_optimizer="cpu"), resume_from=checkpoint_of(offloaded, 2))
    assert train_here(resumed).curve == offloaded.curve[2:4] + offloaded.curve[6:]
