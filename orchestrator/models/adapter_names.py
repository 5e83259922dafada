"""A parameter's name in an adapted model, in the same model without its adapter, and in PEFT's file."""

NAME = "default"
"""What PEFT calls the model's one adapter."""
TOKEN_ROWS = "token_rows"
"""The parameter that holds the trained rows of a frozen table of tokens."""
TOKEN_ROWS_IN_PEFT = "token_adapter.trainable_tokens_delta"


def name_in_peft_file(name: str) -> str:
    name = name.replace(f".{NAME}", "")
    name = name.replace("magnitude_vector.weight", "magnitude_vector")
    name = name.replace(TOKEN_ROWS, TOKEN_ROWS_IN_PEFT)
    return f"base_model.model.{name}"


def is_adapter_weight(name: str) -> bool:
    parts = name.split(".")
    return NAME in parts or TOKEN_ROWS in parts


def name_without_adapter(name: str) -> str:
    """An adapter's own weights keep their names: two of them may differ only in how deep their wrappers are nested."""
    if is_adapter_weight(name):
        return name
    return name.replace(".base_layer", "")


def matches(name: str, target: str) -> bool:
    """Tells whether an entry of `adapter.targets` names this module or parameter."""
    return name == target or name.endswith(f".{target}")
