"""A row that computes each prefix once gives the loss and the gradients of its examples alone."""

import functools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

import orchestrator
from orchestrator import JobError
from orchestrator.models import tree_attention
from orchestrator.models.experts.layer import route_experts
from orchestrator.models.families.table import family_of
from orchestrator.models.kernel_api.features import CPU
from orchestrator.models.kernels.table import Setting, install, preferred
from orchestrator.models.loading import ModelLoader
from orchestrator.models.network import Network
from orchestrator.models.self_check import can_share_prefixes, can_skip_unread, prepare_for_packing
from orchestrator.tasks.base import ROW
from orchestrator.tasks.next_token import DecoderOnly, PackedDecoder
from tests.support.decoders import DENSE, RECURRENT, UNLISTED, config_of
from tests.support.published import PUBLISHED
from tests.support.trees import trees

SHARING = Setting(packing=True, tree_tokens=1)


def plain_network(name, **changes):
    torch.manual_seed(0)
    return Network(AutoModelForCausalLM.from_config(config_of(name, **changes)))


def our_network(name, features=(CPU,), recompute=0.0, **changes):
    network = plain_network(name, **changes)
    if replace_modules := family_of(network.model.config).replace_modules:
        replace_modules(network.model)
    route_experts(network.model)
    prepare_for_packing(network.model)
    install(network, preferred(network, SHARING, features))
    network.skips_unread = can_skip_unread(network.model)
    network.recompute(recompute)
    return network


def with_gradients(network, loss):
    gradients = torch.autograd.grad(loss, list(network.trainable().values()), materialize_grads=True)
    return loss, torch.cat([gradient.flatten() for gradient in gradients])


def alone(network, examples):
    task = DecoderOnly()
    return with_gradients(network, sum(task.loss_sum(network, task.collate([example])) for example in examples))


def as_tree(examples):
    return {ROW: PackedDecoder().collate(examples)[ROW].sharing_prefixes()}


def error(network, examples, expected):
    found = with_gradients(network, PackedDecoder().loss_sum(network, as_tree(examples)))
    return max(((own - wanted).norm() / wanted.norm()).item() for own, wanted in zip(found, expected, strict=True))


@functools.cache
def networks(name, window, features, recompute):
    changes = {"sliding_window": window} if name == "mistral" else {}
    return plain_network(name, **changes), our_network(name, features, recompute, **changes)


@given(
    trees(),
    st.sampled_from([("llama", None), ("mistral", 3), ("gpt2", None)]),
    st.sampled_from([(), (CPU,)]),
    st.sampled_from([0.0, 1.0]),
)
def test_random_trees_give_the_unshared_loss_and_gradients(examples, model, features, recompute):
    plain, ours = networks(*model, features, recompute)
    assert error(ours, examples, alone(plain, examples)) <= 1e-5


@given(trees())
def test_each_trained_token_gets_its_own_score(examples):
    plain, ours = networks("llama", None, (CPU,), 0.0)
    expected = DecoderOnly().token_scores(plain, DecoderOnly().collate(examples))
    torch.testing.assert_close(PackedDecoder().token_scores(ours, as_tree(examples)), expected, rtol=0, atol=1e-5)


def forking_examples():
    """The forks lie before and past the tiny models' windows and chunks, and the last tokens are trained."""
    trunk = np.random.RandomState(0).randint(259, size=37)
    sequences = [np.append(trunk[:30], trunk[:19]), trunk, np.append(trunk[:2], trunk[5:12]), trunk[:33]]
    return [{"input_ids": ids, "trained": np.arange(len(ids)) > len(ids) - 8} for ids in sequences]


@pytest.mark.parametrize("name", [*PUBLISHED, *DENSE, *UNLISTED])
def test_every_family_that_only_attends_shares_exactly(monkeypatch, name):
    monkeypatch.setattr(tree_attention, "_QUERIES_IN_A_BLOCK", 16)
    changes = {"sliding_window": 5} if name in ("mistral", "starcoder2", "cohere2", "olmo3") else {}
    ours = our_network(name, recompute=0.5, **changes)
    layers = set(getattr(ours.model.config, "layer_types", None) or ())
    is_hybrid = bool(layers - {"full_attention", "sliding_attention", "chunked_attention"})
    assert can_share_prefixes(ours.model) != is_hybrid
    if not is_hybrid:
        examples = forking_examples()
        assert ours.skips_unread
        assert error(ours, examples, alone(plain_network(name, **changes), examples)) <= 1e-4


@pytest.mark.parametrize("family", RECURRENT)
def test_a_recurrent_model_is_not_offered_it(tiny_job, family):
    with pytest.raises(JobError, match=r"plan\.share_prefixes: .*cannot fork"):
        orchestrator.plan(tiny_job({"plan.share_prefixes": True}, family))


def test_each_node_is_computed_once_and_the_last_layer_skips_what_is_not_read():
    network, tokens = our_network("llama"), []
    for module in (*(layer.mlp.up_proj for layer in network.layers()), network.scorer):
        module.register_forward_pre_hook(lambda _module, inputs: tokens.append(inputs[0].shape[-2]))
    PackedDecoder().loss_sum(network, as_tree(forking_examples()))
    assert tokens == [37 + 19 + 7, 11 + 7 + 7, 11 + 7 + 7]


def test_no_backward_pass_goes_below_the_lowest_trained_weight(tiny_job):
    job = tiny_job({"adapter": {"type": "lora", "targets": ["layers.1.mlp.up_proj"]}}).with_defaults()
    network = ModelLoader(job, lambda _event: None).load(torch.device("cpu"))
    prepare_for_packing(network.model)
    network.recompute(1.0)
    calls = []
    for number, layer in enumerate(network.layers()):
        layer.mlp.gate_proj.register_forward_hook(lambda *call, number=number: calls.append((number, call[-1].grad_fn)))
    PackedDecoder().loss_sum(network, as_tree(forking_examples())).backward()
    assert calls == [(0, None), (1, None), (1, None)]  # only the upper layer is recomputed
