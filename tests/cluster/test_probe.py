"""The probe finds what the workers' hardware really has, and `train.precision: auto` goes by that."""

from types import SimpleNamespace

import pytest
import torch
import transformers

from orchestrator import RunError
from orchestrator.cluster.probe import cuda_half_precision, local_hardware, weakest
from orchestrator.planner.precision import settle_precision
from orchestrator.spec.hardware import Device, Hardware, Node
from orchestrator.spec.units import GIB

CAPABILITIES = {"GTX 1060": (6, 1), "V100": (7, 0), "T4": (7, 5), "A100": (8, 0)}


def cluster(*names):
    def node(name):
        bf16, fp16 = cuda_half_precision(*CAPABILITIES[name])
        device = Device(kind="cuda", name=name, memory_bytes=2**34, bf16=bf16, fp16=fp16)
        return Node(device=device, slots=1, cpus=8, host_memory_bytes=2**36)

    return Hardware(nodes=[node(name) for name in names])


def settle(tiny_job, asked, family, hardware):
    job, config = tiny_job({"train.precision": asked}), transformers.AutoConfig.for_model(family)
    return settle_precision(job, config, hardware, (notices := []).append), [notice.message for notice in notices]


@pytest.mark.parametrize(
    ("cards", "family", "expected"),
    [
        (["GTX 1060"], "llama", "fp32"),
        (["T4"], "llama", "fp16"),
        (["A100"], "llama", "bf16"),
        (["A100", "V100"], "llama", "fp16"),
        (["T4"], "t5", "fp32"),
        (["A100"], "t5", "bf16"),
    ],
)
def test_auto(tiny_job, cards, family, expected):
    assert settle(tiny_job, "auto", family, cluster(*cards)) == (expected, [])


@pytest.mark.parametrize(("asked", "family", "warning"), [("fp16", "t5", "NaN in fp16"), ("bf16", "llama", "emulate")])
def test_a_risky_precision_is_kept_with_a_warning(tiny_job, asked, family, warning):
    precision, (message,) = settle(tiny_job, asked, family, cluster("T4"))
    assert precision == asked and warning in message


@pytest.mark.gpu
def test_the_gpu_is_found():
    device = local_hardware().smallest_device
    assert device.kind in ("cuda", "rocm") and device.memory_bytes > 2**30


def test_unlike_gpus_in_one_machine_count_as_the_least_of_each():
    small_and_new = Device(kind="cuda", name="RTX 3060", memory_bytes=12 * 2**30, bf16=True, fp16=True)
    large_and_old = Device(kind="cuda", name="V100", memory_bytes=32 * 2**30, bf16=False, fp16=True)
    device = weakest([large_and_old, small_and_new])
    assert (device.memory_bytes, device.bf16, device.fp16) == (12 * 2**30, False, True)


@pytest.fixture
def two_cards(monkeypatch):
    """What torch says of two GTX 1060s, on the second of which a display holds 1.1 GiB."""
    card = SimpleNamespace(name="GTX 1060", major=6, minor=1, total_memory=6 * GIB)
    answers = {
        "is_available": lambda: True,
        "device_count": lambda: 2,
        "get_device_properties": lambda _: card,
        "get_arch_list": lambda: ["sm_75", "sm_80"],
        "mem_get_info": lambda index: (int((5.9, 4.8)[index] * GIB), card.total_memory),
        "memory_reserved": lambda _: 0,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, answer)


def test_memory_that_something_else_holds_on_any_gpu_is_left_out(two_cards, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor, _index: tensor)
    assert local_hardware().smallest_device.memory_bytes == 5 * GIB


def test_a_card_that_this_torch_has_no_kernels_for_is_refused_with_the_remedy(two_cards, monkeypatch):
    def fail(*_):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch.Tensor, "cuda", fail)
    with pytest.raises(RunError, match=r"GTX 1060 \(sm_61\) fails .* for sm_75, sm_80.*CUDA 12\.6"):
        local_hardware()
