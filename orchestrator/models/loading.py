"""Filling a skeleton with weights, one tensor at a time, so that no process ever needs the whole model."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path

import torch
from torch import nn
from transformers import PreTrainedModel

from orchestrator.models.adapter_names import name_without_adapter
from orchestrator.models.adapters import adapted_layers, add_adapter, initial_values, why_plain_peft_fails
from orchestrator.models.config import load_config
from orchestrator.models.experts.balancing import take_over_balancing_loss
from orchestrator.models.experts.layer import route_experts
from orchestrator.models.experts.lora import adapted_experts
from orchestrator.models.experts.targets import why_experts_are_left_out
from orchestrator.models.heads import (
    decoder_head,
    head_parameters,
    is_same_head,
    labels_in,
    make_classifier,
    scaled_weights,
)
from orchestrator.models.layout import Layout
from orchestrator.models.network import Network
from orchestrator.models.new_tokens import NewTokens, token_tables
from orchestrator.models.pretrained import PretrainedWeights
from orchestrator.models.quantization.layers import quantized_weights
from orchestrator.models.quantize import quantize_model, quantized_by_name, quantized_share
from orchestrator.models.seeded import random_weights
from orchestrator.models.skeleton import build_skeleton, config_has_separate_head, untie_head
from orchestrator.models.token_rows import tables_with_rows
from orchestrator.models.towers import random_towers
from orchestrator.models.trained_adapter import TrainedAdapter
from orchestrator.models.weight_files import Reader
from orchestrator.spec.errors import JobError, about_the_teacher
from orchestrator.spec.events import Listener, Notice, ignore
from orchestrator.spec.extensions import load_extensions
from orchestrator.spec.job import Job
from orchestrator.spec.task import TaskSpec

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

Weights = Iterable[tuple[str, torch.Tensor]]


class ModelLoader:
    """The job's model and adapter without weights, and the source of those weights."""

    def __init__(self, job: Job, emit: Listener, with_teacher: bool = True, is_frozen: bool = False) -> None:
        self._job = job
        self.dtype = DTYPES[job.train.precision]
        self.new_tokens = NewTokens.of(job.model)
        self.model = _skeleton(job, self.dtype)
        self._stored = PretrainedWeights(job.model, self.model) if job.model.init == "pretrained" else None
        if self._stored:
            has_separate_head = self._stored.has_separate_head()
        else:
            has_separate_head = config_has_separate_head(self.model.config)
        if has_separate_head:
            untie_head(self.model)
        self._drawn = self._new_weights(emit)
        if is_frozen:
            self.model.requires_grad_(False)
        self.trained: dict[str, Reader] = _adapt(self.model, job, self.new_tokens, emit, self._stored)
        """Values that take the place of the stored or initial ones, by parameter name."""
        if job.model.quantization != "none" and (share := quantized_share(self.model)) < 1 / 2:
            message = f"Only {share:.0%} of this model's weights are in plain linear layers, and so in 4 bits."
            emit(Notice(message=message))
        self._teacher = None
        if job.teacher and with_teacher:
            with about_the_teacher():
                self._teacher = ModelLoader(_job_of_teacher(job), emit, is_frozen=True)

    def skeletons(self) -> nn.Module:
        """Holds all the weights that `load` will fill, the teacher's too."""
        return nn.ModuleList([self.model, self._teacher.model]) if self._teacher else self.model

    def load(self, device: torch.device, shard: Callable[[nn.Parameter], None] | None = None) -> Network:
        """`shard` gets each parameter as soon as it has its value, and may keep only a part of it."""
        for parameter, value in self._values(device):
            # Swapping keeps the parameter's identity, and so its ties.
            torch.utils.swap_tensors(
                parameter, nn.Parameter(value.to(device, self.dtype).contiguous(), parameter.requires_grad)
            )
            if shard:
                shard(parameter)
        _check_complete(self.model, self._job)
        with about_the_teacher():
            teacher = self._teacher.load(device, shard) if self._teacher else None
        return network_of(self.model.to(device), self._job, teacher)

    def layout(self) -> Layout:
        """Says how to save the whole model."""
        if self._stored:
            return self._stored.layout
        return Layout(carried=random_towers(_skeleton(self._job, torch.float32), self._job.train.seed))

    def stored_order(self) -> list[str]:
        """Of `base_values`, as far as it is known beforehand."""
        first_names = self._first_names()
        return [first_names[name] for name in self._stored.names()] if self._stored else []

    def stored_buffer(self, name: str, default: torch.Tensor) -> torch.Tensor:
        read = self._stored.reader(name) if self._stored else None
        return self._fitted_buffer(read(), default).to(default.dtype) if read else default

    def stored_head(self) -> torch.Tensor | None:
        """Reads the head's weight, [vocabulary, hidden size], as the model's files have it."""
        if self._stored is None:
            return None
        head = self.model.get_output_embeddings().weight
        names = [name for name, tensor in self.model.state_dict(keep_vars=True).items() if tensor is head]
        read = next(filter(None, map(self._stored.reader, names)), None)
        return read() if read else None

    def base_values(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Gives the weights without the adapter's. A tied one comes once, under its first name.

        A weight that the model holds quantized comes in its `QuantizedWeight.stored_shape`, for `pack`.
        """
        first_names = self._first_names()
        seen = set()
        by_token = self._names_of_token_tables()
        stored = self._stored.values(quantized_by_name(self.model)) if self._stored else ()
        for stored_name, value in chain(self._in_units_of_training(stored), self._drawn):
            name = first_names[stored_name]
            if name not in seen:
                seen.add(name)
                if name in self.trained:
                    value = self.trained[name]()
                elif name in by_token:
                    value = self.new_tokens.extended(value)
                yield name, value
            del value  # before the next is read

    def _in_units_of_training(self, stored: Weights) -> Weights:
        scales = scaled_weights(self.model)
        if not scales:
            return stored
        return ((name, value.float() / scales[name] if name in scales else value) for name, value in stored)

    def _names_of_token_tables(self) -> set[str]:
        if not self.new_tokens.ids:
            return set()
        return {f"{name}.{kind}" for name in token_tables(self.model) for kind in ("weight", "bias")}

    def _fitted_buffer(self, value: torch.Tensor, buffer: torch.Tensor) -> torch.Tensor:
        """BART's kind keeps an offset for each token's logit in a buffer. New tokens get none."""
        if value.shape[-1:] == (self.new_tokens.stored_rows,) and buffer.shape[-1:] == (self.new_tokens.rows,):
            return nn.functional.pad(value, (0, buffer.shape[-1] - value.shape[-1]))
        return value

    def _slots(self) -> dict[str, torch.Tensor]:
        """Gives the model's parameters and stored buffers, by the names that they have without an adapter."""
        return {name_without_adapter(name): slot for name, slot in self.model.state_dict(keep_vars=True).items()}

    def _first_names(self) -> dict[str, str]:
        slots = self._slots()
        first = {id(slot): name for name, slot in reversed(slots.items())}
        return {name: first[id(slot)] for name, slot in slots.items()}

    def _values(self, device: torch.device) -> Iterator[tuple[nn.Parameter, torch.Tensor]]:
        slots = self._slots()
        tables = tables_with_rows(self.model)
        adapted = {f"{name}.weight": layer for name, layer in adapted_layers(self.model).items()}
        quantized = quantized_weights(self.model)
        trained = {slots[name]: read for name, read in self.trained.items()}
        experts = adapted_experts(self.model)
        for name, value in self.base_values():
            slot = slots[name]
            if not isinstance(slot, nn.Parameter):
                slot.copy_(self._fitted_buffer(value, slot))
                continue
            weight = quantized.get(slot)
            _check_shape(name, value, weight.stored_shape if weight else slot.shape)
            if weight:
                value = weight.pack(value, device)
            if name in adapted:
                base = weight.unpack(value) if weight else value.to(self.dtype)
                for parameter, initial in initial_values(name, adapted[name], base, self._job.train.seed):
                    yield parameter, trained[parameter]() if parameter in trained else initial
                del base
            if name in experts:
                for parameter, initial in experts[name].initial_values(self._job.train.seed):
                    yield parameter, trained[parameter]() if parameter in trained else initial
            if name in tables:
                rows = tables[name].token_rows
                yield rows, trained[rows]() if rows in trained else value[tables[name].token_ids]
            yield slot, value

    def _new_weights(self, emit: Listener) -> Weights:
        job, stored, new = self._job, self._stored, None
        if stored:
            head, labels = head_parameters(self.model), labels_in(load_config(job.model).to_dict())
            is_other_head = head and not is_same_head(labels, job.task_kind.head_outputs)
            if is_other_head:
                stored.leave_out(name for name in head if "pooler" not in name)
            if is_other_head and labels:
                emit(Notice(message=f"The head of {job.model.path} is for other labels, so a new one is trained."))
            # A classifier has no use for the head that a model was pretrained with.
            if unused := [name for name in stored.unused if not head or re.search(r"\.\d+\.", name)]:
                emit(
                    Notice(
                        message=f"{job.model.path} holds weights that are not used: {summarize_names(unused)}.",
                        warning=True,
                    )
                )
            if not (new := head.keys() - set(stored.names())):
                return ()
        twin = _skeleton(job, torch.float32)
        if config_has_separate_head(twin.config):
            untie_head(twin)
        drawn = random_weights(twin, job.train.seed, new)
        if not decoder_head(twin) or job.train.optimizer.kind.scales_with_weight:
            return drawn
        # A decoder's hidden states are large, so a drawn head starts out sure of wrong labels.
        zeroed = set(head_parameters(twin))
        return ((name, value.zero_() if name in zeroed else value) for name, value in drawn)


def weightless_model(job: Job, emit: Listener = ignore, is_frozen: bool = False) -> PreTrainedModel:
    """The model that a `ModelLoader` has, as far as its config tells: none of its weight files is opened."""
    model = _skeleton(job, DTYPES[job.train.precision])
    if config_has_separate_head(model.config):
        untie_head(model)
    if is_frozen:
        model.requires_grad_(False)
    _adapt(model, job, NewTokens.of(job.model), emit)
    return model


def weightless_teacher(job: Job) -> PreTrainedModel | None:
    with about_the_teacher():
        return weightless_model(_job_of_teacher(job), is_frozen=True) if job.teacher else None


def network_of(model: PreTrainedModel, job: Job, teacher: Network | None = None) -> Network:
    return Network(model, job.task_kind.has_dropout, teacher)


def _job_of_teacher(job: Job) -> Job:
    """A teacher is loaded like a language model without an adapter, in the student's precision."""
    return job.model_copy(update={"task": TaskSpec(type="text"), "model": job.teacher, "adapter": None})


def _skeleton(job: Job, dtype: torch.dtype) -> PreTrainedModel:
    load_extensions(job.imports)
    config = load_config(job.model)
    head = job.task_kind.head
    if head:
        make_classifier(config, head)
    return build_skeleton(config, dtype, job.model.trust_remote_code, classifier=head is not None)


def _adapt(
    model: PreTrainedModel, job: Job, new_tokens: NewTokens, emit: Listener, stored: PretrainedWeights | None = None
) -> dict[str, Reader]:
    """Gives the weights of `adapter.path`."""
    trained = TrainedAdapter(job.adapter.path, model) if job.adapter and job.adapter.path else None
    if job.adapter:
        add_adapter(model, job.adapter, trained, bool(job.model.skip_experts), new_tokens.ids)
        message = why_experts_are_left_out(model, job.adapter)
        if message and not trained and not job.model.skip_experts:
            emit(Notice(message=message, warning=True))
    route_experts(model)
    take_over_balancing_loss(model)
    if reason := why_plain_peft_fails(model):
        advice = "Outside this tool, use the model from 'orchestrator export --merge'."
        emit(Notice(message=f"Plain {reason}. {advice}", warning=True))
    quantize_model(model, job, stored, emit)
    if trained is None:
        return {}
    weights = trained.weights_for(model)
    if trained.made_for and Path(trained.made_for).name != Path(job.model.path).name:
        message = f"The adapter was made for {trained.made_for}. It is of no use if {job.model.path} has other weights."
        emit(Notice(message=message, warning=True))
    if trained.has_head and not weights.keys() & head_parameters(model).keys():
        emit(
            Notice(message="The head that comes with the adapter is not known to be for these labels, and is not used.")
        )
    return weights


def _check_shape(name: str, value: torch.Tensor, shape: torch.Size) -> None:
    if value.shape != shape:
        raise JobError(
            f"model.path: the stored {name} has shape {list(value.shape)}, but the config asks for "
            f"{list(shape)}. Check model.config, or set model.init: random."
        )


def _check_complete(model: PreTrainedModel, job: Job) -> None:
    if missing := [name for name, parameter in model.named_parameters() if parameter.is_meta]:
        raise JobError(
            f"model.path: {job.model.path} lacks weights that its config asks for: {summarize_names(missing)}. "
            "Use a complete language model, or set model.init: random."
        )


def summarize_names(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
