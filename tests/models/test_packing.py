"""Packed examples never see one another."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from orchestrator import JobError
from orchestrator.models import packing
from orchestrator.models.families.mamba.mixers import replace_mixers
from orchestrator.models.kernels.table import Setting, install, preferred
from orchestrator.models.network import Network
from orchestrator.planner.traced_model import RowShape
from orchestrator.tasks.next_token import DecoderOnly, PackedDecoder
from tests.support.tiny import CONFIGS


def network_of(family):
    torch.manual_seed(0)
    sizes = CONFIGS.get(family) or CONFIGS["llama"] | {"head_dim": 8}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes))
    replace_mixers(model)
    return Network(model)


def loss_and_gradients(network, task, batches):
    loss = sum(task.loss_sum(network, task.collate(batch)) for batch in batches)
    return loss, *torch.autograd.grad(loss, list(network.parameters()), materialize_grads=True)


@pytest.mark.parametrize("family", (*packing.PACKABLE, "mamba", "hgrn_bit"))
def test_packed_with_our_kernels_equals_one_at_a_time_without(family):
    network = network_of(family)
    examples = [
        RowShape(n, 0, n // 2).example() | {"input_ids": torch.randint(259, (n,)).numpy()} for n in (9, 2, 30, 9)
    ]
    expected = loss_and_gradients(network, DecoderOnly(), [[example] for example in examples])
    assert packing.why_not_packable(network.model, 30) is None
    packing.prepare_for_packing(network.model)
    install(network, preferred(network, Setting(packing=True)))
    network.recompute(0.5)
    torch.testing.assert_close(loss_and_gradients(network, PackedDecoder(), [examples]), expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(loss_and_gradients(network, DecoderOnly(), [examples]), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "keys", "words"),
    [
        ("t5", {}, "t5 models cannot"),
        ("mamba2", {}, "mamba2 models cannot"),
        ("mixtral", {"model.config": {"sliding_window": 16}}, "sliding window of 16"),
    ],
)
def test_what_cannot_be_packed_is_padded_and_a_pin_is_refused(tiny_job, train, family, keys, words):
    keys = keys | {"train.steps": 1, "data.eval": None}
    assert not train(tiny_job(keys, family)).summary["plan"]["packing"]
    with pytest.raises(JobError, match=f"plan.packing: .*{words}"):
        train(tiny_job(keys | {"plan.packing": True}, family))


def test_a_run_packs_unless_told_not_to_and_answers_the_same(tiny_job, train):
    packed, padded = (
        train(tiny_job({"output.eval_generate": 3, "plan.packing": pin})).summary for pin in (None, False)
    )
    assert (packed["plan"]["packing"], padded["plan"]["packing"]) == (True, False)
    assert packed["eval"]["loss"] == pytest.approx(padded["eval"]["loss"], rel=1e-5)
    assert packed["eval"]["samples"] == padded["eval"]["samples"]
