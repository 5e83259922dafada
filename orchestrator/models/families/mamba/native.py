"""The configs of the `state-spaces` checkpoints, in transformers' terms."""

import math
from typing import TYPE_CHECKING, Any

from orchestrator.spec.errors import JobError

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

TOKENIZER_ADVICE = "for those of state-spaces, model.tokenizer: EleutherAI/gpt-neox-20b"

_SHARED_KEYS = {
    "d_state": "state_size",
    "d_conv": "conv_kernel",
    "expand": "expand",
    "bias": "use_bias",
    "conv_bias": "use_conv_bias",
    "dt_min": "time_step_min",
    "dt_max": "time_step_max",
    "dt_init_floor": "time_step_floor",
}
_KEYS = {
    "Mamba1": _SHARED_KEYS
    | {"dt_rank": "time_step_rank", "dt_init": "time_step_init_scheme", "dt_scale": "time_step_scale"},
    "Mamba2": _SHARED_KEYS
    | {"headdim": "head_dim", "ngroups": "n_groups", "chunk_size": "chunk_size", "dt_limit": "time_step_limit"},
}
_ABOUT_SPEED = ("layer", "use_fast_path", "use_mem_eff_path")


def is_native(stored: dict[str, Any]) -> bool:
    return "model_type" not in stored and {"d_model", "n_layer", "vocab_size"} <= stored.keys()


def translate(stored: dict[str, Any], path: str) -> "PreTrainedConfig":
    from huggingface_hub.errors import StrictDataclassError

    try:
        return _translate(stored, path)
    except (TypeError, AttributeError, ArithmeticError, StrictDataclassError) as error:
        reason = str(error).splitlines()[-1].strip()
        raise JobError(f"model.path: {path}/config.json is no valid config of Mamba ({reason}). Mend it.") from None


def _translate(stored: dict[str, Any], path: str) -> "PreTrainedConfig":
    from transformers import AutoConfig

    mixer = stored.get("ssm_cfg") or {}
    kind = mixer.get("layer", "Mamba1")
    keys = _KEYS.get(kind, {})
    lacking = [key for key in ("d_intermediate", "attn_layer_idx") if stored.get(key)]
    if not stored.get("rms_norm", True):
        lacking.append("rms_norm: false")
    lacking += [f"ssm_cfg.{key}" for key in mixer if not keys or key not in (*keys, *_ABOUT_SPEED)]
    if lacking:
        raise JobError(f"model.path: {path} has {lacking[0]}, which transformers' Mamba lacks. Use a plain Mamba.")
    multiple = stored.get("pad_vocab_size_multiple", 8)
    settings = {
        "hidden_size": stored["d_model"],
        "num_hidden_layers": stored["n_layer"],
        "vocab_size": math.ceil(stored["vocab_size"] / multiple) * multiple,
        "residual_in_fp32": stored.get("residual_in_fp32", True),
        "tie_word_embeddings": stored.get("tie_embeddings", True),
        "initializer_range": 0.02,
        "rescale_prenorm_residual": True,
        "bos_token_id": 0,
        "eos_token_id": 0,
        "pad_token_id": 0,
    }
    settings |= {name: mixer[key] for key, name in keys.items() if key in mixer}
    if kind != "Mamba2":
        return AutoConfig.for_model("mamba", **settings)
    settings.setdefault("head_dim", 64)
    settings.setdefault("n_groups", 1)
    settings["num_heads"] = settings["hidden_size"] * settings.get("expand", 2) // settings["head_dim"]
    return AutoConfig.for_model("mamba2", **settings)
