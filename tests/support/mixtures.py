"""Tiny mixtures of experts, and plain PEFT adapters on them."""

import peft
import pytest
import torch

from orchestrator.models.loading import ModelLoader
from orchestrator.spec.events import ignore
from tests.support.published import PUBLISHED, load_published, save_published

MIXTURES = {
    "qwen3_moe": {"num_experts": 12},
    "gpt_oss": {},
    "llama4": {},
    "nemotron_h": {"moe_latent_size": 64, "moe_intermediate_size": 96},
    "mixtral": {},
    "qwen3_next": {},
    "qwen3_5_moe": {},
    "granitemoehybrid": {},
    "deepseek_v3": {"num_hidden_layers": 3},  # with 20 targets or more, PEFT shortens their names
    "glm4_moe": {},
    "lfm2_moe": {},
    "gemma4": {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64},
}
"""Changes to the published models' settings. The first four have one layout of experts each."""
_QUICK = 4


def mixture_names():
    return [
        pytest.param(name, marks=() if number < _QUICK else pytest.mark.slow) for number, name in enumerate(MIXTURES)
    ]


def save_mixture(folder, name):
    return save_published(folder, name, **MIXTURES[name])


def plain_mixture(folder, name):
    """Loads the published class with transformers' own loop over the experts."""
    return load_published(folder, name, experts_implementation="eager")


def plain_lora(model, name, matrices=("gate_up_proj", "up_proj", "down_proj"), **options):
    """Puts PEFT's own LoRA on the experts alone, with both of its factors random."""
    is_in_a_tower = PUBLISHED[name].towers
    targets = [
        full_name
        for full_name, weight in model.named_parameters()
        if weight.ndim == 3 and full_name.endswith(matrices) and not full_name.startswith(is_in_a_tower)
    ]
    torch.manual_seed(1)
    settings = {"r": 3, "lora_alpha": 5, "init_lora_weights": False, "target_modules": [], **options}
    return peft.get_peft_model(model, peft.LoraConfig(target_parameters=targets, **settings))


def our_model(job, emit=ignore):
    return ModelLoader(job.with_defaults(), emit).load(torch.device("cpu")).model
