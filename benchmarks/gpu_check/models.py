"""Two mixtures, a hybrid and a model with a vision tower, at their real shapes and in the memory of a small card."""

import json
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor

from benchmarks.gpu_check.case import SMALL, device
from benchmarks.gpu_check.inputs import config_of, save_rows, save_tokenizer, text
from benchmarks.gpu_check.training import STEPS, has_the_memory_of, train_on_card
from orchestrator import Job
from orchestrator.models.seeded import random_weights
from orchestrator.spec.units import format_bytes

_LENGTH = 96 if SMALL else 2048
_SHARES_OF_THE_LENGTH = (1, 1 / 2, 1 / 4, 1 / 4)
"""The examples of one step. They are uneven, so that they are packed."""
_SHARD_BYTES = 2**18 if SMALL else 4 * 2**30
_MXFP4_BLOCK = 32
_MXFP4_EXPONENT = 127 - 7  # a scale of 2⁻⁷ gives random codes about the spread of drawn weights

Weights = Iterable[tuple[str, Tensor]]


class Setup(NamedTuple):
    card: str
    """The run is capped to this card's memory."""
    quantization: str
    is_mxfp4: bool = False
    """Whether its experts are published in that format."""


SETUPS = {
    "gpt-oss-20b": Setup("V100-16GB", "nf4", is_mxfp4=True),
    "qwen3.5-9b-text": Setup("A100-40GB", "none"),
    "gemma-3-12b": Setup("T4", "nf4"),
    "qwen3-30b-a3b": Setup("RTX4090", "nf4"),
}


def check(name: str, folder: Path) -> Iterator[dict[str, Any]]:
    setup = SETUPS[name]
    with torch.device("meta"):
        skeleton = transformers.AutoModelForCausalLM.from_config(config_of(name), dtype=torch.float32)
    if reason := _why_skipped(setup, skeleton, folder):
        yield {"status": "skipped", "summary": reason}
        return
    job = Job(
        task="sft",
        model={"path": _save_model(skeleton, setup, folder / name), "quantization": setup.quantization},
        adapter={"type": "lora", "rank": 8},
        data={"train": _save_examples(folder), "max_length": _LENGTH},
        train={"batch_size": len(_SHARES_OF_THE_LENGTH), "steps": STEPS, "precision": "bf16"},
        plan={"offload_parameters": "none"},
        output={"path": str(folder / "run")},
    )
    yield from train_on_card(job, setup.card, folder)


def _why_skipped(setup: Setup, skeleton: transformers.PreTrainedModel, folder: Path) -> str | None:
    if not has_the_memory_of(setup.card):
        return f"It needs the memory of {setup.card}."
    if device().type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        return "It needs a GPU with bf16."
    stored = sum(value.nbytes for _, value in _as_published(skeleton.named_parameters(), setup))
    if stored > shutil.disk_usage(folder).free:
        return f"It needs {format_bytes(stored)} in the temporary folder."
    return None


def _save_model(skeleton: transformers.PreTrainedModel, setup: Setup, folder: Path) -> str:
    """Draws one weight at a time on the device, as the whole model may fit neither there nor in RAM."""
    if setup.is_mxfp4:
        skeleton.config.quantization_config = {"quant_method": "mxfp4"}
    skeleton.config.architectures = [type(skeleton).__name__]
    skeleton.config.dtype = torch.bfloat16
    skeleton.config.save_pretrained(folder)
    files = {}
    with device():
        for number, shard in enumerate(_in_shards(_as_published(random_weights(skeleton, seed=0), setup))):
            file = f"model-{number}.safetensors"
            save_file(shard, folder / file, {"format": "pt"})
            files |= dict.fromkeys(shard, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    torch.cuda.empty_cache()
    return save_tokenizer(folder)


def _as_published(weights: Weights, setup: Setup) -> Weights:
    for name, value in weights:
        if not (setup.is_mxfp4 and value.ndim == 3):
            yield name, value.bfloat16()
            continue
        experts, inputs, outputs = value.shape
        blocks = (experts, outputs, inputs // _MXFP4_BLOCK)
        codes = torch.randint(256, (*blocks, _MXFP4_BLOCK // 2), dtype=torch.uint8, device=value.device)
        yield f"{name}_blocks", codes
        yield f"{name}_scales", codes.new_full(blocks, _MXFP4_EXPONENT)


def _in_shards(weights: Weights) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    for name, value in weights:
        if sum(tensor.nbytes for tensor in shard.values()) >= _SHARD_BYTES:
            yield shard
            shard = {}
        shard[name] = value.cpu()
    yield shard


def _save_examples(folder: Path) -> str:
    rows = []
    for seed, share in enumerate(_SHARES_OF_THE_LENGTH * STEPS):
        half = int(share * _LENGTH) // 2
        rows.append({"prompt": text(half, seed), "completion": text(half - 1, -seed)})  # the end token follows
    return save_rows(rows, folder)
