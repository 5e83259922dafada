"""What trains beside an adapter's own layers: the modules of `adapter.also_train`, and the rows of new tokens."""

from collections.abc import Sequence

from peft import LoraConfig, PeftConfig
from torch import nn
from transformers import PreTrainedModel

from orchestrator.models.adapter_names import matches
from orchestrator.models.experts.structure import fused_experts
from orchestrator.models.heads import head_modules
from orchestrator.models.new_tokens import token_tables
from orchestrator.models.token_rows import add_token_rows, can_have_token_rows
from orchestrator.models.towers import is_in_tower
from orchestrator.models.trained_adapter import TrainedAdapter
from orchestrator.spec.errors import JobError, did_you_mean


def whole_modules(model: PreTrainedModel, wanted: Sequence[str]) -> list[str]:
    """Returns the full names of the modules that `adapter.also_train` names, and of those that are tied to them."""
    heads = head_modules(model)
    modules = {name: module for name, module in model.named_modules() if name and _has_weights(module)}
    weights = set()
    for target in wanted:
        found = [module for name, module in modules.items() if matches(name, target)]
        if not found and is_in_tower(model, target):
            raise JobError(f"adapter.also_train: '{target}' is a tower, and only text is trained. Remove it.")
        if not found:
            known = sorted({name.rpartition(".")[2] for name in modules if not name[-1].isdigit()})
            raise JobError(
                f"adapter.also_train: '{target}' matches no module of this model. {did_you_mean(target, known)}"
            )
        for module in found:
            weights.update(module.parameters())
    names = [name for name, module in modules.items() if any(matches(name, target) for target in wanted)]
    names += [name for name, table in token_tables(model).items() if table.weight in weights and name not in names]
    for experts in fused_experts(model):
        if is_inside(experts, names):
            raise JobError(
                f"adapter.also_train: {experts} holds a mixture's experts, which cannot be trained in full beside an "
                "adapter. Leave them to LoRA, or remove the adapter to train all weights."
            )
    outermost = [name for name in names if not is_inside(name.rpartition(".")[0], names)]
    return [name for name in outermost if name not in heads]  # a classifier's head trains in any case


def is_inside(name: str, modules: Sequence[str]) -> bool:
    return any(name == module or name.startswith(f"{module}.") for module in modules)


def train_whole(model: PreTrainedModel, config: PeftConfig, names: list[str]) -> None:
    for name in names:
        model.get_submodule(name).requires_grad_(True)
    config.modules_to_save = names or None


def train_new_tokens(
    model: PreTrainedModel, config: PeftConfig, ids: list[int], trained: TrainedAdapter | None
) -> None:
    """Gives their rows to each table that is frozen."""
    tables = {name: table for name, table in token_tables(model).items() if not table.weight.requires_grad}
    if trained and trained.token_ids:
        ids_by_table = trained.token_ids
        if not ids_by_table.keys() <= tables.keys() or any(set(ids) - set(own) for own in ids_by_table.values()):
            raise JobError(
                "adapter.path: it has trained the rows of some tokens, so no others can be added, and their tables "
                "cannot train in full. Merge it with 'orchestrator export --merge', and name the result in model.path."
            )
    else:
        first_names = {table.weight: name for name, table in reversed(tables.items())}
        ids_by_table = {name: ids for name in sorted(first_names.values()) if ids}
    if not ids_by_table:
        return
    if not isinstance(config, LoraConfig) or not all(map(can_have_token_rows, tables.values())):
        names = ", ".join(name.rpartition(".")[2] for name in ids_by_table)
        raise JobError(
            "the rows of new tokens cannot train alone with this kind of adapter or model. Train their whole tables "
            f"with adapter.also_train: [{names}]."
        )
    add_token_rows(tables, ids_by_table)
    config.trainable_token_indices = ids_by_table


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None
