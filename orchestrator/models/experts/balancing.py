"""The load-balancing loss of a mixture (Switch Transformers' auxiliary loss), taken over each example alone.

transformers takes it over whatever rows share a forward pass, so there it depends on the micro-batch. For one example
the two are the same: experts × Σ (share of the tokens that chose an expert × its mean probability), where shares and
means are over the example's tokens in all layers.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from transformers import PreTrainedModel
from transformers.utils.output_capturing import OutputRecorder

from orchestrator.models.experts.structure import routers
from orchestrator.spec.errors import JobError

Tensor = torch.Tensor

_FLAG = "output_router_logits"
_ATTRIBUTE = "balancing_loss"


class BalancingLoss:
    """Watches a model's routers. Its hooks stay in place, as compiled layers would not notice a later one."""

    def __init__(self, coefficient: float, top_k: int, routers: dict[nn.Module, int]) -> None:
        """`routers` gives, for each one, the place of the logits among its outputs."""
        self._coefficient = coefficient
        self._top_k = top_k
        self._counts: RouterCounts | None = None
        for router, logits_index in routers.items():
            router.register_forward_hook(torch.compiler.disable(partial(self._count, logits_index)))

    @contextmanager
    def counting(
        self, example_of_token: Tensor, examples: int, places: Tensor | None = None
    ) -> Iterator["RouterCounts"]:
        """Counts what the routers do in the forward pass within. Padding has the number `examples`.

        Where prefixes are shared, `places` says which of the computed tokens stands for each token.
        """
        self._counts = RouterCounts(self._coefficient, self._top_k, example_of_token.flatten(), examples, places)
        try:
            yield self._counts
        finally:
            self._counts = None

    def _count(self, logits_index: int, _router: nn.Module, _inputs: Any, outputs: Any) -> None:
        if self._counts is None:
            return
        logits = outputs if isinstance(outputs, Tensor) else outputs[logits_index]
        # Nothing is counted when gradient checkpointing recomputes the layer, so it could not restore what is saved.
        with saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            self._counts.add(logits.flatten(0, -2))


class RouterCounts:
    """Sums for each example and expert, over tokens and layers. The last row takes the padding."""

    def __init__(
        self, coefficient: float, top_k: int, example_of_token: Tensor, examples: int, places: Tensor | None
    ) -> None:
        self._places = places
        self._coefficient = coefficient
        self._top_k = top_k
        self._example_of_token = example_of_token
        self._rows = examples + 1
        self._choices: Any = 0
        self._probabilities: Any = 0

    def add(self, logits: Tensor) -> None:
        """Takes one layer's [tokens, experts]."""
        if self._places is None and len(logits) != len(self._example_of_token):
            raise _refusal("It needs a task that runs the model on the batch's input_ids, as they are.")
        probabilities = logits.softmax(dim=1, dtype=torch.float32)
        choices = probabilities.detach().topk(self._top_k, dim=1).indices
        is_chosen = torch.zeros_like(probabilities).scatter_(1, choices, 1.0)
        if self._places is not None:
            is_chosen, probabilities = (rows.index_select(0, self._places) for rows in (is_chosen, probabilities))
        zeros = probabilities.new_zeros(self._rows, logits.shape[1])
        self._choices = self._choices + zeros.index_add(0, self._example_of_token, is_chosen)
        self._probabilities = self._probabilities + zeros.index_add(0, self._example_of_token, probabilities)

    def losses(self, summed: Callable[[Tensor], Tensor]) -> Tensor:
        """Returns each example's loss, times the coefficient. `summed` adds up over workers that share the examples."""
        choices, probabilities = summed(self._choices[:-1]), summed(self._probabilities[:-1])
        routed_tokens = choices.sum(dim=1) / self._top_k
        experts = choices.shape[1]
        return self._coefficient * experts * (choices * probabilities).sum(dim=1) / routed_tokens.square()


def take_over_balancing_loss(model: PreTrainedModel) -> None:
    """If a skeleton's config asks for the loss, gives it ours, and keeps transformers from computing its own."""
    config = model.config.get_text_config()
    if not getattr(config, _FLAG, False):
        return
    top_k = getattr(config, "num_experts_per_tok", None)
    coefficient = getattr(config, "router_aux_loss_coef", None)
    recorded = _recorded_routers(model)
    if not recorded or top_k is None or coefficient is None or model.config.is_encoder_decoder:
        raise _refusal(f"There is no such loss for {type(model).__name__}.")
    setattr(config, _FLAG, False)
    if coefficient:
        setattr(model, _ATTRIBUTE, BalancingLoss(coefficient, top_k, recorded))


def _refusal(reason: str) -> JobError:
    return JobError(
        f"this model's config has {_FLAG}: true, which asks for a loss that balances its experts. {reason} "
        f"Set model.config.{_FLAG} to false."
    )


def balancing_loss_of(model: nn.Module) -> BalancingLoss | None:
    return getattr(model, _ATTRIBUTE, None)


def _recorded_routers(model: PreTrainedModel) -> dict[nn.Module, int]:
    """Finds those whose logits transformers would return, each with the place of the logits among its outputs."""
    recorded: dict[nn.Module, int] = {}
    for module in model.modules():
        recorder = (getattr(module, "_can_record_outputs", None) or {}).get("router_logits")
        if isinstance(recorder, OutputRecorder):
            recorded |= {
                router: recorder.index for router in routers(model) if isinstance(router, recorder.target_class)
            }
    return recorded
