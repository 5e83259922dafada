"""A parameter's name in an adapted model, in the same model without its adapter, and in PEFT's file."""

NAME = "default"
"""What PEFT calls the model's one adapter."""


def name_in_peft_file(name: str) -> str:
    return "base_model.model." + name.replace(f".{NAME}", "").replace("magnitude_vector.weight", "magnitude_vector")


def is_adapter_weight(name: str) -> bool:
    return NAME in name.split(".")


def name_without_adapter(name: str) -> str:
    """An adapter's own weights keep their names: two of them may differ only in how deep their wrappers are nested."""
    if is_adapter_weight(name):
        return name
    return name.replace(".base_layer", "")


def matches(name: str, target: str) -> bool:
    """Tells whether an entry of `adapter.targets` names this module or parameter."""
    return name == target or name.endswith(f".{target}")
