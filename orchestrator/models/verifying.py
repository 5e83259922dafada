"""Checks on a loaded model, for what would otherwise be learned wrongly in silence.

To find whether some outputs see tokens that they must not, only those tokens are changed, at equal shapes. A sound
model then gives the very same outputs in every precision, so a leak shows even where it is far below bf16's rounding.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

import torch
from torch import nn

from orchestrator.models.heads import decoder_head
from orchestrator.models.network import Network
from orchestrator.models.packed import PackedRow
from orchestrator.spec.errors import JobError, about_the_teacher

Tensor = torch.Tensor

_WATCHED = 4  # rows or packed examples; as many more serve as a control
_FP32_NOISE = 100 * torch.finfo(torch.float32).eps
_TIMES_THE_NOISE = 4


def verify(network: Network, device: torch.device, packing: bool = False) -> None:
    """Refuses a model that we would train wrongly. Call it in evaluation mode."""
    if network.classifies:
        _verify_padding(network, device)
    else:
        _verify_logits(network, device)
        _verify_causal(network, device)
    if packing:
        _verify_packing(network, device)
    if network.teacher:
        with about_the_teacher():
            verify(network.teacher, device, packing)


def _leaks(outputs: Callable[[Tensor], Tensor], hidden: Tensor, unrelated: Tensor) -> bool:
    """Says whether the watched outputs, a row each, change with the tokens that should be `hidden` from them.

    `outputs` takes a mask of the tokens to change. In a mixture of experts any change alters the shapes of products,
    and so their rounding. Changing `unrelated` tokens, which cannot reach the watched ones, measures that noise.
    """
    plain = outputs(torch.zeros_like(hidden)).float().flatten(1)

    def change(mask: Tensor) -> Tensor:
        return (outputs(mask).float().flatten(1) - plain).norm(dim=1) / plain.norm(dim=1).clamp(min=1e-30)

    noise = change(unrelated).max().item()
    return change(hidden).median().item() > max(_FP32_NOISE, _TIMES_THE_NOISE * noise)


def _differ(network: Network, expected: Tensor, found: Tensor) -> bool:
    """Compares outputs of unequal shapes, whose rounding differs. It finds only gross faults in half precision."""
    rounding = torch.finfo(next(network.parameters()).dtype).eps
    return bool((expected - found).float().norm() > max(1e-3, 30 * rounding) * max(1, expected.float().norm()))


def _some_tokens(network: Network, changed: Tensor) -> Tensor:
    """Gives tokens in the shape of the mask, and others where it is true."""
    numbers = torch.arange(changed.numel(), device=changed.device).view(changed.shape)
    return (3 + 2 * numbers + changed) % network.model.config.get_text_config().vocab_size


def _in_watched_and_other_rows(columns: list[bool], device: torch.device) -> tuple[Tensor, Tensor]:
    """Gives two masks, [2 × watched, tokens], of those columns in the first half of the rows and in the second."""
    is_watched = (torch.arange(2 * _WATCHED, device=device) < _WATCHED)[:, None]
    marked = torch.tensor(columns, device=device)
    return marked & is_watched, marked & ~is_watched


def _decoder_inputs(network: Network, tokens: Tensor) -> dict[str, Tensor]:
    if network.model.config.is_encoder_decoder:
        return {"input_ids": torch.zeros_like(tokens), "decoder_input_ids": tokens}
    return {"input_ids": tokens}


def _verify_logits(network: Network, device: torch.device) -> None:
    probe = torch.linspace(-50, 50, network.scorer.vocabulary, device=device)
    _, logits = network.without_head(probe, _decoder_inputs(network, torch.tensor([[0, 1]], device=device)))
    expected = network.scorer.after_head(probe.to(network.scorer.dtype))
    if not torch.allclose(logits.flatten().float(), expected.flatten().float(), rtol=0.02, atol=1e-3):
        name = type(network.model).__name__
        raise JobError(f"model.path: {name} alters its logits in a way that is not supported. Use another model.")


def _verify_causal(network: Network, device: torch.device) -> None:
    def first_positions(changed: Tensor) -> Tensor:
        inputs = _decoder_inputs(network, _some_tokens(network, changed))
        return network.without_head(torch.zeros(1, device=device), inputs)[0][:_WATCHED, 0]

    if _leaks(first_positions, *_in_watched_and_other_rows([False, True], device)):
        name = type(network.model).__name__
        raise JobError(f"model.path: {name} sees later tokens, so it cannot learn to write. Use a decoder model.")


def _verify_packing(network: Network, device: torch.device) -> None:
    """The row holds examples of two tokens. Each watched one follows one that is changed. The control is last."""
    example = torch.arange(3 * _WATCHED, device=device).repeat_interleave(2)[None]
    is_control = example >= 2 * _WATCHED
    is_watched = ~is_control & (example % 2 == 1)

    def watched(changed: Tensor) -> Tensor:
        row = PackedRow.of(list(_some_tokens(network, changed).view(-1, 2).cpu().numpy()))
        hidden = network.packed_hidden_states(replace(row, device=device))
        return hidden[is_watched[0]].unflatten(0, (_WATCHED, 2))

    unchanged = torch.zeros_like(is_watched)
    alone = network.hidden_states(input_ids=_some_tokens(network, unchanged)[is_watched].view(_WATCHED, 2))
    has_other_positions = _differ(network, alone, watched(unchanged))
    if _leaks(watched, ~is_watched & ~is_control, is_control) or has_other_positions:
        raise JobError(f"{type(network.model).__name__} does not keep packed examples apart. Set plan.packing: false.")


def _verify_padding(network: Network, device: torch.device) -> None:
    model = network.model
    padding = model.config.get_text_config().pad_token_id
    in_watched, in_others = _in_watched_and_other_rows([False, False, False, True, True], device)
    mask = ~(in_watched | in_others)
    tokens = _some_tokens(network, torch.zeros_like(mask))
    tokens = torch.where(tokens == padding, (padding + 1) % model.config.get_text_config().vocab_size, tokens)
    tokens = tokens.masked_fill(~mask, padding)
    size = getattr(model.get_input_embeddings(), "num_embeddings", None)
    embeddings = [
        module for module in model.modules() if isinstance(module, nn.Embedding) and module.num_embeddings == size
    ]

    def logits(changed: Tensor) -> Tensor:
        """A decoder finds the padding by its id, so it is the padding's embedding that changes."""

        def alter(_layer: nn.Module, _inputs: object, embedded: Tensor) -> Tensor:
            if embedded.shape[:-1] != changed.shape:
                return embedded
            return torch.where(changed[..., None], embedded[:, :1], embedded)

        with ExitStack() as hooks:
            for layer in embeddings:
                hooks.enter_context(layer.register_forward_hook(alter))
            return network.class_logits(tokens, mask.long())[:_WATCHED]

    with ExitStack() as stack:
        if head := decoder_head(model):  # a new head answers zero to everything, so what it reads stands for its answer
            stack.enter_context(head.register_forward_hook(lambda _layer, inputs, _logits: inputs[0]))
        alone = network.class_logits(tokens[:_WATCHED, :3], mask[:_WATCHED, :3].long())
        counts_padding = _differ(network, alone, logits(torch.zeros_like(mask)))
        reads_padding = _leaks(logits, in_watched, in_others)
    if reads_padding or counts_padding:
        raise JobError(
            f"model.path: {type(model).__name__} reads padding, so its predictions would depend on the "
            "batch. Use another model."
        )
