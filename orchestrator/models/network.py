"""A transformers model with its scorer: the module that backends wrap and tasks call."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self, TypeVar

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from orchestrator.models.heads import is_classifier
from orchestrator.models.packing import attend_one_by_one, causal_mask, packed_inputs
from orchestrator.models.scorer import TokenScorer

Result = TypeVar("Result")


class Network(nn.Module):
    def __init__(self, model: PreTrainedModel, has_dropout: bool = True) -> None:
        """An adapter's dropout is the user's own wish, and stays even where the model's is off."""
        super().__init__()
        self.model = model
        self._has_dropout = has_dropout
        self.classifies = is_classifier(model)
        self.is_compiled = False
        """It takes effect at the next call of `recompute`."""
        if not self.classifies:
            self.scorer = TokenScorer(model)
            self._head_name = next(name for name, it in model.named_modules() if it is model.get_output_embeddings())
        self.train()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if not self._has_dropout:
            for name, module in self.model.named_modules():
                module.training = mode and "lora_dropout" in name
        return self

    def forward(self, *, compute: Callable[["Network"], Result]) -> Result:
        """ZeRO-3 follows the use of weights only inside a call of the root module, so all work goes through here."""
        return compute(self)

    def hidden_states(self, **inputs: Any) -> torch.Tensor:
        """What the model would give its head, for every position."""
        any_input = next(value for value in inputs.values() if isinstance(value, torch.Tensor))
        if inputs.keys() == {"input_ids"} and (mask := causal_mask(self.model, any_input)) is not None:
            inputs["attention_mask"] = mask
        return self.without_head(any_input.new_zeros(1), inputs)[0]

    def packed_hidden_states(self, input_ids: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        """For one row that holds examples of these lengths."""
        inputs = packed_inputs(self.model, input_ids, lengths, self.attend)
        return self.model.base_model(**inputs, use_cache=False)[0] if self.classifies else self.hidden_states(**inputs)

    def attend(self, *operands: Any) -> torch.Tensor:
        """Attention within each packed example. A kernel may take its place."""
        return attend_one_by_one(*operands)

    def class_logits(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        """A classifier's, in fp32, for texts that are padded on the right."""
        model, inputs = self.model, {"input_ids": input_ids, "attention_mask": attention_mask}
        if not (model.config.is_encoder_decoder and hasattr(model, "classification_head")):
            return model(
                **inputs, **{"use_cache": False} if getattr(model.config, "use_cache", None) else {}
            ).logits.float()
        # Their own forward pass looks for end tokens, and fails if one text has more of them than another.
        shifted = {"decoder_input_ids": model._shift_right(input_ids)} if hasattr(model, "_shift_right") else {}
        hidden = model.base_model(**inputs, **shifted, use_cache=False)[0]
        return model.classification_head(
            hidden[torch.arange(len(hidden), device=hidden.device), attention_mask.sum(dim=1) - 1]
        ).float()

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}

    def layers(self) -> list[nn.Module]:
        blocks = getattr(self.model, "_no_split_modules", None) or ()
        marked = [module for module in self.model.modules() if isinstance(module, GradientCheckpointingLayer)]
        return marked or [module for module in self.model.modules() if type(module).__name__ in blocks]

    def recompute(self, share: float) -> None:
        """Activation checkpointing, for the first layers only: the last ones give their memory back soonest."""
        layers = self.layers()
        for layer in layers:
            vars(layer).pop("forward", None)
            if self.is_compiled:
                layer.forward = torch.compile(layer.forward, dynamic=True)
        for layer in layers[: recomputed_layers(share, len(layers))]:
            # The reentrant kind would leave adapters without gradients when the embeddings are frozen.
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)

    def without_head(self, probe: torch.Tensor, inputs: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
        """Runs the model with a stand-in for its head that answers `probe`. Gives the head's input and the logits."""
        head = self.model.get_submodule(self._head_name)
        stand_in = _HeadStandIn(probe, self.scorer.dtype)
        self.model.set_submodule(self._head_name, stand_in)
        try:
            logits = self.model(**inputs, use_cache=False).logits
        finally:
            self.model.set_submodule(self._head_name, head)
        return stand_in.hidden, logits


def recomputed_layers(share: float, layers: int) -> int:
    return max(1, round(share * layers)) if share else 0


class _HeadStandIn(nn.Module):
    hidden: torch.Tensor

    def __init__(self, answer: torch.Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = answer.to(dtype)  # some models ask their head's weight for its dtype

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        self.hidden = hidden
        return self.weight.view(1, 1, -1)
