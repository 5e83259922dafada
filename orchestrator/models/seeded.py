"""New weights, seeded by parameter name, so that they do not depend on how the model is sharded."""

import hashlib
from collections.abc import Container, Iterator
from contextlib import contextmanager

import torch
from torch import nn
from transformers import PreTrainedModel

from orchestrator.spec.errors import JobError


def derived_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256("/".join(map(str, parts)).encode()).digest()[:7])


@contextmanager
def seeded_by_name(seed: int, name: str) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derived_seed(seed, name))
        yield


def random_weights(
    twin: PreTrainedModel, seed: int, only: Container[str] | None = None
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields each parameter as the architecture itself would draw it.

    `twin` is a spare fp32 skeleton. Only one of its parameters is real at a time, so the initialisers, which also
    write to their neighbours, draw random numbers for that one alone.
    """
    for name, weightless in list(twin.named_parameters()):
        if only is not None and name not in only:
            continue
        path, _, attribute = name.rpartition(".")
        owner = twin.get_submodule(path)
        value = nn.Parameter(torch.full(weightless.shape, torch.nan))
        setattr(owner, attribute, value)
        with torch.no_grad(), seeded_by_name(seed, name):
            _initialise(twin, path)
            if value.isnan().any() and hasattr(owner, "reset_parameters"):
                owner.reset_parameters()
        setattr(owner, attribute, weightless)
        if value.isnan().any():
            raise JobError(f"model.init: {type(twin).__name__} has no rule for drawing {name}. Use pretrained weights.")
        yield name, value.detach()


def _initialise(model: PreTrainedModel, path: str) -> None:
    """Runs the initialisers of a module and then of its ancestors, in the order of `initialize_weights`."""
    module = nearest_model = model
    lineage = [(module, nearest_model)]
    for part in filter(None, path.split(".")):
        module = module.get_submodule(part)
        if isinstance(module, PreTrainedModel):
            nearest_model = module
        lineage.append((module, nearest_model))
    for module, nearest_model in reversed(lineage):
        nearest_model._init_weights(module)
