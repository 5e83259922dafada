"""A copy of a model that is small enough to run on any CPU, with random weights.

It runs the model's own code with every kind of its layers, so checks on it tell how the real model will behave before
any weights are read. Configs name their sizes in many ways, so the sizes are found by patterns in those names.
"""

import copy
import math
import re
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from orchestrator.models.heads import is_classifier
from orchestrator.models.skeleton import build_skeleton

SPAN = 4
"""The length in the copy of sliding windows, chunks of attention, and other spans of tokens."""

_VOCABULARY = 128
_NARROWEST_HIDDEN = 64
_MLP_WIDTH = 32
_FEWEST_LAYERS = 4  # several mixtures of experts begin with three dense layers
_MOST_PARAMETERS = 100_000_000

_HEADS = re.compile(r".*(heads|n_head)")
_KV_HEADS = re.compile(r".*(key_value|kv)_heads")
_HIDDEN_WIDTHS = re.compile(
    r"hidden_size|d_model|n_embd|dim|word_embed_proj_dim|.*d_ssm|lru_width|(attention_hidden|embedding)_size|emb(edding)?_dim"
)
_MLP_WIDTHS = re.compile(r".*(intermediate_size|ffn_dim|ff_dim|ffn_hidden_size).*|n_inner|d_ff|hidden_dim")
_STATE_GROUPS = re.compile(r"(mamba_)?n_?groups")
_DEPTHS = re.compile(r"num_hidden_layers|num_layers|n_layers?|(num_)?(en|de)coder_layers")
_SPANS = re.compile(r"sliding_window|.*window_size|attention_chunk_size|floor_scale|index_topk")


def small_copy(model: PreTrainedModel) -> PreTrainedModel | None:
    """Gives the copy in fp32 and in evaluation mode, or None if no smaller config gives a model that runs."""
    for shorten in (True, False):
        try:
            with torch.random.fork_rng(devices=[]), torch.no_grad():
                return _build(model, shorten)
        except Exception:  # a config may tie its sizes together in any way, and its model then fails in any way
            continue
    return None


def _build(model: PreTrainedModel, shorten: bool) -> PreTrainedModel:
    config = copy.deepcopy(model.config)
    text = getattr(config, "text_config", None) or config
    _shrink(text, shorten)
    for each in (config, text):
        vars(each).pop("quantization_config", None)
    config._attn_implementation = None  # so that the copy gets transformers' default
    # If the model comes with code of its own, the job has trusted it, and it is loaded already.
    is_remote = type(model).__module__.startswith("transformers_modules")
    small = build_skeleton(config, torch.float32, is_remote, is_classifier(model))
    if sum(weight.numel() for weight in small.parameters()) > _MOST_PARAMETERS:
        raise ValueError("the copy is too large")
    if not _kinds_of_modules(model) <= _kinds_of_modules(small):
        raise ValueError("the copy lacks a kind of layer")
    _draw_weights(small)
    run_once(small.eval())
    return small


def run_once(small: PreTrainedModel) -> torch.Tensor:
    """Calls the copy on a short text, in transformers' plainest way, and gives its logits."""
    text_config = small.config.get_text_config()
    last_token = 5
    if is_classifier(small):  # some look for the end token
        last_token = getattr(text_config, "eos_token_id", None) or last_token
    inputs: dict[str, Any] = {"input_ids": torch.tensor([[3, 4, last_token]])}
    if small.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    if getattr(text_config, "use_cache", None):
        inputs["use_cache"] = False
    return small(**inputs)[0]


def _kinds_of_modules(model: PreTrainedModel) -> set[type]:
    """Leaves out what adapters and quantization bring."""
    kinds = {type(module) for module in model.modules()}
    return {kind for kind in kinds if kind.__module__.startswith(("transformers", "orchestrator.models.families"))}


def _shrink(config: PreTrainedConfig, shorten: bool) -> None:
    stored = dict(vars(config))
    sizes = {key: value for key, value in stored.items() if type(value) is int and value > 0}
    divisor = _common_divisor(sizes)
    changes: dict[str, Any] = {}
    for key, size in sizes.items():
        if _KV_HEADS.fullmatch(key):
            is_grouped = size != sizes.get("num_attention_heads")
            changes[key] = 1 if is_grouped else size // divisor
        elif _HEADS.fullmatch(key) or _HIDDEN_WIDTHS.fullmatch(key):
            changes[key] = size // divisor
        elif _MLP_WIDTHS.fullmatch(key):
            changes[key] = _MLP_WIDTH
        elif _STATE_GROUPS.fullmatch(key):
            changes[key] = 1
        elif _SPANS.fullmatch(key):
            changes[key] = SPAN
        elif "vocab_size" in key:
            changes[key] = _VOCABULARY
        elif re.fullmatch(r"(pad|bos|eos|decoder_start)_token_id", key):
            changes[key] = min(size, _VOCABULARY - 1)
    for key, value in stored.items():
        if isinstance(value, list) and _MLP_WIDTHS.fullmatch(key):
            changes[key] = [_MLP_WIDTH] * len(value)
    if stored.get("attn_logit_softcapping"):
        changes["attn_logit_softcapping"] = 1.0  # so that the copy's small scores feel it
    if isinstance(stored.get("eos_token_id"), list):
        changes["eos_token_id"] = _VOCABULARY - 1
    if shorten and not stored.get("num_kv_shared_layers"):  # it is the last layers that share keys and values
        changes |= _first_layers(stored | changes, {key: size for key, size in sizes.items() if _DEPTHS.fullmatch(key)})
    vars(config).update(changes)


def _common_divisor(sizes: dict[str, int]) -> int:
    """Dividing the hidden size and all numbers of heads by one number keeps each head's width, and so its RoPE."""
    widths = [size for key, size in sizes.items() if _HIDDEN_WIDTHS.fullmatch(key)]
    heads = [size for key, size in sizes.items() if _HEADS.fullmatch(key) and not _KV_HEADS.fullmatch(key)]
    common = math.gcd(*widths, *heads)
    for divisor in range(common, 1, -1):
        # Grouped matrix products need rows that fill their 16-byte loads.
        leaves_enough = all(width // divisor >= _NARROWEST_HIDDEN and width // divisor % 4 == 0 for width in widths)
        if common % divisor == 0 and leaves_enough:
            return divisor
    return 1


def _first_layers(stored: dict[str, Any], depths: dict[str, int]) -> dict[str, Any]:
    """Gives the changes that keep only the first layers, up to where every kind of layer has occurred."""
    lists = {
        key: value for key, value in stored.items() if isinstance(value, list) and _is_per_layer(key, value, depths)
    }
    kept = _FEWEST_LAYERS
    for values in lists.values():
        kept = max(kept, 1 + max(values.index(value) for value in values))
    changes: dict[str, Any] = {key: min(depth, kept) for key, depth in depths.items()}
    return changes | {key: values[:kept] for key, values in lists.items()}


def _is_per_layer(key: str, values: list, depths: dict[str, int]) -> bool:
    return bool(values) and (len(values) in depths.values() or not depths) and "layer" in key


def _draw_weights(model: PreTrainedModel) -> None:
    """Draws weights that keep the size of what passes through, so that every part shows in the output."""
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        value = torch.randn(weight.shape, generator=generator)
        if weight.ndim > 1:
            value /= math.sqrt(weight.shape[-1])
        else:
            value = 0.5 + value / 8
        # Swapping keeps the parameter's identity, and so its ties.
        torch.utils.swap_tensors(weight, torch.nn.Parameter(value))
