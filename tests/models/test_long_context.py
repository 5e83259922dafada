"""The parts for long sequences, each against the plain computation."""

import weakref

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from orchestrator.models.attention import use_own_attention
from orchestrator.models.loading import weightless_model
from orchestrator.models.long_context import offload
from orchestrator.models.long_context.chunking import set_chunking
from orchestrator.models.long_context.offload import ActivationOffload, DiskStore, RamStore
from orchestrator.models.network import Network
from orchestrator.models.packed import PackedRow
from orchestrator.models.self_check import can_be_chunked, splittable_heads
from tests.support.planning import bare_job, save_config
from tests.support.published import published_config
from tests.support.tiny import CONFIGS


def mlp(dropout=0.0):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 9), nn.GELU(), nn.Dropout(dropout), nn.Linear(9, 6))


def outputs_and_gradients(forward, module, inputs):
    outputs = forward(inputs)
    return outputs, torch.autograd.grad(outputs.square().sum(), [inputs, *module.parameters()])


@settings(max_examples=20)
@given(rows=st.integers(1, 3), tokens=st.integers(1, 20), chunk=st.integers(1, 25))
def test_chunks_give_the_outputs_and_gradients_of_the_whole(rows, tokens, chunk):
    module = mlp()
    inputs = torch.randn(rows, tokens, 6, requires_grad=True)
    expected = outputs_and_gradients(module, module, inputs)
    set_chunking([module], chunk)
    torch.testing.assert_close(outputs_and_gradients(module, module, inputs), expected)


def test_the_backward_pass_meets_the_dropout_masks_of_the_forward_pass():
    module, inputs = nn.Dropout(0.5), torch.ones(1, 40, 6, requires_grad=True)
    set_chunking([module], 7)
    outputs = module(inputs)
    state = torch.get_rng_state()
    outputs.sum().backward()
    assert torch.equal(inputs.grad, outputs) and not outputs.all()
    assert torch.equal(torch.get_rng_state(), state)


def test_a_checkpointed_layer_does_not_run_its_last_mlp_a_third_time():
    module, calls = mlp(), []
    module[0].register_forward_hook(lambda *_: calls.append(1))
    set_chunking([module], 8)
    inputs = torch.randn(1, 8, 6, requires_grad=True)
    checkpoint(lambda hidden: hidden + module(hidden.sin()), inputs, use_reentrant=False).sum().backward()
    assert len(calls) == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("place", ["cpu", "nvme"])
def test_offloaded_inputs_are_freed_and_come_back_the_same(place, dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(offload, "BLOCK_BYTES", 64)
    store = RamStore(torch.device("cpu")) if place == "cpu" else DiskStore(str(tmp_path))
    module, inputs, layer_inputs = mlp().to(dtype), torch.randn(1, 11, 6, dtype=dtype, requires_grad=True), []
    offloading = ActivationOffload(store)

    def three_layers(hidden):
        for _ in range(3):
            hidden = hidden * 1
            layer_inputs.append(weakref.ref(hidden.untyped_storage()))
            hidden = offloading.checkpoint(module, hidden)
        assert not any(storage() is not None for storage in layer_inputs)
        return hidden

    expected = outputs_and_gradients(lambda hidden: module(module(module(hidden))), module, inputs)
    torch.testing.assert_close(outputs_and_gradients(three_layers, module, inputs), expected, rtol=0, atol=0)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("family", "chunks", "heads"),
    [("llama", True, 4), ("t5", True, None), ("mamba", False, None), ("llama4", True, 4), ("lfm2", True, None)],
)
def test_the_self_check_finds_what_works_token_by_token(family, chunks, heads, tmp_path):
    if family in CONFIGS:
        save_config(tmp_path, family)
    else:
        published_config(family).save_pretrained(tmp_path)
    model = weightless_model(bare_job(tmp_path, {"train.precision": "fp32"}).with_defaults())
    assert (can_be_chunked(model), splittable_heads(model)) == (chunks, heads)


def test_an_mlp_that_looks_at_the_token_before_is_not_chunked(tmp_path):
    save_config(tmp_path, "rwkv", hidden_size=32, num_hidden_layers=2, vocab_size=128)
    assert not can_be_chunked(weightless_model(bare_job(tmp_path, {"train.precision": "fp32"}).with_defaults()))


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **(options or {}))
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.untyped_storage().nbytes() // result.element_size())
        return result


def small_model(family, **changes):
    torch.manual_seed(0)
    sizes = CONFIGS["llama"] | {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **sizes | changes))


def test_long_padded_prompts_get_no_square_mask_and_the_same_answers():
    model, length = small_model("mistral", sliding_window=700).eval(), 2100
    prompts = torch.randint(1, 200, (2, length))
    mask = torch.arange(length) >= torch.tensor([[0], [300]])
    options = {
        "attention_mask": mask.long(),
        "max_new_tokens": 3,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    expected = model.generate(prompts, **options).logits
    use_own_attention(model)
    with LargestTensor() as largest:
        found = model.generate(prompts, **options).logits
    torch.testing.assert_close(found, expected)
    assert largest.elements < length**2 / 4


def test_attention_dropout_on_the_cpu_forms_no_square_of_a_long_row():
    model, length = small_model("llama", attention_dropout=0.1).train(), 2100
    use_own_attention(model)
    with LargestTensor() as largest:
        model(torch.randint(1, 200, (1, length)), use_cache=False).logits.sum().backward()
    assert largest.elements < length**2


def test_a_checkpointed_layer_with_a_sliding_window_keeps_no_keys_and_values():
    model, values = small_model("mistral", sliding_window=100).train(), []
    use_own_attention(model)
    network = Network(model)
    network.recompute(1.0)
    projection = model.model.layers[0].self_attn.v_proj
    projection.register_forward_hook(lambda _, __, output: values.append(weakref.ref(output.untyped_storage())))
    hidden = network.packed_hidden_states(PackedRow.of([torch.randint(1, 200, (600,)).numpy()]))
    assert hidden.requires_grad and [storage() for storage in values] == [None]
