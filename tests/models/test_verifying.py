"""The guards refuse a model that sees what it must not, and no other, in every precision."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

from orchestrator import JobError
from orchestrator.models import packing
from orchestrator.models.families.mamba.mixers import Mixer, replace_mixers
from orchestrator.models.heads import make_classifier
from orchestrator.models.network import Network
from orchestrator.models.verifying import verify
from tests.support.tiny import CONFIGS, auto_class

pytestmark = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)

# With weights this small, a leak moves the outputs by less than bf16 rounds them.
FAINT = {"initializer_range": 0.02}


def network_of(family, dtype, classifier=False, auto=None, **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **CONFIGS[family] | changes)
    if classifier:
        make_classifier(config, ["a", "b"])
    auto = auto or (AutoModelForSequenceClassification if classifier else auto_class(config))
    model = auto.from_config(config, dtype=dtype)
    replace_mixers(model)
    packing.prepare_for_packing(model)
    return Network(model).eval()


@torch.no_grad()
def check(network, packed=False):
    verify(network, torch.device("cpu"), packed)


@pytest.mark.parametrize("family", [family for family in CONFIGS if family != "bert"])
def test_a_sound_writer_passes(family, dtype):
    network = network_of(family, dtype)
    check(network, packed=packing.why_not_packable(network.model, 2) is None)


def test_a_deep_mixture_of_experts_passes_although_its_rounding_follows_other_tokens(dtype):
    check(network_of("mixtral", dtype, num_hidden_layers=12, hidden_size=128, num_local_experts=8), packed=True)


@pytest.mark.parametrize("family", ["llama", "gpt2", "bert", "t5", "bart", "mixtral"])
def test_a_sound_classifier_passes(family, dtype):
    check(network_of(family, dtype, classifier=True))


def test_a_model_that_sees_later_tokens_is_refused(dtype):
    with pytest.raises(JobError, match="sees later tokens"):
        check(network_of("bert", dtype, auto=AutoModelForCausalLM, **FAINT))


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_attention_that_crosses_packed_examples_is_refused(monkeypatch, family, dtype):
    def leaking(module, query, key, value, _packed, dropout, scale):
        return packing.sdpa_attention_forward(module, query, key, value, None, dropout, scale)[0]

    monkeypatch.setattr("orchestrator.models.network.attend_one_by_one", leaking)
    with pytest.raises(JobError, match="does not keep packed examples apart"):
        check(network_of(family, dtype, **FAINT), packed=True)


def test_a_convolution_that_crosses_packed_examples_is_refused(monkeypatch, dtype):
    monkeypatch.setattr(Mixer, "_convolved_apart", lambda self, hidden, _packed: self._convolved(hidden, None))
    with pytest.raises(JobError, match="does not keep packed examples apart"):
        check(network_of("mamba", dtype), packed=True)


def test_a_classifier_that_attends_to_padding_is_refused(monkeypatch, dtype):
    network = network_of("bert", dtype, classifier=True, initializer_range=0.05)
    forward = network.model.forward
    monkeypatch.setattr(network.model, "forward", lambda input_ids, **_: forward(input_ids))
    with pytest.raises(JobError, match="reads padding"):
        check(network)
