"""What a model can be trained with, found before any weights are read by trying it on a small copy.

No list says which models can be packed. A model is packed if a packed row, under our attention and our recurrent
layers, gives its copy the outputs that each example gets alone under transformers' own attention.
"""

import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from orchestrator.models.attention import use_own_attention
from orchestrator.models.experts.balancing import balancing_loss_of
from orchestrator.models.families.table import family_of
from orchestrator.models.heads import decoder_head, is_classifier
from orchestrator.models.network import Network
from orchestrator.models.packed import PackedRow
from orchestrator.models.small_copy import SPAN, run_once, small_copy
from orchestrator.models.token_wise import chunks_exactly, shares_exactly, skips_exactly, splits_exactly
from orchestrator.models.verifying import verify
from orchestrator.spec.errors import JobError, first_words

_CPU = torch.device("cpu")
_LENGTHS = (2 * SPAN + 3, 1, 3 * SPAN + 1)  # past windows and chunks, and no example starts where a chunk would


@dataclass(frozen=True)
class _Findings:
    refusal: str | None = None
    why_not_packable: str | None = None
    uncalled_layers: frozenset[str] = frozenset()
    can_be_chunked: bool = False
    can_be_split: bool = False
    can_share_prefixes: bool = False
    can_skip_unread: bool = False


_findings_by_model: dict[tuple[type, str], _Findings] = {}


def require_supported(model: PreTrainedModel) -> None:
    """Raises the error with which a worker would refuse the model. If no small copy runs, the worker decides."""
    if refusal := _findings(model).refusal:
        raise JobError(refusal)


def why_not_packable(model: PreTrainedModel) -> str | None:
    if not _is_decoder(model):
        return _cannot_keep_apart(model)
    return _findings(model).why_not_packable


def can_be_chunked(model: PreTrainedModel) -> bool:
    return _findings(model).can_be_chunked


def splittable_heads(model: PreTrainedModel) -> int | None:
    """Gives the number of attention heads, if workers can share a sequence by sharing those out."""
    return model.config.get_text_config().num_attention_heads if _findings(model).can_be_split else None


def can_share_prefixes(model: PreTrainedModel) -> bool:
    return _findings(model).can_share_prefixes


def can_skip_unread(model: PreTrainedModel) -> bool:
    """A balancing loss reads what the last layer's router makes of every token."""
    return _findings(model).can_skip_unread and balancing_loss_of(model) is None


def prepare_for_packing(model: PreTrainedModel) -> None:
    """Gives the model our attention, if it has attention and the self-check has found ours to be right for it."""
    if not family_of(model.config).packed_inputs and not why_not_packable(model):
        use_own_attention(model)


def uncalled_layers(model: PreTrainedModel) -> Callable[[str], bool]:
    """Gives a test of a linear layer's full name: whether training on text never calls that layer.

    The model has no use for it, or multiplies by its weight directly. So it can be neither adapted nor quantized.
    """
    uncalled = _findings(model).uncalled_layers
    return lambda name: _without_numbers(name) in uncalled


def _is_decoder(model: PreTrainedModel) -> bool:
    if is_classifier(model):
        return decoder_head(model) is not None
    return not model.config.is_encoder_decoder


def _cannot_keep_apart(model: PreTrainedModel) -> str:
    return f"{model.config.model_type} models cannot keep packed examples apart"


def _findings(model: PreTrainedModel) -> _Findings:
    settings = model.config.to_dict()
    settings.pop("_name_or_path", None)
    key = (type(model), repr(settings))
    if key not in _findings_by_model:
        with torch.inference_mode(False), torch.no_grad():
            _findings_by_model[key] = _check(model)
    return _findings_by_model[key]


def _check(model: PreTrainedModel) -> _Findings:
    small = small_copy(model)
    if small is None:
        return _Findings(why_not_packable="packing is checked on a small copy of the model, and none could be built")
    try:
        network = Network(small).eval()
        verify(network, _CPU)
    except JobError as error:
        return _Findings(str(error), _cannot_keep_apart(model))
    except Exception as error:  # the copy runs, so it is the way in which we call it that fails
        refusal = (
            f"model.path: {type(model).__name__} is not supported, as it cannot be called like other language models "
            f"({first_words(error)}). Use another model."
        )
        return _Findings(refusal, _cannot_keep_apart(model))
    findings = _Findings(uncalled_layers=_find_uncalled_layers(small), can_be_chunked=chunks_exactly(network))
    if not (_is_decoder(small) and _packs_exactly(network)):
        return replace(findings, why_not_packable=_cannot_keep_apart(model))
    only_attends = splits_exactly(network, _LENGTHS)
    return replace(
        findings,
        can_be_split=only_attends,
        can_share_prefixes=only_attends and shares_exactly(network, max(_LENGTHS)),
        can_skip_unread=skips_exactly(network, max(_LENGTHS)),
    )


def _find_uncalled_layers(small: PreTrainedModel) -> frozenset[str]:
    layers = {name: module for name, module in small.named_modules() if isinstance(module, nn.Linear | Conv1D)}
    uncalled = {_without_numbers(name) for name in layers}

    def note_call(name: str, *_call: object) -> None:
        if torch.is_grad_enabled():
            uncalled.discard(_without_numbers(name))

    with ExitStack() as hooks, torch.enable_grad():
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(partial(note_call, name)))
        run_once(small)
    return frozenset(uncalled)


def _without_numbers(name: str) -> str:
    """The copy has fewer layers, and one text does not reach every expert."""
    return re.sub(r"\d+", "*", name)


def _packs_exactly(network: Network) -> bool:
    try:
        return _packing_error(network) <= family_of(network.model.config).packing_tolerance
    except Exception:  # a model that takes no packed rows refuses their arguments in its own way
        return False


def _packing_error(network: Network) -> float:
    """Gives the largest relative error of a token, in a packed row and in padded rows, which get our attention too."""
    lengths = torch.tensor(_LENGTHS)
    is_token = torch.arange(max(_LENGTHS)) < lengths[:, None]
    rows = torch.arange(3, 3 + is_token.numel()).view(is_token.shape)
    expected = network.hidden_states(input_ids=rows)[is_token]
    if not family_of(network.model.config).packed_inputs:
        use_own_attention(network.model)
    padded = network.hidden_states(input_ids=rows)[is_token]
    packed = network.packed_hidden_states(
        PackedRow.of([row[:length] for row, length in zip(rows.numpy(), _LENGTHS, strict=True)])
    )
    verify(network, _CPU, packing=True)
    errors = (torch.stack([padded, packed]) - expected).norm(dim=-1) / expected.norm(dim=-1)
    return errors.max().item()
