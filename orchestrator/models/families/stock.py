"""Records of models that run transformers' own code, and only have a peculiarity or a kernel to declare."""

from typing import TYPE_CHECKING

from orchestrator.models.families.base import Family

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def _like_llama(name: str, model_type: str) -> Family:
    """Describes a model whose norm, MLP and attention are Llama's under its own name."""
    return Family(
        name,
        (model_type,),
        compiles=True,
        rms_norms=(f"{name}RMSNorm",),
        swiglu_mlps=(f"{name}MLP",),
        rotary_attentions=(f"{name}Attention",),
    )


def _t5_has_separate_head(config: "PreTrainedConfig") -> bool:
    """This flag is all that transformers keeps of the stored config's `tie_word_embeddings`."""
    return getattr(config, "scale_decoder_outputs", None) is False


FAMILIES = (
    _like_llama("Llama", "llama"),
    _like_llama("Mistral", "mistral"),
    _like_llama("Qwen2", "qwen2"),
    _like_llama("Qwen3", "qwen3"),
    _like_llama("Granite", "granite"),
    Family("SmolLM3", ("smollm3",), compiles=True, rms_norms=("SmolLM3RMSNorm",), swiglu_mlps=("SmolLM3MLP",)),
    Family("Mixtral", ("mixtral",), compiles=True, rms_norms=("MixtralRMSNorm",)),
    Family("Phi-3", ("phi3",), compiles=True, rms_norms=("Phi3RMSNorm",)),
    Family("Qwen3-MoE", ("qwen3_moe",), rms_norms=("Qwen3MoeRMSNorm",)),
    Family("DeepSeek-V3", ("deepseek_v3",), rms_norms=("DeepseekV3RMSNorm",)),
    Family("GLM-4-MoE", ("glm4_moe",), rms_norms=("Glm4MoeRMSNorm",)),
    Family("Ministral 3", ("ministral3",), rms_norms=("Ministral3RMSNorm",), swiglu_mlps=("Ministral3MLP",)),
    Family("Falcon Mamba", ("falcon_mamba",), bypassed_layers=("out_proj",)),
    Family("Phi", ("phi",), compiles=True),
    Family("Command", ("cohere",), compiles=True),
    Family("OLMo 2", ("olmo2",), compiles=True),
    Family("GPT-2", ("gpt2",), compiles=True),
    Family("GPT-NeoX", ("gpt_neox",), compiles=True),
    Family("Gemma", ("gemma",), compiles=True),
    Family(
        "Gemma 2 and 3",
        ("gemma2", "gemma3_text"),
        overflows_in_fp16=True,
        zero_centered_norms=("Gemma2RMSNorm", "Gemma3RMSNorm"),
    ),
    Family(
        "T5",
        ("t5", "mt5", "umt5", "longt5"),
        overflows_in_fp16=True,
        has_separate_head=_t5_has_separate_head,
        rms_norms=("T5LayerNorm",),
    ),
    Family("RoBERTa", ("roberta", "xlm-roberta", "camembert", "mpnet", "longformer"), first_position=2),
)
