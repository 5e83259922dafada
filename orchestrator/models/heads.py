"""A classifier: its config, and which of its modules are its head."""

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from orchestrator.spec.task_keys import Head

_UNKNOWN_LABELS = ("0", "1")  # for planning without data

SCALE = "label_scale"
"""The key of the config, in memory alone, with `Head.scale`."""


def make_classifier(config: PreTrainedConfig, head: Head) -> None:
    """Describes the head in the config, from which transformers builds it."""
    config.id2label = dict(enumerate(head.outputs or _UNKNOWN_LABELS))
    config.label2id = {label: number for number, label in config.id2label.items()}
    config.problem_type = head.problem_type
    for key, value, usual in ((SCALE, head.scale, 1), ("label_offset", head.offset, 0)):
        vars(config).pop(key, None)
        if value != usual:
            setattr(config, key, value)
    text = config.get_text_config()
    ends = getattr(text, "eos_token_id", None)
    candidates = (getattr(text, "pad_token_id", None), *(ends if isinstance(ends, list) else [ends]), 0)
    text.pad_token_id = next(token for token in candidates if token is not None and 0 <= token < text.vocab_size)


def labels_in(config: dict) -> list[str] | None:
    """Those of a stored classifier, in the order of its outputs."""
    names, classes = config.get("id2label"), config.get("architectures") or ()
    if not (isinstance(names, dict) and any("ForSequenceClassification" in str(name) for name in classes)):
        return None
    return [str(names[number]) for number in sorted(names, key=int)]


def is_same_head(stored_labels: list[str] | None, outputs: list[str] | None) -> bool:
    """A head with one output gives a score, whatever that is called."""
    return stored_labels == outputs or len(stored_labels or ()) == len(outputs or ()) == 1


def scaled_weights(model: PreTrainedModel) -> dict[str, float]:
    """Names the weights that are saved so many times larger than they are trained: those of the head's last layer."""
    scale = getattr(model.config, SCALE, None)
    if scale is None:
        return {}
    layers = [it for name, head in head_modules(model).items() for it in head.named_modules(prefix=name)]
    name, last = next((name, it) for name, it in layers if isinstance(it, nn.Linear) and it.out_features == 1)
    return {weight: scale for weight, _ in last.named_parameters(name)}


def is_classifier(model: PreTrainedModel) -> bool:
    return type(model).__name__.endswith("ForSequenceClassification")


def head_modules(model: PreTrainedModel) -> dict[str, nn.Module]:
    """They train in full beside an adapter. BERT's pooler is one of them, as many checkpoints lack it."""
    if not is_classifier(model):
        return {}
    modules = {name: child for name, child in model.named_children() if child is not model.base_model}
    if pooler := getattr(model.base_model, "pooler", None):
        modules[f"{model.base_model_prefix}.pooler"] = pooler
    return {name: module for name, module in modules.items() if any(True for _ in module.parameters())}


def decoder_head(model: PreTrainedModel) -> nn.Module | None:
    """A decoder classifier's one layer, which reads the hidden states as they are."""
    return head_modules(model).get("score")


def head_parameters(model: PreTrainedModel) -> dict[str, nn.Parameter]:
    modules = head_modules(model).items()
    return {name: weight for prefix, module in modules for name, weight in module.named_parameters(prefix)}
