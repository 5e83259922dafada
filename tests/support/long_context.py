"""A job with one long example, on a model with the proportions of Llama-3.1-8B: 1/16 of its width, half its depth."""

import random
import string
import tempfile
from pathlib import Path
from typing import Any

from tests.support.tiny import write_rows

MODEL = {
    "hidden_size": 256,
    "intermediate_size": 896,
    "num_hidden_layers": 16,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 512,
    "initializer_range": 0.02,
    "max_position_embeddings": 2**16,
}
_CAP = "128MiB"
_STEPS = 2


def job_of(model: Path, tokens: int, workers: int, folder: Path) -> dict[str, Any]:
    """The byte tokenizer makes one token of each letter, and an end token follows."""
    letters = "".join(random.Random(0).choices(string.ascii_letters, k=tokens - 1))
    rows = write_rows(folder / f"{tokens}.jsonl", [{"prompt": letters[:8], "completion": letters[8:]}])
    return {
        "task": "sft",
        "model": {"path": str(model)},
        "adapter": {"type": "lora", "rank": 4},
        "data": {"train": str(rows), "max_length": tokens},
        "train": {"batch_size": 1, "steps": _STEPS, "precision": "fp32"},
        "resources": {"workers": workers, "device_memory": _CAP, "nvme_path": str(folder / "disk")},
        "plan": {"offload_optimizer": "none", "offload_parameters": "none"},
        "output": {"path": tempfile.mkdtemp(dir=folder) + "/run"},
    }
