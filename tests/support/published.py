"""Tiny models of current families, saved as their makers publish them.

Each has the published class, nesting of its config, names and layout on disk, ties and processor files, and keeps what
sets its family apart: sliding windows shorter than the test rows, attention sinks, shared experts, per-layer
embeddings, and multi-token prediction (MTP) weights that the class ignores. None has dropout. Widths are multiples of
32, so that block-quantized forms can be made of them, and no expert's matrix is square, so that a transposition shows.
"""

import copy
import json
from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.tiny import byte_tokenizer

VOCABULARY = 288
"""Larger than the tokenizer, as published embeddings are. The marks of images and sounds have the spare rows."""
WINDOW = 8

_TEXT = {
    "vocab_size": VOCABULARY,
    "eos_token_id": 0,
    "pad_token_id": 0,
    "bos_token_id": 0,
    "hidden_size": 32,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
}
_WIDE_HEADS = {**_TEXT, "head_dim": 16}
_SLIDING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
_GROUPED_ROUTING = {**_ROUTED, "n_routed_experts": 8, "n_group": 2, "topk_group": 1, "routed_scaling_factor": 2.5}
_DELTA_NET = {
    **_WIDE_HEADS,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_QWEN_EXPERTS = {**_ROUTED, "num_experts": 4, "shared_expert_intermediate_size": 64}
_QWEN3_5_TEXT = {
    **_DELTA_NET,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}
_MAMBA_2 = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}

_TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
_PATCHES = {"image_size": 16, "patch_size": 4}
_QWEN3_5_TOWER = {
    "vision_config": {
        "depth": 1,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_heads": 2,
        "patch_size": 4,
        "out_hidden_size": 32,
        "num_position_embeddings": 16,
    },
    "image_token_id": 280,
    "video_token_id": 281,
    "vision_start_token_id": 282,
    "vision_end_token_id": 283,
}
_IMAGE_MARKS = {"image_token_index": 280, "boi_token_index": 281, "eoi_token_index": 282}
_QWEN_MTP = ("mtp.fc.weight", "mtp.layers.0.self_attn.q_proj.weight")


def _processor_files(processor, image_processor):
    return {
        "processor_config.json": {"processor_class": processor},
        "preprocessor_config.json": {"processor_class": processor, "image_processor_type": image_processor},
    }


_QWEN3_5_FILES = {
    "preprocessor_config.json": {
        "processor_class": "Qwen3VLProcessor",
        "image_processor_type": "Qwen2VLImageProcessor",
    },
    "video_preprocessor_config.json": {
        "processor_class": "Qwen3VLProcessor",
        "video_processor_type": "Qwen3VLVideoProcessor",
    },
}
_GEMMA4_FILES = {
    "processor_config.json": {
        "processor_class": "Gemma4Processor",
        "image_processor": {"image_processor_type": "Gemma4ImageProcessor"},
        "feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"},
    }
}


@dataclass(frozen=True)
class Published:
    title: str
    architecture: str
    config: dict
    towers: tuple[str, ...] = ()
    """The modules that only images and sounds pass through, by their names in the loaded model."""
    processor_files: dict[str, dict] = field(default_factory=dict)
    ignored_weights: tuple[str, ...] = ()
    """Stored tensors that the class has no place for. Some classes know them by the real model's layer number."""
    renamed: dict[str, str] = field(default_factory=dict)
    """Starts of stored names that transformers writes otherwise than the maker did, and the maker's."""
    fused_on_disk: bool = False
    """Whether the experts are published as the model holds them, though transformers would store them apart."""

    @property
    def model_class(self):
        return getattr(transformers, self.architecture)


PUBLISHED = {
    "qwen3": Published("Qwen3", "Qwen3ForCausalLM", {**_WIDE_HEADS, "tie_word_embeddings": True}),
    "gemma2": Published(
        "Gemma 2",
        "Gemma2ForCausalLM",
        {
            **_WIDE_HEADS,
            **_SLIDING,
            "query_pre_attn_scalar": 12,
            "attn_logit_softcapping": 2.0,
            "final_logit_softcapping": 3.0,
        },
    ),
    "gemma3": Published(
        "Gemma 3",
        "Gemma3ForConditionalGeneration",
        {
            "text_config": {**_WIDE_HEADS, **_SLIDING, "query_pre_attn_scalar": 12},
            "vision_config": {**_TOWER, **_PATCHES, "vision_use_head": False},
            "mm_tokens_per_image": 4,
            **_IMAGE_MARKS,
        },
        towers=("model.vision_tower", "model.multi_modal_projector"),
        processor_files=_processor_files("Gemma3Processor", "Gemma3ImageProcessor"),
        renamed={"vision_tower.": "vision_tower.vision_model."},
    ),
    "gemma4": Published(
        "Gemma 4",
        "Gemma4ForConditionalGeneration",
        {
            "text_config": {
                **_WIDE_HEADS,
                "num_hidden_layers": 4,
                "layer_types": 2 * _SLIDING["layer_types"],
                "sliding_window": WINDOW,
                "global_head_dim": 32,
                "num_kv_shared_layers": 2,
                "use_double_wide_mlp": True,
                "vocab_size_per_layer_input": VOCABULARY,
                "hidden_size_per_layer_input": 32,
                "final_logit_softcapping": 3.0,
            },
            "vision_config": {
                **_TOWER,
                "num_key_value_heads": 2,
                "head_dim": 16,
                "patch_size": 4,
                "position_embedding_size": 16,
                "use_clipped_linears": True,
            },
            "audio_config": {
                "hidden_size": 32,
                "num_hidden_layers": 1,
                "num_attention_heads": 2,
                "subsampling_conv_channels": [16, 8],
                "output_proj_dims": 32,
            },
            "image_token_id": 280,
            "video_token_id": 281,
            "audio_token_id": 282,
            "boi_token_id": 283,
            "eoi_token_id": 284,
            "boa_token_id": 285,
            "eoa_token_index": 286,
        },
        towers=("model.vision_tower", "model.audio_tower", "model.embed_vision", "model.embed_audio"),
        processor_files=_GEMMA4_FILES,
        ignored_weights=("model.language_model.layers.3.self_attn.k_proj.weight",),
    ),
    "qwen3_5": Published(
        "Qwen3.5",
        "Qwen3_5ForConditionalGeneration",
        {"text_config": _QWEN3_5_TEXT, **_QWEN3_5_TOWER},
        towers=("model.visual",),
        processor_files=_QWEN3_5_FILES,
        ignored_weights=_QWEN_MTP,
    ),
    "qwen3_5_moe": Published(
        "Qwen3.5-MoE",
        "Qwen3_5MoeForConditionalGeneration",
        {"text_config": {**_QWEN3_5_TEXT, **_QWEN_EXPERTS}, **_QWEN3_5_TOWER},
        towers=("model.visual",),
        processor_files=_QWEN3_5_FILES,
        ignored_weights=_QWEN_MTP,
        fused_on_disk=True,
    ),
    "qwen3_moe": Published(
        "Qwen3-MoE", "Qwen3MoeForCausalLM", {**_WIDE_HEADS, **_ROUTED, "num_experts": 4, "norm_topk_prob": True}
    ),
    "qwen3_next": Published(
        "Qwen3-Next", "Qwen3NextForCausalLM", {**_DELTA_NET, **_QWEN_EXPERTS}, ignored_weights=_QWEN_MTP
    ),
    "gpt_oss": Published(
        "gpt-oss",
        "GptOssForCausalLM",
        {**_WIDE_HEADS, **_SLIDING, "intermediate_size": 64, "num_local_experts": 4, "num_experts_per_tok": 2},
    ),
    "granitemoehybrid": Published(
        "Granite 4",
        "GraniteMoeHybridForCausalLM",
        {
            **_TEXT,
            **_MAMBA_2,
            "layer_types": ["mamba", "attention"],
            "position_embedding_type": "nope",
            "intermediate_size": 64,
            "shared_intermediate_size": 96,
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "embedding_multiplier": 3.0,
            "residual_multiplier": 0.5,
            "attention_multiplier": 0.25,
            "logits_scaling": 2.0,
            "tie_word_embeddings": True,
        },
    ),
    "mixtral": Published("Mixtral", "MixtralForCausalLM", {**_TEXT, "intermediate_size": 64, "num_local_experts": 4}),
    "mistral3": Published(
        "Mistral 3",
        "Mistral3ForConditionalGeneration",
        {
            "text_config": {
                **_WIDE_HEADS,
                "model_type": "ministral3",
                "max_position_embeddings": 512,
                # Queries are scaled by their position past the original length, which the test rows exceed.
                "rope_parameters": {
                    "rope_type": "yarn",
                    "rope_theta": 1e6,
                    "factor": 16.0,
                    "original_max_position_embeddings": 32,
                    "mscale": 1.0,
                    "mscale_all_dim": 1.0,
                    "llama_4_scaling_beta": 0.1,
                },
            },
            "vision_config": {**_TOWER, **_PATCHES, "model_type": "pixtral"},
            "image_token_index": 280,
            "tie_word_embeddings": False,
        },
        towers=("model.vision_tower", "model.multi_modal_projector"),
        processor_files=_processor_files("PixtralProcessor", "PixtralImageProcessor"),
    ),
    "nemotron_h": Published(
        "Nemotron-H",
        "NemotronHForCausalLM",
        {
            **_WIDE_HEADS,
            **_ROUTED,
            "num_hidden_layers": 4,
            "hybrid_override_pattern": "M-*E",
            "mamba_num_heads": 4,
            "mamba_head_dim": 16,
            "ssm_state_size": 8,
            "n_groups": 2,
            "chunk_size": 16,
            "n_routed_experts": 4,
            "moe_shared_expert_intermediate_size": 96,
            "routed_scaling_factor": 2.5,
        },
    ),
    "llama4": Published(
        "Llama 4",
        "Llama4ForConditionalGeneration",
        {
            "text_config": {
                **_WIDE_HEADS,
                "intermediate_size": 64,
                "intermediate_size_mlp": 96,
                "num_local_experts": 4,
                "interleave_moe_layer_step": 2,
                "no_rope_layer_interval": 2,
                "attention_chunk_size": WINDOW,
                "floor_scale": WINDOW,
            },
            "vision_config": {
                **_TOWER,
                **_PATCHES,
                "intermediate_size": 128,
                "vision_output_dim": 32,
                "projector_input_dim": 32,
                "projector_output_dim": 32,
            },
            **_IMAGE_MARKS,
        },
        towers=("vision_model", "multi_modal_projector"),
        processor_files=_processor_files("Llama4Processor", "Llama4ImageProcessor"),
    ),
    "deepseek_v3": Published(
        "DeepSeek-V3",
        "DeepseekV3ForCausalLM",
        {
            **_TEXT,
            **_GROUPED_ROUTING,
            "num_key_value_heads": 4,
            "first_k_dense_replace": 1,
            "q_lora_rank": 32,
            "kv_lora_rank": 32,
            "qk_rope_head_dim": 8,
            "qk_nope_head_dim": 16,
            "v_head_dim": 16,
        },
        ignored_weights=("model.layers.61.eh_proj.weight",),
    ),
    "glm4_moe": Published(
        "GLM-4-MoE",
        "Glm4MoeForCausalLM",
        {**_WIDE_HEADS, **_GROUPED_ROUTING, "attention_bias": True, "use_qk_norm": True},
        ignored_weights=("model.layers.46.eh_proj.weight",),
    ),
    "lfm2": Published(
        "LFM2",
        "Lfm2ForCausalLM",
        {**_TEXT, "layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    ),
    "lfm2_moe": Published(
        "LFM2-MoE",
        "Lfm2MoeForCausalLM",
        {**_TEXT, **_ROUTED, "layer_types": ["conv", "full_attention"], "num_dense_layers": 1, "num_experts": 4},
    ),
    "falcon_h1": Published(
        "Falcon-H1",
        "FalconH1ForCausalLM",
        {
            **_WIDE_HEADS,
            **_MAMBA_2,
            "mamba_d_ssm": 64,
            "mamba_rms_norm": True,
            "mamba_norm_before_gate": False,
            "embedding_multiplier": 3.0,
            "lm_head_multiplier": 0.5,
            "key_multiplier": 0.7,
            "attention_out_multiplier": 0.9,
            "mlp_multipliers": [0.8, 0.6],
            "ssm_multipliers": [0.9, 0.8, 0.7, 0.6, 0.5],
            "ssm_in_multiplier": 1.25,
            "ssm_out_multiplier": 0.75,
        },
    ),
}
"""By model type."""


def published_config(name, **changes):
    """The changes are to the language model's settings."""
    settings = copy.deepcopy(PUBLISHED[name].config)
    settings.get("text_config", settings).update(changes)
    return transformers.AutoConfig.for_model(name, architectures=[PUBLISHED[name].architecture], **settings)


def save_published(folder, name, **changes):
    """Saves the model with its tokenizer and processor files, and returns the folder."""
    published, folder = PUBLISHED[name], Path(folder)
    torch.manual_seed(0)
    model = published.model_class(published_config(name, **changes))
    _vary_constant_weights(model)
    model.save_pretrained(folder, save_original_format=not published.fused_on_disk)
    _store_as_published(folder / "model.safetensors", published)
    byte_tokenizer().save_pretrained(folder)
    for file, content in published.processor_files.items():
        (folder / file).write_text(json.dumps(content, indent=2))
    return folder


def load_published(folder, name, **options):
    """Loads a folder on the published class, and fails if any weight is missing, unexpected or of another shape."""
    model, report = PUBLISHED[name].model_class.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model


def stored_weights(folder):
    """Returns the tensors of a tiny model or adapter, by their names on disk."""
    (file,) = Path(folder).glob("*.safetensors")
    return load_file(file)


def _vary_constant_weights(model):
    """Norms, biases, sinks and some routers start as constants, with which a lost or swapped tensor would not show."""
    for tensor in model.state_dict().values():
        if tensor.is_floating_point() and tensor.min() == tensor.max():
            tensor.add_(torch.randn_like(tensor), alpha=0.1)


def _store_as_published(file, published):
    tensors = {}
    for name, tensor in load_file(file).items():
        for written, original in published.renamed.items():
            if name.startswith(written):
                name = original + name.removeprefix(written)
        tensors[name] = tensor.clone()
    for name in published.ignored_weights:
        tensors[name] = torch.randn(32, 64)
    save_file(tensors, file, {"format": "pt"})
