"""The decoders on which packing and shared prefixes are tested."""

from transformers import AutoConfig

from tests.support.published import PUBLISHED, published_config
from tests.support.tiny import CONFIGS

RECURRENT = ["mamba", "mamba2", "hgrn_bit"]
DENSE = [
    "llama",
    "mistral",
    "qwen2",
    "smollm3",
    "granite",
    "cohere",
    "gemma",
    "phi",
    "phi3",
    "olmo2",
    "gpt2",
    "gpt_neox",
]
UNLISTED = ["starcoder2", "cohere2", "olmo3", "granitemoe"]


def config_of(name, **changes):
    if name in PUBLISHED:
        return published_config(name, **changes).get_text_config()
    sizes = CONFIGS.get(name) or CONFIGS["llama"] | {"head_dim": 8}
    if name == "granitemoe":  # transformers' grouped products need aligned widths
        sizes |= {"intermediate_size": 48}
    return AutoConfig.for_model(name, **sizes | changes)
