"""The files of `adapter.path`, and the settings that they dictate. No weights are read here."""

import json
from pathlib import Path
from typing import Any

from orchestrator.spec.errors import JobError, RunError

CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
PATTERNS = ("rank_pattern", "alpha_pattern")

# The keys of PEFT's config that are read here, that the weights' names show, or that mattered only while the adapter
# was made. Any other that is set changes what it computes, so one that PEFT adds later is refused and not ignored.
_UNDERSTOOD = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "use_dora", "init_lora_weights"),
    *("target_parameters", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("fan_in_fan_out", "bias"),
    *("modules_to_save", "trainable_token_indices", "ensure_weight_tying", "lora_dropout"),
    *("qalora_group_size", "megatron_core"),
    *("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config", "runtime_config"),
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode"),
    *("enable_lora", "merge_weights", "loraplus_lr_ratio"),
}
# The other ways to initialize LoRA, such as PiSSA, OLoRA, CorDA and LoftQ, also rewrite the weights under it.
_INITS_THAT_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")


def is_t_few_file(path: str) -> bool:
    return path.endswith(".pt")


def adapter_file(path: str, name: str) -> Path | None:
    """In PEFT's folder, in a run's `model/`, or on the hub."""
    if Path(path).is_absolute():
        return next((file for file in (Path(path, name), Path(path, "model", name)) if file.is_file()), None)
    from orchestrator.spec.hub import find_file, outlasting_the_hub

    try:
        return outlasting_the_hub(lambda: find_file(path, name), was_reached=False)
    except RunError:
        raise
    except Exception:  # the hub's client has errors of many families
        return None


def weight_file(path: str) -> Path:
    found = [Path(path)] if is_t_few_file(path) else (adapter_file(path, name) for name in WEIGHTS)
    if (file := next(filter(None, found), None)) is None or not file.is_file():
        missing = "does not exist" if is_t_few_file(path) else f"has no {WEIGHTS[0]}"
        raise JobError(f"adapter.path: {path} {missing}. Check the path, and that every node can see it.")
    return file


def stored_json(path: str, name: str) -> dict[str, Any] | None:
    if is_t_few_file(path) or (file := adapter_file(path, name)) is None:
        return None
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError):
        content = None
    if not isinstance(content, dict):
        raise JobError(f"adapter.path: {file} is damaged. Download or save it again.")
    return content


def stored_settings(path: str) -> dict[str, Any]:
    """Keys of the job's `adapter`."""
    if is_t_few_file(path):
        return {"type": "ia3"}
    if (config := stored_json(path, CONFIG)) is None:
        raise JobError(
            f"adapter.path: {path} has no {CONFIG} that can be reached. "
            "Name a PEFT folder or hub id, a finished run that trained an adapter, or a T-Few .pt file."
        )
    kind, rank, alpha = config.get("peft_type"), config.get("r"), config.get("lora_alpha")
    if kind == "IA3":
        return {"type": "ia3"}
    if kind != "LORA" or type(rank) is not int or rank < 1 or not isinstance(alpha, int | float):
        raise JobError(f"adapter.path: {path} is no LoRA, DoRA or IA3 adapter (its type is {kind}). Use one of those.")
    _refuse_changed_base(path, config.get("init_lora_weights"))
    understood = set(_UNDERSTOOD)
    if config.get("target_parameters"):
        understood.update(PATTERNS)  # PEFT itself sets these for a mixture's experts
    if options := [key for key, value in config.items() if value and key not in understood]:
        raise JobError(f"adapter.path: {path} uses {options[0]}, which is not supported. Merge it into its model.")
    kind = "dora" if config.get("use_dora") else "lora"
    return {"type": kind, "rank": rank, "alpha": float(alpha), "rslora": bool(config.get("use_rslora"))}


def _refuse_changed_base(path: str, init: Any) -> None:
    if (init.lower() if isinstance(init, str) else init) not in _INITS_THAT_KEEP_THE_BASE:
        raise JobError(
            f"adapter.path: {path} was made with init_lora_weights: {init}, which also changes the weights under the "
            "adapter, so over model.path it would be another model. Convert it to plain LoRA (PEFT's save_pretrained "
            "with path_initial_model_for_weight_conversion), or merge it in PEFT and name the result in model.path."
        )
