"""A transformers model with its scorer: the module that backends wrap and tasks call."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self, TypeVar

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from orchestrator.models.attention import attend_one_by_one, packed_inputs, part_of_row, unpacked_inputs
from orchestrator.models.heads import is_classifier
from orchestrator.models.long_context.chunking import chunkable_modules
from orchestrator.models.long_context.offload import ActivationOffload, Store
from orchestrator.models.long_context.sequence import SequenceGroup
from orchestrator.models.scorer import TokenScorer

Result = TypeVar("Result")


class Network(nn.Module):
    def __init__(self, model: PreTrainedModel, has_dropout: bool = True) -> None:
        """Without `has_dropout` the model's own dropout is off. An adapter's is the user's wish, and stays."""
        super().__init__()
        self.model = model
        self._has_dropout = has_dropout
        self.classifies = is_classifier(model)
        self.is_compiled = False
        """It takes effect at the next call of `recompute`."""
        self.activation_store: Store | None = None
        """Likewise. The inputs of recomputed layers wait there."""
        self.sequence_group = SequenceGroup()
        """The workers that share each packed row."""
        if not self.classifies:
            self.scorer = TokenScorer(model)
            head = model.get_output_embeddings()
            self._head_name = next(name for name, module in model.named_modules() if module is head)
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
        """Gives what the model would give its head: [batch, tokens, hidden size]."""
        any_input = next(value for value in inputs.values() if isinstance(value, torch.Tensor))
        if inputs.keys() == {"input_ids"}:
            inputs = unpacked_inputs(self.model, any_input)
        if self.classifies:
            return self.model.base_model(**inputs, use_cache=False)[0]
        return self.without_head(any_input.new_zeros(1), inputs)[0]

    def packed_hidden_states(self, input_ids: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        """Does the same for one row, [1, tokens], that holds examples of these lengths."""
        own = self.own_hidden_states(input_ids, lengths)
        if self.sequence_group.size == 1:
            return own
        return self.sequence_group.joined(own)[:, : input_ids.shape[1]]

    def own_hidden_states(self, input_ids: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        """Gives those of this worker's part of a packed row, which is all of it without sequence parallelism."""
        group = self.sequence_group
        if group.size == 1:
            return self.hidden_states(**packed_inputs(self.model, input_ids, lengths, self.attend))
        inputs = packed_inputs(self.model, input_ids, group.padded(lengths), partial(group.attend, self.attend))
        return self.hidden_states(**part_of_row(inputs, group.own_part))

    def attend(self, *operands: Any) -> torch.Tensor:
        """Attends within each packed example. A kernel may take its place."""
        return attend_one_by_one(*operands)

    def class_logits(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        """Gives a classifier's logits, [batch, labels] in fp32, for texts that are padded on the right."""
        model = self.model
        inputs: dict[str, Any] = {"input_ids": input_ids, "attention_mask": attention_mask}
        if not (model.config.is_encoder_decoder and hasattr(model, "classification_head")):
            if getattr(model.config.get_text_config(), "use_cache", None):
                inputs["use_cache"] = False
            return model(**inputs).logits.float()
        # Their own forward pass looks for end tokens, and fails if one text has more of them than another.
        if hasattr(model, "_shift_right"):
            inputs["decoder_input_ids"] = model._shift_right(input_ids)
        hidden = model.base_model(**inputs, use_cache=False)[0]
        rows = torch.arange(len(hidden), device=hidden.device)
        last_tokens = attention_mask.sum(dim=1) - 1
        return model.classification_head(hidden[rows, last_tokens]).float()

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}

    def layers(self) -> list[nn.Module]:
        blocks = getattr(self.model, "_no_split_modules", None) or ()
        marked = [module for module in self.model.modules() if isinstance(module, GradientCheckpointingLayer)]
        return marked or [module for module in self.model.modules() if type(module).__name__ in blocks]

    def chunkable_modules(self) -> list[nn.Module]:
        return chunkable_modules(self.model, self.layers())

    def recompute(self, share: float) -> None:
        """Sets gradient checkpointing on this share of the layers. The last ones give their memory back soonest."""
        layers = self.layers()
        for layer in layers:
            vars(layer).pop("forward", None)
            if self.is_compiled:
                layer.forward = torch.compile(layer.forward, dynamic=True)
        # The reentrant kind would leave adapters without gradients when the embeddings are frozen.
        checkpointed: Callable[..., Any] = partial(checkpoint, use_reentrant=False)
        if self.activation_store:
            checkpointed = ActivationOffload(self.activation_store).checkpoint
        for layer in layers[: recomputed_layers(share, len(layers))]:
            layer.forward = partial(checkpointed, layer.forward)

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
