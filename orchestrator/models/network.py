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
from orchestrator.models.divergence import TokenDivergence
from orchestrator.models.heads import is_classifier
from orchestrator.models.last_layer import skipping_unread
from orchestrator.models.long_context.chunking import chunkable_modules
from orchestrator.models.long_context.offload import ActivationOffload, Store
from orchestrator.models.long_context.sequence import SequenceGroup
from orchestrator.models.packed import Packed, PackedRow, to_device
from orchestrator.models.scorer import TokenScorer
from orchestrator.models.tree_attention import attend_in_tree

Result = TypeVar("Result")


class Network(nn.Module):
    def __init__(self, model: PreTrainedModel, has_dropout: bool = True, teacher: "Network | None" = None) -> None:
        """Without `has_dropout` the model's own dropout is off. An adapter's is the user's wish, and stays."""
        super().__init__()
        self.model = model
        self._has_dropout = has_dropout
        self.classifies = is_classifier(model)
        self.is_compiled = False
        """It takes effect at the next call of `recompute`."""
        self.activation_store: Store | None = None
        """Likewise. The inputs of recomputed layers wait there."""
        self.skips_unread = False
        """Likewise. The last layer then leaves out the tokens of a packed row that the task does not read."""
        self.sequence_group = SequenceGroup()
        """The workers that share each packed row."""
        if not self.classifies:
            self.scorer = TokenScorer(model)
            head = model.get_output_embeddings()
            self._head_name = next(name for name, module in model.named_modules() if module is head)
        self.teacher = teacher
        """It is frozen and has no dropout, and is sharded and equipped with this one."""
        if teacher:
            self.divergence = TokenDivergence(self.scorer, teacher.scorer)
        self.train()

    def with_teacher(self) -> list["Network"]:
        return [self, self.teacher] if self.teacher else [self]

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.teacher:
            self.teacher.eval()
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

    def packed_hidden_states(self, row: PackedRow) -> torch.Tensor:
        """Does the same for a packed row. It gives those of the tokens that the task reads: [tokens, hidden size]."""
        hidden = self.own_hidden_states(row)
        if self.sequence_group.size > 1:
            hidden = self.sequence_group.joined(hidden)
        return hidden.squeeze(0).index_select(0, to_device(row.places_of(row.read), row.device))

    def own_hidden_states(self, row: PackedRow) -> torch.Tensor:
        """Gives [1, tokens, hidden size] for this worker's part of a row: without sequence parallelism, all of it."""
        group = self.sequence_group
        if group.size == 1:
            attend = self.attend if row.tree is None else self.attend_in_tree
            return self.hidden_states(**packed_inputs(self.model, row.input_ids(), row.layout(), attend))
        layout = Packed.of(group.padded(torch.from_numpy(row.lengths)), row.device)
        inputs = packed_inputs(self.model, row.input_ids(), layout, partial(group.attend, self.attend))
        return self.hidden_states(**part_of_row(inputs, group.own_part))

    def attend(self, *operands: Any) -> torch.Tensor:
        """Attends within each packed example. A kernel may take its place."""
        return attend_one_by_one(*operands)

    def attend_in_tree(self, *operands: Any) -> torch.Tensor:
        """Does the same where examples share their prefixes."""
        return attend_in_tree(*operands)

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
        return [module for network in self.with_teacher() for module in chunkable_modules(network.layers())]

    def recompute(self, share: float) -> None:
        """Sets gradient checkpointing on this share of the layers. The last ones give their memory back soonest."""
        if self.teacher:
            self.teacher.recompute(0)
        layers = self.layers()
        for layer in layers:
            vars(layer).pop("forward", None)
            if self.is_compiled:
                layer.forward = torch.compile(layer.forward, dynamic=True)
        if self.skips_unread and not self.is_compiled:
            layers[-1].forward = skipping_unread(layers[-1], layers[-1].forward)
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
