"""One case of the check, in a process of its own: python -m benchmarks.gpu_check.case PART NAME FOLDER"""

import importlib
import os
import sys
from pathlib import Path

import torch

SMALL = os.environ.get("GPU_CHECK_SMALL") == "1"


def device() -> torch.device:
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def main(part: str, name: str, folder: Path) -> None:
    """A part's `check` yields its result so far, so that what was measured outlives a crash in what follows."""
    if part == "kernels" and device().type == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    from orchestrator.spec.json_text import to_json

    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    for result in importlib.import_module(f"benchmarks.gpu_check.{part}").check(name, folder):
        (folder / "result.json").write_text(to_json({"device": card} | result))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
