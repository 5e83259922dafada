"""Our Triton kernels, run by Triton's interpreter, against formulas written out in float64."""

import pytest
import torch
from torch.nn import functional

from orchestrator.models.families.hgrn_bit import bit_layers
from orchestrator.models.families.hgrn_bit.triton_ops import bit_linear, gated_scan
from orchestrator.models.families.mamba.triton_ops import selective_scan
from orchestrator.models.kernel_api.features import TRITON
from orchestrator.models.kernel_api.self_check import Comparison, Probe
from orchestrator.models.kernels.table import KERNELS
from orchestrator.models.kernels.triton_ops import cross_entropy
from tests.support.interpreter import interpreted

CPU = torch.device("cpu")
FP32 = Probe(CPU, torch.float32)
OURS = {kernel.name: kernel for kernel in KERNELS if kernel.needs == (TRITON,)}


def in_float64(function):
    return lambda *operands: function(*(it.double() for it in operands)).float()


def restarts(batch, length, starts):
    continues = torch.ones(batch, length, dtype=torch.bool)
    continues[0, starts] = False
    return continues


def selective_by_token(x, dt, a, b, c, continues):
    state, outputs = x.new_zeros(len(x), *a.shape), []
    for t in range(x.shape[1]):
        decay = (dt[:, t, :, None] * a).exp() * continues[:, t, None, None]
        state = decay * state + (dt * x)[:, t, :, None] * b[:, t, None]
        outputs.append((state * c[:, t, None]).sum(-1))
    return torch.stack(outputs, dim=1)


@pytest.mark.parametrize(
    ("batch", "length", "channels", "states", "starts", "largest_step"),
    [
        (1, 2, 1, 1, [], 0.1),
        (2, 67, 5, 3, [], 0.1),
        (1, 9, 37, 16, [0, 3, 4], 0.1),
        (1, 131, 3, 2, [63, 64, 100], 0.02),
        (1, 128, 3, 2, [], 0.02),
        (1, 70, 4, 4, [], 30.0),
    ],
    ids=["smallest", "two rows", "two blocks", "restarts at a chunk's edge", "whole chunks", "decays that vanish"],
)
@interpreted
def test_the_selective_scan(batch, length, channels, states, starts, largest_step):
    assert selective_scan.CHUNK_TOKENS == 64
    wide, narrow = (batch, length, channels), (batch, length, states)
    x, dt, a, b, c = FP32.randoms(wide, wide, (channels, states), narrow, narrow)
    continues = restarts(batch, length, starts)
    comparison = Comparison(
        lambda *operands: selective_scan.selective_scan(*operands, continues if starts else None),
        in_float64(lambda *operands: selective_by_token(*operands, continues)),
        [x, largest_step * dt.sigmoid(), -a.exp(), b, c],
    )
    assert comparison.error() < 1e-5


def gated_by_token(gates, inputs, continues):
    states = [torch.zeros_like(inputs[:, 0])]
    for t in range(inputs.shape[1]):
        states.append(gates[:, t] * continues[:, t, None] * states[-1] + inputs[:, t])
    return torch.stack(states[1:], dim=1)


@pytest.mark.parametrize(
    ("batch", "length", "features", "starts"),
    [(1, 2, 1, []), (2, 33, 3, []), (1, 5, 35, [2]), (1, 70, 2, [31, 32, 38])],
)
@interpreted
def test_the_gated_scan(batch, length, features, starts):
    assert gated_scan.TILE_TOKENS == 32
    gates, inputs = FP32.randoms(*[(batch, length, features)] * 2)
    continues = restarts(batch, length, starts)
    comparison = Comparison(
        lambda *operands: gated_scan.gated_scan(*operands, continues if starts else None),
        in_float64(lambda *operands: gated_by_token(*operands, continues)),
        [(gates + 3).sigmoid(), inputs],
    )
    assert comparison.error() < 1e-6


@pytest.mark.parametrize("shape", [(1, 2), (3, 11, 50), (2, 1025)], ids=str)
@interpreted
def test_the_norm_and_its_quantization(shape):
    inputs, weight = FP32.randoms(shape, shape[-1:])
    reference = in_float64(lambda x, w: functional.rms_norm(x, w.shape, w, 0.1))
    assert Comparison(lambda x, w: bit_linear.norm(x, w, 0.1), reference, [inputs, weight]).error() < 1e-6

    def straight_through(x, w):
        exact = reference(x, w)
        return exact + (torch.div(*bit_layers.in_8_bits(exact)) - exact).detach()

    quantized = Comparison(lambda x, w: bit_linear.quantized_norm(x, w, 0.1)[0], straight_through, [inputs, weight])
    assert quantized.error() < 1e-6
    _, codes, scales = bit_linear.quantized_norm(inputs, weight, 0.1)
    torch.testing.assert_close((codes, scales), bit_layers.in_8_bits(reference(inputs, weight)))


@interpreted
def test_ties_round_to_even_and_zeros_stay_zeros():
    weight = torch.tensor([127.0, 0.5, 1.5, 2.5, -0.5, -1.5, -2.5, 126.5])
    _, codes, _ = bit_linear.quantized_norm(torch.stack([torch.ones(8), torch.zeros(8)]), weight, 1e-30)
    assert codes.tolist() == [[127, 0, 2, 2, 0, -2, -2, 126], [0] * 8]


@pytest.mark.parametrize("shape", [(1, 1), (7, 300), (4, 512)], ids=str)
@interpreted
def test_ternary_weights(shape):
    for weight in (FP32.random(*shape), torch.zeros(shape)):
        torch.testing.assert_close(bit_linear.ternary(weight), bit_layers.ternary(weight))


@pytest.mark.parametrize("vocabulary", [2, 259, 8192, 20001])
@interpreted
def test_cross_entropy(vocabulary):
    logits = 30 * FP32.random(3, vocabulary)
    targets = torch.tensor([0, vocabulary - 1, logits[2].argmax()])
    exact = logits.double().requires_grad_()
    losses = functional.cross_entropy(exact, targets, reduction="none")
    losses.sum().backward()
    scores = cross_entropy.cross_entropy_(logits, targets)
    torch.testing.assert_close((scores, logits), (-losses.float(), exact.grad.float()), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", OURS)
@interpreted
def test_each_passes_its_self_check(name, dtype):
    fault = OURS[name].fault(Probe(CPU, dtype, tokens=12, width=8))
    assert fault is None, fault
