"""The guards refuse a model that sees what it must not, and no other, in every precision."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

from orchestrator import JobError
from orchestrator.models.attention import attend_causally
from orchestrator.models.families import convolution
from orchestrator.models.families.mamba.mixers import Scanning
from orchestrator.models.families.table import family_of
from orchestrator.models.heads import make_classifier
from orchestrator.models.network import Network
from orchestrator.models.self_check import prepare_for_packing, why_not_packable
from orchestrator.models.verifying import verify
from orchestrator.spec.task_keys import Head
from tests.support.published import published_config
from tests.support.tiny import CONFIGS, auto_class

pytestmark = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)

# With weights this small, a leak moves the outputs by less than bf16 rounds them.
FAINT = {"initializer_range": 0.02}


def network_of(family, dtype, classifier=False, auto=None, **changes):
    torch.manual_seed(0)
    if family in CONFIGS:
        config = AutoConfig.for_model(family, **CONFIGS[family] | changes)
    else:
        config = published_config(family, **changes).get_text_config()
    if classifier:
        make_classifier(config, Head("single_label_classification", ("a", "b")))
    auto = auto or (AutoModelForSequenceClassification if classifier else auto_class(config))
    model = auto.from_config(config, dtype=dtype)
    if replace_modules := family_of(config).replace_modules:
        replace_modules(model)
    prepare_for_packing(model)
    return Network(model).eval()


@torch.no_grad()
def check(network, packed=False):
    verify(network, torch.device("cpu"), packed)


@pytest.mark.parametrize("family", [family for family in CONFIGS if family != "bert"])
def test_a_sound_writer_passes(family, dtype):
    network = network_of(family, dtype)
    check(network, packed=why_not_packable(network.model) is None)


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
    def leaking(query, key, value, _packed, options):
        return attend_causally(query, key, value, options)

    network = network_of(family, dtype, **FAINT)
    monkeypatch.setattr("orchestrator.models.network.attend_one_by_one", leaking)
    with pytest.raises(JobError, match="does not keep packed examples apart"):
        check(network, packed=True)


@pytest.mark.parametrize("family", ["mamba", "mamba2", "qwen3_5", "granitemoehybrid", "lfm2"])
def test_a_convolution_that_crosses_packed_examples_is_refused(monkeypatch, family, dtype):
    network = network_of(family, dtype)
    check(network, packed=True)
    monkeypatch.setattr(convolution, "_convolve_apart", lambda *given: convolution.convolve(*given[:2], None, None, 0))
    with pytest.raises(JobError, match="does not keep packed examples apart"):
        check(network, packed=True)


@pytest.mark.parametrize("family", ["mamba", "mamba2", "qwen3_5", "nemotron_h", "falcon_h1"])
def test_a_state_that_crosses_packed_examples_is_refused(monkeypatch, family, dtype):
    network = network_of(family, dtype)
    check(network, packed=True)
    monkeypatch.setattr(Scanning, "scan", lambda mixer, *operands, packed: mixer.reference_scan(*operands)[0])
    with pytest.raises(JobError, match="does not keep packed examples apart"):
        check(network, packed=True)


def test_a_classifier_that_attends_to_padding_is_refused(monkeypatch, dtype):
    network = network_of("bert", dtype, classifier=True, initializer_range=0.05)
    forward = network.model.forward
    monkeypatch.setattr(network.model, "forward", lambda input_ids, **_: forward(input_ids))
    with pytest.raises(JobError, match="reads padding"):
        check(network)
