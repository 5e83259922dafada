"""Tiny models, a byte tokenizer and rows of very uneven length, all made on the spot."""

import json
import random
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from orchestrator.models.families.hgrn_bit.family import register

register()

END = "<|end|>"
VOCABULARY = 259
_TOKENS = {"vocab_size": VOCABULARY, "eos_token_id": 0, "pad_token_id": 0, "bos_token_id": 0}
_DECODER = {
    **_TOKENS,
    "hidden_size": 32,
    "intermediate_size": 50,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.1,
}
_RECURRENT = {**_TOKENS, "hidden_size": 32, "num_hidden_layers": 2}
_BART_STACK = {"layers": 1, "attention_heads": 2, "ffn_dim": 50}

# None has dropout, and few of their sizes divide by 3.
CONFIGS = {
    "llama": {**_DECODER, "tie_word_embeddings": True},
    "gemma2": {**_DECODER, "final_logit_softcapping": 2.0},
    "cohere": {**_DECODER, "logit_scale": 0.25},
    "granite": {**_DECODER, "logits_scaling": 4.0},
    "mixtral": {**_DECODER, "num_local_experts": 4, "intermediate_size": 48},
    "gpt2": {
        **_TOKENS,
        "n_embd": 32,
        "n_layer": 2,
        "n_head": 4,
        "resid_pdrop": 0.0,
        "embd_pdrop": 0.0,
        "attn_pdrop": 0.0,
    },
    "t5": {
        **_TOKENS,
        "d_model": 32,
        "d_ff": 50,
        "d_kv": 8,
        "num_layers": 2,
        "num_heads": 4,
        "dropout_rate": 0.0,
        "decoder_start_token_id": 0,
        "feed_forward_proj": "gated-gelu",
        "tie_word_embeddings": False,
    },
    "bert": {
        **{key: value for key, value in _DECODER.items() if key not in ("num_key_value_heads", "head_dim")},
        "hidden_dropout_prob": 0.0,
        "attention_probs_dropout_prob": 0.0,
    },
    "mamba": {**_RECURRENT, "state_size": 6},
    "mamba2": {**_RECURRENT, "state_size": 6, "num_heads": 4, "head_dim": 16, "n_groups": 2, "chunk_size": 32},
    "hgrn_bit": {**_RECURRENT, "intermediate_size": 50, "initializer_range": 0.1},
    "bart": {
        **_TOKENS,
        **{f"{stack}_{key}": value for stack in ("encoder", "decoder") for key, value in _BART_STACK.items()},
        "d_model": 32,
        "dropout": 0.0,
        "decoder_start_token_id": 0,
    },
}
# A Llama whose activations are large enough to break a memory cap.
# With AVX-512, bitsandbytes' own layers decode wrongly unless each row is whole blocks of 64.
WHOLE_BLOCKS = {"hidden_size": 64, "intermediate_size": 128}
WIDE = {"hidden_size": 128, "intermediate_size": 2048, "num_hidden_layers": 4}


def byte_tokenizer():
    tokens = [END, "<|start|>", "<|spare|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END, pad_token=END)


def auto_class(config):
    if config.model_type == "bert":
        return transformers.AutoModelForMaskedLM
    return transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM


def load_plain(folder, **options):
    return auto_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(folder, **options)


def save_model(folder, family="llama", **changes):
    config = transformers.AutoConfig.for_model(family, **{**CONFIGS.get(family, {}), **changes})
    torch.manual_seed(0)
    model = auto_class(config).from_config(config)
    if family == "t5":  # like T5 v1.1 and its descendants, whose heads are their own
        model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight) / 8)
    if family == "bart":
        model.final_logits_bias.normal_()
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def uneven_rows(count, seed=0):
    draw = random.Random(seed)

    def text():
        return "".join(draw.choices("abcde", k=draw.choice([1, 2, 3, 9, 40])))

    return [{"question": text(), "answer": text()} for _ in range(count)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def altered_copy(folder, target, change):
    """A copy of a model in which `change` has had its way with the mapping of weights."""
    shutil.copytree(folder, target)
    weights = load_file(target / "model.safetensors")
    change(weights)
    save_file(weights, target / "altered", {"format": "pt"})
    (target / "altered").replace(target / "model.safetensors")
    return str(target)
