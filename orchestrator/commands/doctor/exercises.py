"""Each exercise uses one part of an installation for real, and says what it found or raises."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from importlib import import_module, metadata, util
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from packaging.requirements import Requirement

from orchestrator.cluster.packages import is_met
from orchestrator.cluster.probe import GPU_REMEDY, fault_of_gpu
from orchestrator.cluster.software import LIBRARIES, version
from orchestrator.spec.kernels import INSTALL_FUSED, TRITON_REMEDY

if TYPE_CHECKING:
    import torch

_REINSTALL = "Install it anew, with the versions of constraints.txt."


class AbsentError(Exception):
    """It is not there, and only some jobs need it."""


class FaultError(Exception):
    pass


class Exercise(NamedTuple):
    run: Callable[[], str]
    remedy: str


def _device() -> "torch.device":
    import torch

    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def _require_no(fault: str | None) -> None:
    if fault:
        raise FaultError(fault)


def versions() -> str:
    try:
        wanted = [Requirement(text) for text in metadata.requires("finetune-orchestrator") or ()]
    except metadata.PackageNotFoundError:  # a copy that came with a job
        wanted = list(map(Requirement, LIBRARIES))
    faults = []
    for requirement in wanted:
        installed = version(requirement.name)
        if not requirement.marker and not is_met(requirement, installed):
            faults.append(f"{requirement} is needed, and there is {installed or 'none'}")
    _require_no("; ".join(faults))
    return ", ".join([f"Python {sys.version.split()[0]}", *(f"{name} {version(name)}" for name in ("ray", *LIBRARIES))])


def gpus() -> str:
    import torch

    build = torch.__version__
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") == ""
    if not torch.cuda.is_available():
        if not is_hidden and (any(Path("/dev").glob("nvidia[0-9]*")) or Path("/dev/kfd").exists()):
            raise FaultError(f"there is a GPU, and torch {build} cannot use it")
        raise AbsentError(f"torch {build} sees none, so runs use the CPU")
    names = []
    for index in range(torch.cuda.device_count()):
        _require_no(fault_of_gpu(index))
        card = torch.cuda.get_device_properties(index)
        names.append(f"{card.name} ({card.total_memory / 2**30:.0f} GiB)")
    return f"{', '.join(names)} under torch {build}"


def torchvision() -> str:
    """transformers imports it if it is there, and one built for another torch then breaks every model."""
    if not util.find_spec("torchvision"):
        raise AbsentError("nothing needs it")
    return f"{import_module('torchvision').__version__} suits this torch"


def compiler() -> str:
    program = shutil.which(os.environ.get("CXX", "c++"))
    if not program:
        raise AbsentError("NVMe offload and plan.compile need one, and Triton needs a C compiler")
    with tempfile.TemporaryDirectory() as scratch:
        source = "#include <optional>\nint main() { return std::optional<int>().has_value(); }"
        for command in ([program, "-std=c++17", "-x", "c++", "-", "-o", f"{scratch}/probe"], [f"{scratch}/probe"]):
            done = subprocess.run(command, input=source, text=True, capture_output=True)
            if done.returncode:
                raise FaultError(f"{program} fails: {done.stderr.strip()[:200]}")
    return f"{program} builds a C++17 program"


def training() -> str:
    """Trains a tiny model through our own engine, under ZeRO-3 with offload."""
    import torch
    from transformers import AutoConfig

    from orchestrator.engine.ranks import Ranks, join_on_this_node
    from orchestrator.engine.worker import load_backend
    from orchestrator.models.loading import ModelLoader
    from orchestrator.spec.events import ignore
    from orchestrator.spec.job import Job
    from orchestrator.spec.plan import Plan

    device = _device()
    losses = []
    with tempfile.TemporaryDirectory() as scratch:
        AutoConfig.for_model("gpt2", n_embd=32, n_layer=1, n_head=2).save_pretrained(scratch)
        model = {"path": scratch, "init": "random", "config": {"vocab_size": 64}}
        job = Job(
            task="text",
            model=model,
            data={"train": "unused.txt"},
            train={"precision": "fp32"},
            output={"path": scratch},
        )
        plan = Plan(zero=3, offload_optimizer="cpu", micro_batch=1, micro_batch_tokens=8)
        join_on_this_node(Path(scratch, "meeting"), device, rank=0, size=1, timeout=60)
        backend = load_backend(ModelLoader(job, ignore), job, plan, Ranks.of_process_group(device))
        tokens = torch.arange(8, device=device)
        for _ in range(3):
            loss = backend.run(lambda net: -net.scorer(net.hidden_states(input_ids=tokens[None])[0], tokens).mean())
            backend.backward(loss, 1.0)
            backend.step(1e-2, 1.0)
            losses.append(loss.item())
        torch.distributed.destroy_process_group()
    if not losses[-1] < losses[0]:
        raise FaultError(f"the loss did not fall: {losses}")
    return f"a tiny model learns under ZeRO-3 with offload, on {device.type}"


def cpu_adam() -> str:
    from orchestrator.engine.optimizers import cpu_adam

    if not cpu_adam.is_installed():
        raise AbsentError("not built, so offload uses torch's fused AdamW")
    _require_no(cpu_adam.fault_of_cpu_adam())
    return "updates as torch's AdamW does"


def nvme() -> str:
    """Building the op takes minutes, so this only has DeepSpeed compile and link a program against libaio."""
    from deepspeed.ops.op_builder import AsyncIOBuilder

    if not AsyncIOBuilder().is_compatible():
        raise AbsentError("only NVMe offload needs it")
    return "links against libaio; the op itself is built at its first use"


def four_bits() -> str:
    import torch

    from orchestrator.models.quantization.bitsandbytes import NF4
    from orchestrator.models.quantization.weight import QuantizedWeight

    device = _device()
    weight = torch.nn.Linear(128, 64).weight.detach()
    quantized = QuantizedWeight(NF4, weight.shape, weight.dtype)
    error = (quantized.unpack(quantized.pack(weight, device)).cpu() - weight).norm() / weight.norm()
    if not error < 0.15:  # NF4 itself loses about 9%
        raise FaultError(f"weights come back {error:.0%} off")
    return f"codes and decodes NF4 on {device.type}"


def kernels(library: str) -> str:
    """Makes the self-check of every kernel in the table whose first need is this library."""
    import torch

    from orchestrator.models.kernel_api.self_check import Probe
    from orchestrator.models.kernels.table import FEATURES, KERNELS, features_of

    device = _device()
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    probe = Probe(device, torch.bfloat16 if has_bf16 else torch.float32)
    checked = [kernel for kernel in KERNELS if kernel.needs[:1] == (FEATURES[library],)]
    for feature in checked[0].needs:
        if feature not in features_of(device, probe.dtype):
            raise AbsentError(feature.lack)
    faults = [f"{kernel.name} {fault}" for kernel in checked if (fault := kernel.fault(probe))]
    _require_no("; ".join(faults))
    return f"{', '.join(kernel.name for kernel in checked)}: as the reference"


EXERCISES = {
    "versions": Exercise(versions, "pip install --constraint constraints.txt finetune-orchestrator"),
    "GPUs": Exercise(gpus, GPU_REMEDY),
    "torchvision": Exercise(
        torchvision, "If it is broken: pip uninstall torchvision, or install the one for this torch"
    ),
    "compiler": Exercise(compiler, "apt install g++, or name one in CXX"),
    "DeepSpeed": Exercise(training, _REINSTALL),
    "DeepSpeed CPUAdam": Exercise(
        cpu_adam, "DS_BUILD_CPU_ADAM=1 pip install --no-build-isolation --force-reinstall --no-deps deepspeed"
    ),
    "DeepSpeed async_io": Exercise(nvme, "apt install libaio-dev g++"),
    "bitsandbytes": Exercise(four_bits, _REINSTALL),
    "flash attention": Exercise(partial(kernels, "flash attention"), ""),
    "Triton": Exercise(partial(kernels, "Triton"), TRITON_REMEDY),
    "Liger": Exercise(partial(kernels, "Liger"), ""),
    "flash-linear-attention": Exercise(partial(kernels, "flash-linear-attention"), _REINSTALL),
    "grouped products": Exercise(partial(kernels, "grouped products"), ""),
    "mamba-ssm": Exercise(partial(kernels, "mamba-ssm"), INSTALL_FUSED),
}
