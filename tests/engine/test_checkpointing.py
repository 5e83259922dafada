"""State that one plan wrote, read by another."""

import itertools
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from orchestrator.engine import checkpointing
from orchestrator.spec.events import Stepped
from tests.support.ranks import assign, checkpoint_of, stored_state, train_all, train_here

# Each leg goes on from the checkpoint that the one before wrote one step in.
LEGS = [
    {"workers": 2, "zero": 3},
    {"workers": 1, "zero": 0},
    {"workers": 3, "zero": 2, "offload_optimizer": "cpu"},
    {"workers": 3, "zero": 3, "offload_optimizer": "cpu", "offload_parameters": "cpu"},
    {"workers": 2, "zero": 1},
    {"workers": 2, "zero": 0},
    {"workers": 3, "zero": 3},
]
JOBS = {"full": {}, "lora": {"adapter": "lora"}}


def tail(outcome, after):
    assert outcome.error is None, outcome.error
    steps = [step for step in outcome.of(Stepped) if step.step > after]
    return [value for step in steps for value in (step.step, step.loss, step.grad_norm, step.learning_rate)]


def resumed(job, checkpoint, **plan):
    return replace(assign(job, **plan), resume_from=checkpoint)


@pytest.mark.parametrize("legs", [LEGS[:3], pytest.param(LEGS, marks=pytest.mark.slow)], ids=len)
def test_the_curve_is_unbroken_over_workers_stages_and_offload(tiny_job, legs):
    def job(name):
        return tiny_job({**JOBS[name], "data.eval": None, "train.steps": len(legs) + 1, "output.checkpoint_every": 1})

    unbroken = {name: train_here(assign(job(name))) for name in JOBS}
    checkpoints = dict.fromkeys(unbroken)
    for done, plan in enumerate(legs):
        outcomes = train_all({name: resumed(job(name), checkpoints[name], **plan) for name in unbroken})
        for name, outcome in outcomes.items():
            assert tail(outcome, 0) == pytest.approx(tail(unbroken[name], done), rel=1e-4), (name, plan)
            checkpoints[name] = checkpoint_of(outcome, done + 1)


@pytest.mark.slow
def test_with_dropout_and_an_unchanged_plan_the_resumed_run_is_identical(tiny_job):
    def job(precision):
        changes = {"model.config.attention_dropout": 0.2, "train.precision": precision}
        return tiny_job({**changes, "data.eval": None, "output.checkpoint_every": 2})

    cases = list(itertools.product(["fp32", "bf16", "fp16"], [0, 2, 3]))
    plans = {case: {"workers": 2, "zero": case[1], "recompute": 0.5} for case in cases}
    first = train_all({case: assign(job(case[0]), **plans[case]) for case in cases})
    second = train_all({case: resumed(job(case[0]), checkpoint_of(first[case], 2), **plans[case]) for case in cases})
    for case in cases:
        assert tail(second[case], 0) == tail(first[case], 2), case


def test_ranks_share_the_trained_state_and_store_no_frozen_weight(tiny_job):
    plans = {zero: assign(tiny_job({"adapter": "lora", "data.eval": None}), workers=3, zero=zero) for zero in (0, 1, 3)}
    for outcome in train_all(plans).values():
        checkpoint = checkpoint_of(outcome, 4)
        saved = load_file(f"{outcome.assignment.job.output.path}/model/adapter_model.safetensors")
        weights = stored_state(checkpoint, "weight")
        assert len(weights) == len(saved)
        for name, weight in weights.items():
            assert torch.equal(weight, saved[f"base_model.model.{name.replace('.default', '')}"].flatten())
        for rank in range(3):
            files = [file for file in checkpoint.manifest.files if file.name.startswith(f"rank-{rank}-")]
            held = sum(length for file in files for _, length in file.slices.values())
            assert held == pytest.approx(sum(map(len, weights.values())) / 3, rel=0.02)


def test_files_are_cut_inside_parameters_and_read_back_whole(tiny_job, monkeypatch):
    monkeypatch.setattr(checkpointing, "FILE_BYTES", 10_000)
    keys = {"data.eval": None, "output.checkpoint_every": 2}
    first = train_here(assign(tiny_job(keys)))
    checkpoint = checkpoint_of(first, 2)
    files = checkpoint.manifest.files
    assert max(12 * sum(length for _, length in file.slices.values()) for file in files) <= 10_000
    assert sum("model.embed_tokens.weight" in file.slices for file in files) > 5
    assert tail(train_here(resumed(tiny_job(keys), checkpoint)), 0) == tail(first, 2)
