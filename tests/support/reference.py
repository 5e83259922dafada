"""A plain transformers and PEFT loop, one row at a time, to hold the engine against.

It shares two inputs with the engine, as both are arbitrary: the order of the rows, and new weights' random start.
"""

import functools
import math

import peft
import torch
import transformers

from orchestrator.data.batches import step_batch
from orchestrator.models.loading import ModelLoader
from orchestrator.spec.events import ignore
from tests.support.tiny import byte_tokenizer, load_plain

_IA3_TARGETS = {"llama": ["k_proj", "v_proj", "down_proj"], "t5": ["k", "v", "wo"], "gpt2": ["c_attn", "mlp.c_proj"]}


def mean_loss(model, rows):
    tokenizer, total, count = byte_tokenizer(), 0, 0
    for row in rows:
        prompt, answer = tokenizer.encode(row["question"] + "="), [*tokenizer.encode(row["answer"]), 0]
        if model.config.is_encoder_decoder:
            inputs, labels = prompt, answer
        else:
            inputs, labels = prompt + answer, [-100] * len(prompt) + answer
        total += model(input_ids=torch.tensor([inputs]), labels=torch.tensor([labels])).loss * len(answer)
        count += len(answer)
    return total / count


@torch.no_grad()
def plain_loss(folder, rows):
    return mean_loss(load_plain(folder), rows).item()


def reference_curve(job, rows, mean_loss=mean_loss, model=None, optimizer_for=None):
    """Losses, then gradient norms, for a job with a linear schedule and a whole number of warm-up steps.

    `optimizer_for` gives the class of optimizer for a weight, from its name and its value.
    """
    model = model or _starting_model(job)
    train = job.train
    named = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    decayed = {name for name, it in named.items() if it.squeeze().dim() > 1 and not name.endswith(("A_log", "bounds"))}
    weights = list(named.values())
    adafactor = functools.partial(transformers.Adafactor, lr=0.0, relative_step=False)
    usual = torch.optim.AdamW if train.optimizer.type == "adamw" else adafactor
    optimizers, losses, norms = [], [], []
    for name, weight in named.items():
        optimizer_class = optimizer_for(name, weight) if optimizer_for else usual
        optimizers.append(optimizer_class([weight], weight_decay=train.weight_decay * (name in decayed)))
    for step in range(1, train.steps + 1):
        loss = mean_loss(model, [rows[index] for index in step_batch(train, len(rows), step)])
        loss.backward()
        norm = math.sqrt(sum(weight.grad.double().square().sum() for weight in weights))
        for weight in weights:
            weight.grad *= min(1, train.max_grad_norm / norm)
        for optimizer in optimizers:
            falling = (train.steps - step + 1) / (train.steps - train.warmup)
            optimizer.param_groups[0]["lr"] = train.learning_rate * min(step / train.warmup, falling)
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
        norms.append(norm)
    return losses + norms


def _starting_model(job):
    drawn = ModelLoader(job.with_defaults(), ignore).load(torch.device("cpu")).trainable()
    if not job.task_kind.head:
        return _adapted(load_plain(job.model.path), job, drawn)
    model, loading = transformers.AutoModelForSequenceClassification.from_pretrained(
        job.model.path, num_labels=len(job.task_kind.head_outputs), output_loading_info=True
    )
    head = {name: model.get_parameter(name) for name in loading["missing_keys"]}
    model.load_state_dict({name: drawn[name] for name in head}, strict=False)
    wrapped = _adapted(model, job, drawn, head_layers=[name.rpartition(".")[0] for name in head])
    for weight in head.values():
        weight.requires_grad = True
    return wrapped


def _adapted(model, job, drawn, head_layers=None):
    if job.adapter is None:
        return model
    if job.adapter.type == "ia3":
        targets = _IA3_TARGETS[model.config.model_type]
        return peft.get_peft_model(model, peft.IA3Config(target_modules=targets, feedforward_modules=targets[-1:]))
    rank, dora = job.adapter.rank, job.adapter.type == "dora"
    layers = {"target_modules": "all-linear", "exclude_modules": head_layers}
    wrapped = peft.get_peft_model(model, peft.LoraConfig(r=rank, lora_alpha=2 * rank, use_dora=dora, **layers))
    model.load_state_dict({name: weight for name, weight in drawn.items() if "lora_A" in name}, strict=False)
    return wrapped
