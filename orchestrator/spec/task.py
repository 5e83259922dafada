"""The `task` section of a job."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, model_validator

from orchestrator.spec.section import Section

MOST_LABELS = 5000

_CHAT_KEYS = {"chat_template", "chat_template_kwargs"}
DATA_KEYS = {
    "text": {"text"},
    "sft": {"prompt", "completion", "messages", "tools", "overlong", *_CHAT_KEYS},
    "classification": {"text", "label", "label_map", "overlong"},
    "multiple_choice": {"prompt", "choices", "label", "label_map", "overlong", *_CHAT_KEYS},
    "dpo": {"prompt", "chosen", "rejected", "messages", "tools", "overlong", *_CHAT_KEYS},
}
"""The built-in tasks, each with the keys of `data` that it reads besides those that all do."""
_CUSTOM_DATA_KEYS = {"text", "prompt", "completion", "overlong", *_CHAT_KEYS}

_DEFAULTS: dict[str, dict[str, Any]] = {
    "classification": {"labels": None},
    "multiple_choice": {"lm_weight": 1.0, "unlikelihood_weight": 1.0, "choice_weight": 1.0},
    "dpo": {"beta": 0.1},
}


def label_text(value: Any) -> Any:
    """One spelling for a label that is a number or a truth value. Other types stay as they are."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return str(int(value))
    return value


class TaskSpec(Section):
    type: Annotated[str, Field(min_length=1)]
    """`text`, `sft`, `classification`, `multiple_choice`, `dpo`, or a task that a file of `imports` registers."""
    labels: (
        Annotated[
            list[Annotated[str, BeforeValidator(label_text, json_schema_input_type=str | int | bool)]],
            Field(min_length=2, max_length=MOST_LABELS),
        ]
        | None
    ) = None
    """`classification`: the labels, in the order of the head's outputs. Default: those of the training data."""
    lm_weight: NonNegativeFloat | None = None
    """`multiple_choice`: weight of the cross-entropy on the right choice's tokens. Default: 1."""
    unlikelihood_weight: NonNegativeFloat | None = None
    """`multiple_choice`: weight of the loss that makes the wrong choices' tokens unlikely. Default: 1."""
    choice_weight: NonNegativeFloat | None = None
    """`multiple_choice`: weight of the cross-entropy over the choices' length-normalised likelihoods. Default: 1."""
    beta: PositiveFloat | None = None
    """`dpo`: how firmly the model is held to the one it started as. Default: 0.1."""
    options: dict[str, Any] | None = None
    """A task of your own: the keyword arguments of its class."""

    @property
    def is_custom(self) -> bool:
        return self.type not in DATA_KEYS

    @property
    def has_labels(self) -> bool:
        """Whether it answers with one of a few labels or choices, and writes no text."""
        return self.type in ("classification", "multiple_choice")

    @property
    def data_keys(self) -> set[str]:
        return DATA_KEYS.get(self.type, _CUSTOM_DATA_KEYS)

    @model_validator(mode="after")
    def _every_key_has_an_effect(self) -> Self:
        own = {"options"} if self.is_custom else _DEFAULTS.get(self.type, {}).keys()
        if foreign := [key for key, value in self if value is not None and key != "type" and key not in own]:
            raise ValueError(f"{foreign[0]} does not apply to the {self.type} task; remove it")
        if (self.lm_weight, self.unlikelihood_weight, self.choice_weight) == (0, 0, 0):
            raise ValueError("all three weights are 0, so nothing would be learned; raise one")
        if self.labels and len(set(self.labels)) < len(self.labels):
            raise ValueError("labels names one label twice; remove one")
        return self

    def with_defaults(self) -> "TaskSpec":
        defaults = _DEFAULTS.get(self.type, {})
        return self.model_copy(update={key: value for key, value in defaults.items() if getattr(self, key) is None})
