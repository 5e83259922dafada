"""Experts are found by their structure, so those of every family in transformers are computed, listed by us or not."""

import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

from orchestrator.models.experts.layer import route_experts, routed_layers

_MARKED_CLASS = re.compile(r"^@use_experts_implementation.*\n(?:@.*\n)*class (\w+)", re.MULTILINE)
CLASSES = [
    (f"transformers.models.{file.parent.name}.{file.stem}", name)
    for file in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
    for name in _MARKED_CLASS.findall(file.read_text())
]


class AnyConfig:
    """Answers what the experts of some family ask their config for."""

    _experts_implementation = "eager"
    hidden_size = 16

    def __getattr__(self, name):
        if name in ("moe_latent_size", "swiglu_limits", "zero_expert_num"):
            return None
        if "act" in name:
            return "silu"
        if name.endswith(("size", "dim")):
            return 24
        return 6 if "experts" in name else 1.5


@pytest.mark.slow
@pytest.mark.parametrize(("module", "name"), CLASSES, ids=[name for _, name in CLASSES])
def test_values_and_gradients_are_those_of_the_familys_own_loop(module, name):
    torch.manual_seed(0)
    kind = getattr(importlib.import_module(module), name)
    layer = {"layer_idx": 0} if "layer_idx" in inspect.signature(kind.__init__).parameters else {}
    experts = kind(AnyConfig(), **layer)
    for weight in experts.parameters():
        nn.init.normal_(weight, std=0.3)
    width = experts.down_proj.shape[2 if experts.is_transposed else 1]
    hidden = torch.randn(9, width, requires_grad=True)
    weights, choices = torch.rand(9, experts.num_experts).topk(2)
    leaves = [hidden, weights.requires_grad_(), *experts.parameters()]

    def results():
        outputs = experts(hidden, choices, weights)
        return outputs, torch.autograd.grad(outputs.sin().sum(), leaves)

    expected = results()
    block = nn.ModuleDict({"experts": experts})
    route_experts(block)
    assert routed_layers(block) == [experts]
    torch.testing.assert_close(results(), expected, rtol=1e-4, atol=1e-4)
