"""Choosing which of a model's weights are held quantized, and in which format."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from torch import nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.pytorch_utils import Conv1D

from orchestrator.models.adapter_names import name_without_adapter
from orchestrator.models.experts.structure import expert_matrices, fused_experts, router_parts
from orchestrator.models.families.table import UNQUANTIZED_LAYERS
from orchestrator.models.pretrained import PretrainedWeights
from orchestrator.models.quantization.bitsandbytes import NF4, FourBit, kernels
from orchestrator.models.quantization.formats import published_quantization
from orchestrator.models.quantization.layers import QuantizedLinear, quantize_parameter, quantized_weights
from orchestrator.models.quantization.published import Layer, PublishedQuantization
from orchestrator.models.quantization.weight import QuantizedWeight
from orchestrator.models.self_check import uncalled_layers
from orchestrator.spec.errors import JobError
from orchestrator.spec.events import Listener, Notice
from orchestrator.spec.job import Job


class _Candidate(NamedTuple):
    """A frozen weight that is only ever multiplied by, so that it can be held quantized."""

    path: str
    """The name of its module in the adapted model."""
    module: nn.Module
    attribute: str
    transposed: bool

    @property
    def module_name(self) -> str:
        return self.path.removesuffix(".base_layer")

    @property
    def name(self) -> str:
        return f"{self.module_name}.{self.attribute}"

    @property
    def parameter(self) -> nn.Parameter:
        return getattr(self.module, self.attribute)

    @property
    def is_experts(self) -> bool:
        return self.parameter.dim() == 3


def quantize_model(model: PreTrainedModel, job: Job, stored: PretrainedWeights | None, emit: Listener) -> None:
    """Gives the frozen weights of an adapted skeleton their quantized form.

    Which weights are published quantized is read from the `stored` files. Without them, as in planning, it is
    predicted from the config.
    """
    published = published_quantization(model.config)
    wants_nf4 = job.model.quantization == "nf4"
    if not published and not wants_nf4:
        return
    if published and job.adapter is None and any(weight.requires_grad for weight in model.parameters()):
        raise _needs_an_adapter(job, published)
    if wants_nf4:
        kernels()
    # A router is small, and rounding it would send tokens to other experts.
    spared = set(fused_experts(model).values()) if job.model.skip_experts else router_parts(model)
    experts_are_stored_apart = _stores_experts_apart(model)
    mispredicted = []
    for candidate in list(_candidates(model)):
        parameter = candidate.parameter
        weight = QuantizedWeight(NF4, parameter.shape, parameter.dtype, candidate.transposed)
        layer = Layer(candidate.module_name)
        if candidate.is_experts:
            layer = Layer(candidate.module_name, is_experts=True, is_stored_as_linear=experts_are_stored_apart)
        may_be_nf4 = wants_nf4 and candidate.module not in spared
        if may_be_nf4 and (published is None or published.leaves_to_nf4(layer)):
            _install(model, candidate, weight)
            continue
        if published is None:
            continue
        predicted = published.quantizes(layer)
        # The config does not tell whether gate and up are stored apart, which changes only the number of scales.
        parts = stored.quantized_parts(candidate.name) if stored else int(predicted)
        if parts:
            _install(model, candidate, replace(weight, format=published.format, parts=parts, is_published=True))
        elif predicted:
            mispredicted.append(candidate.name)
    if wants_nf4 and not quantized_weights(model):
        raise JobError(f"model.quantization: {type(model).__name__} has no plain linear layers. Set it to none.")
    if mispredicted:
        message = (
            f"{len(mispredicted)} weights, such as {mispredicted[0]}, are held unquantized, though the config of "
            f"{job.model.path} says that they are quantized. The run may need more memory than was planned."
        )
        emit(Notice(message=message, warning=True))
    if published and job.adapter and (reason := why_only_a_merge_is_exact(model)):
        emit(Notice(message=f"{reason}, so only a merged export will give the run's own predictions."))


def quantized_by_name(model: nn.Module) -> dict[str, QuantizedWeight]:
    """Gives the quantized weights under the names that they have without an adapter."""
    quantized = quantized_weights(model)
    return {
        name_without_adapter(name): quantized[parameter]
        for name, parameter in model.named_parameters()
        if parameter in quantized
    }


def quantized_share(model: nn.Module) -> float:
    """Gives the share of the model's weights, by their number, that are held quantized."""
    quantized = quantized_weights(model)
    small = sum(weight.shape.numel() for weight in quantized.values())
    large = sum(parameter.numel() for parameter in model.parameters() if parameter not in quantized)
    return small / (small + large)


def why_only_a_merge_is_exact(model: PreTrainedModel) -> str | None:
    """Tells why transformers cannot load the base with the values that it has here, if it cannot."""
    published = published_quantization(model.config)
    for weight in quantized_weights(model).values():
        if published and not weight.is_published:
            return f"transformers cannot apply NF4 to a model that is published in {published.format.name}"
        if isinstance(weight.format, FourBit) and len(weight.shape) == 3:
            return f"transformers cannot hold a mixture's experts in {weight.format.name}"
    return None


def _stores_experts_apart(model: PreTrainedModel) -> bool:
    """Tells whether this family's files may hold each expert as linear layers, which transformers then stacks."""
    rules = get_model_conversion_mapping(model)
    return any("experts.*" in pattern for rule in rules for pattern in rule.source_patterns)


def _candidates(model: PreTrainedModel) -> Iterator[_Candidate]:
    head = model.get_output_embeddings()
    is_uncalled = uncalled_layers(model)
    for path, module in model.named_modules():
        # A subclass computes something of its own, such as a router's choice.
        if type(module) not in (nn.Linear, Conv1D) or module is head or module.weight.requires_grad:
            continue
        candidate = _Candidate(path, module, "weight", transposed=isinstance(module, Conv1D))
        name = candidate.module_name
        if name.rpartition(".")[2] not in UNQUANTIZED_LAYERS and not is_uncalled(name):
            yield candidate
    for matrix in expert_matrices(model):
        if not matrix.parameter.requires_grad:
            yield _Candidate(matrix.owner_name, matrix.owner, matrix.attribute, matrix.is_transposed)


def _install(model: PreTrainedModel, candidate: _Candidate, weight: QuantizedWeight) -> None:
    if isinstance(candidate.module, nn.Linear | Conv1D):
        model.set_submodule(candidate.path, QuantizedLinear(candidate.module, weight))
    else:
        quantize_parameter(candidate.module, candidate.attribute, weight)


def _needs_an_adapter(job: Job, published: PublishedQuantization) -> JobError:
    return JobError(
        f"adapter: {job.model.path} is published in {published.format.name}, and quantized weights cannot be trained. "
        "Set adapter: lora. To train all weights, use the model that it was made from, or the unquantized one that "
        "'orchestrator export --merge' writes after a run with an adapter."
    )
