"""Liger's real kernels, under Triton's interpreter, in the models that get them."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from orchestrator.models.kernel_api.features import LIGER, TRITON
from orchestrator.models.kernel_api.self_check import Probe
from orchestrator.models.kernels.table import KERNELS, Setting, install, preferred
from orchestrator.models.network import Network
from orchestrator.models.self_check import prepare_for_packing
from orchestrator.planner.traced_model import RowShape
from orchestrator.tasks.next_token import next_token
from tests.support.interpreter import interpreted, let_kernels_take_floats, peak_bytes
from tests.support.tiny import CONFIGS

LIGERS = {kernel.name: kernel for kernel in KERNELS if LIGER in kernel.needs}


def let_the_interpreter_run_liger():
    """The interpreter has no libdevice."""
    import liger_kernel.ops.rms_norm
    import triton.language as tl

    let_kernels_take_floats()
    liger_kernel.ops.rms_norm.rsqrt = lambda values: tl.rsqrt(values)


@pytest.mark.parametrize("name", LIGERS)
@interpreted
def test_each_passes_its_self_check(name):
    let_the_interpreter_run_liger()
    assert LIGERS[name].compare(Probe(torch.device("cpu"), torch.float32, tokens=7)).error() < 1e-5


def loss_of(family, packing, lengths=(7, 3), **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **CONFIGS["llama"] | {"num_hidden_layers": 1} | changes)
    network = Network(AutoModelForCausalLM.from_config(config))
    prepare_for_packing(network.model)
    task = next_token(config, packing)
    examples = [RowShape(n, 0, 2).example() | {"input_ids": torch.randint(259, (n,)).numpy()} for n in lengths]
    return network, lambda: task.loss_sum(network, task.collate(examples))


@pytest.mark.parametrize(
    ("family", "packing", "changes"),
    [
        ("llama", True, {}),
        ("qwen3", True, {}),
        ("granite", False, {"attention_multiplier": 0.3}),
        ("qwen2", False, {}),
        ("mistral", False, {"sliding_window": 4}),
    ],
    ids=str,
)
@interpreted
def test_a_model_gives_the_same_loss_gradients_and_answer_with_them(family, packing, changes):
    let_the_interpreter_run_liger()
    network, compute = loss_of(family, packing, **changes)
    results, kernels = [], preferred(network, Setting(packing=packing), [LIGER, TRITON])
    assert {"Liger's RMSNorm", "Liger's SwiGLU", "Liger's RoPE"} < {kernel.name for kernel in kernels}
    for chosen in (kernels, []):
        install(network, chosen)
        loss = compute()
        answer = network.model.generate(torch.tensor([[5, 6]]), max_new_tokens=2, do_sample=False)
        results.append((loss, *torch.autograd.grad(loss, list(network.parameters())), answer))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@interpreted
def test_their_shape_rules_take_the_memory_that_they_do():
    let_the_interpreter_run_liger()
    network, compute = loss_of("llama", True, lengths=(40,), hidden_size=128, intermediate_size=448, head_dim=32)
    network.requires_grad_(False).model.get_input_embeddings().requires_grad_(True)
    peaks = []
    for tracing in (False, True):
        install(network, LIGERS.values(), tracing)
        network.zero_grad()
        peaks.append(peak_bytes(lambda: compute().backward()))
    assert peaks[1] == pytest.approx(peaks[0], rel=0.01), peaks
