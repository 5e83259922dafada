"""Models at their published shapes with random weights, and a tokenizer and text made on the spot."""

import copy
import json
import random
import string
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.gpu_check.case import SMALL, device
from orchestrator.models.skeleton import untie_head
from tests.support.published import PUBLISHED
from tests.support.tiny import byte_tokenizer

_8B = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 40960}
_T5_V1_1 = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "decoder_start_token_id": 0}
_QWEN3_30B_A3B = {"num_hidden_layers": 48, "head_dim": 128, "norm_topk_prob": True}
_GEMMA_3_12B = {
    "hidden_size": 3840,
    "intermediate_size": 15360,
    "num_hidden_layers": 48,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "sliding_window": 1024,
}
_SIGLIP_400M = {
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
    "image_size": 896,
    "patch_size": 14,
    "vision_use_head": False,
}
SHAPES: dict[str, tuple[str, dict[str, Any]]] = {
    "gpt2": ("gpt2", {}),
    "llama-2-7b": ("llama", {"intermediate_size": 11008, "num_hidden_layers": 32, "vocab_size": 32000}),
    "llama-3.1-8b": ("llama", _8B | {"intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}),
    "qwen3-8b": ("qwen3", _8B | {"intermediate_size": 12288, "num_hidden_layers": 36, "vocab_size": 151936}),
    "t0-11b": ("t5", _T5_V1_1 | {"d_model": 4096, "d_ff": 10240, "num_layers": 24, "num_heads": 64}),
    "mamba-2.8b": ("mamba", {"hidden_size": 2560, "num_hidden_layers": 64, "initializer_range": 0.02}),
    "qwen3-30b-a3b": ("qwen3_moe", _QWEN3_30B_A3B),
    "gpt-oss-20b": ("gpt_oss", {"num_hidden_layers": 24, "num_local_experts": 32}),
    "qwen3.5-9b-text": ("qwen3_5_text", {}),
    "gemma-3-12b": ("gemma3", {"text_config": _GEMMA_3_12B, "vision_config": _SIGLIP_400M}),
}
_TINY = {"hidden_size": 64, "num_hidden_layers": 2, "vocab_size": 512}
_TINY_DECODER = _TINY | {"intermediate_size": 192, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
TINY_SHAPES: dict[str, dict[str, Any]] = {
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4, "vocab_size": 512},
    "llama": _TINY_DECODER,
    "qwen3": _TINY_DECODER,
    "t5": _T5_V1_1 | {"d_model": 64, "d_ff": 192, "num_layers": 2, "num_heads": 2, "vocab_size": 512},
    "mamba": _TINY,
    "hgrn_bit": _TINY,
    "qwen3_moe": PUBLISHED["qwen3_moe"].config,
    "gpt_oss": PUBLISHED["gpt_oss"].config,
    "qwen3_5_text": PUBLISHED["qwen3_5"].config["text_config"],
    "gemma3": PUBLISHED["gemma3"].config,
}


def config_of(name: str, tiny: bool = SMALL) -> transformers.PreTrainedConfig:
    family, shape = SHAPES[name]
    keys = copy.deepcopy(TINY_SHAPES[family] if tiny else shape)
    keys.get("text_config", keys).update(bos_token_id=0, eos_token_id=0, pad_token_id=0)
    return transformers.AutoConfig.for_model(family, **keys)


def save_model(name: str, folder: Path, tiny: bool = SMALL) -> str:
    """The weights are drawn on the device, as a CPU would take minutes over them."""
    config = config_of(name, tiny)
    auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    with device():
        model = auto.from_config(config, dtype=torch.bfloat16)
    if config.model_type == "t5":  # transformers ties every T5's head, and T0's is its own
        untie_head(model)
        torch.nn.init.normal_(model.lm_head.weight, std=config.d_model**-0.5)
    model.save_pretrained(folder / name, max_shard_size="5GB")
    del model
    torch.cuda.empty_cache()
    return save_tokenizer(folder / name)


def save_tokenizer(folder: Path) -> str:
    """It has one token for each byte, so a text's length is its length in tokens."""
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


def text(length: int, seed: int) -> str:
    return "".join(random.Random(seed).choices(string.ascii_letters, k=length))


def save_rows(rows: list[dict[str, Any]], folder: Path) -> str:
    path = folder / "rows.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def save_blocks(count: int, length: int, folder: Path) -> str:
    """Documents that, with their end tokens, fill that many blocks of text."""
    return save_rows([{"text": text(length - 1, seed)} for seed in range(count)], folder)
