"""The table of optimizers: an entry and its module are all that a new one needs."""

from dataclasses import replace

import pytest
import torch

from orchestrator import JobError, RunError
from orchestrator.engine.optimizers.base import StateTensor, UpdateRule, weight_decay_groups
from orchestrator.planner.problem import PlanningProblem
from orchestrator.spec.events import Stepped
from orchestrator.spec.optimizers import OPTIMIZERS, OptimizerKind
from tests.support.planning import gpus
from tests.support.ranks import assign, checkpoint_of, train_here

BLOCK = 16


class QuantizedMomentum(torch.optim.Optimizer):
    """SGD whose momentum is kept in 8 bits, with one scale for each block. It counts no steps."""

    def __init__(self, groups, beta):
        super().__init__(groups, {"lr": 0.0})
        self.beta = beta

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                state = self.state[weight]
                momentum = weight.grad.reshape(-1, BLOCK)
                if state:
                    momentum = momentum + self.beta * (state["codes"].view(-1, BLOCK) - 127.0) * state["scales"]
                state["scales"] = momentum.abs().amax(dim=1, keepdim=True).clamp(min=1e-30) / 127
                state["codes"] = (momentum / state["scales"] + 127).round().to(torch.uint8).view_as(weight)
                weight.sub_(momentum.view_as(weight), alpha=group["lr"])


def is_quantized(name):
    return ".mlp." in name


def build(tensors, train):
    """Two optimizers share the tensors out by name."""
    quantized = {name: tensor for name, tensor in tensors.items() if is_quantized(name)}
    others = [tensor for name, tensor in tensors.items() if not is_quantized(name)]
    beta, _ = train.optimizer.betas
    return [QuantizedMomentum(weight_decay_groups(quantized, 0.0), beta), torch.optim.SGD(others, momentum=beta)]


def state(name, shape):
    if is_quantized(name):
        return {"codes": StateTensor(torch.uint8), "scales": StateTensor(shape=(shape.numel() // BLOCK, 1))}
    return {"momentum_buffer": StateTensor()}


UPDATE_RULE = UpdateRule(build, state)
KIND = OptimizerKind("Toy", __name__, {"betas": (0.8, 0.0)}, needs_whole_tensors="quantizes its state in blocks")


@pytest.fixture
def toy_job(tiny_job, monkeypatch):
    monkeypatch.setitem(OPTIMIZERS, "toy", KIND)
    keys = {"train.optimizer": "toy", "train.learning_rate": 0.3, "data.eval": None, "output.checkpoint_every": 2}
    return lambda changes={}: tiny_job(keys | changes)


def losses(outcome):
    assert outcome.error is None, outcome.error
    return [step.loss for step in outcome.of(Stepped)]


def test_a_new_optimizer_resumes_on_its_curve_and_is_planned_by_its_state(toy_job):
    unbroken = train_here(assign(toy_job()))
    checkpoint = checkpoint_of(unbroken, 2)
    resumed = train_here(replace(assign(toy_job()), resume_from=checkpoint))
    assert losses(resumed) == losses(unbroken)[2:]

    problem = PlanningProblem(unbroken.assignment.resolved, gpus("T4", 2), workers=2)
    assert {plan.zero for plan in problem.candidates} == {0}
    (file,) = checkpoint.manifest.files
    header_bytes = 8 + int.from_bytes((checkpoint.folder / file.name).read()[:8], "little")
    assert problem.traced_model.inventory.checkpoint_bytes == file.size - header_bytes


def test_an_entry_has_its_own_keys_and_defaults(toy_job, tiny_job):
    assert toy_job().model_dump()["train"]["optimizer"] == {"type": "toy", "betas": (0.8, 0.0)}
    assert tiny_job().model_dump()["train"]["optimizer"] == {"type": "adamw", "betas": (0.9, 0.999), "eps": 1e-8}
    assert toy_job().replace({"train.optimizer.type": "adamw"}).train == toy_job({"train.optimizer": "adamw"}).train
    with pytest.raises(JobError, match="Toy has no eps"):
        toy_job({"train.optimizer": {"type": "toy", "eps": 1e-6}})
    with pytest.raises(JobError, match=r"there is no optimizer 'adam'\. Did you mean 'adamw'"):
        tiny_job({"train.optimizer": "adam"})


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"codes": StateTensor(torch.uint8)}, "keeps the state 'scales', which its update rule does not declare"),
        ({"codes": StateTensor(torch.uint8), "scales": StateTensor()}, "'scales' of Toy is not the tensor"),
    ],
)
def test_state_that_is_not_as_declared_stops_the_run_before_its_first_step(toy_job, monkeypatch, declared, message):
    rule = UpdateRule(build, lambda name, shape: declared if is_quantized(name) else state(name, shape))
    monkeypatch.setitem(globals(), "UPDATE_RULE", rule)
    outcome = train_here(assign(toy_job()))
    assert isinstance(outcome.error, RunError) and message in str(outcome.error)
    assert not outcome.of(Stepped)
