"""The table of task kinds: all that the rest of the program may know about a task. It needs no torch.

Nothing outside an entry compares against a task's name. Code asks the entry, `job.task_kind`, for the property that
it depends on. The entry's `module` holds the task's layout, encoder and objective.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, model_validator

from orchestrator.spec.section import Section

MOST_LABELS = 5000

Direction = Literal["higher", "lower"]
"""Which values of a score are the better ones."""


class TaskKeys(Section):
    """The keys that a task has in a job's `task` section, beside `type`. Two tasks may each have a key of one name."""

    def adjust(self, kind: "TaskKind") -> "TaskKind":
        """Returns the entry for a job with these keys, where they change its head, its scores or the like."""
        return kind


@dataclass(frozen=True)
class Head:
    """A layer that takes the place of the language model's head, and gives a few numbers for a whole text."""

    problem_type: Literal["single_label_classification", "multi_label_classification", "regression"]
    """Tells transformers how to read the outputs of the saved model."""
    outputs: tuple[str, ...] | None = None
    """The name of each output. It is None until they have been found in the data."""


@dataclass(frozen=True)
class TaskKind:
    name: str
    module: str
    """The module whose `DEFINITION` reads, encodes and learns this task. It is imported when it is needed."""
    data_keys: frozenset[str]
    """The keys of `data` that it reads, besides those that every task reads."""
    keys: type[TaskKeys] = TaskKeys
    scores: Mapping[str, Direction] = field(default_factory=dict)
    """The numbers that its objective adds to an evaluation, and that `output.best_by` may therefore name."""
    head: Head | None = None
    output: Literal["text", "label", "numbers"] = "text"
    """What `predict` gives for a row: generated text, one of a few labels or choices, or the outputs of the head."""
    has_expected_answers: bool = True
    """Whether an example says what the model should answer, as sample answers and the user's metrics require."""
    input_key: str = "prompt"
    """The template of `data` that holds what the model is given."""
    sequences: int = 1
    """How many sequences an example usually has. The planner assumes this many where it cannot read the data."""
    joins_documents: bool = False
    """Whether rows are joined and cut into blocks of `data.max_length`, so that no text is lost and none ends."""
    renders_chats: bool = False
    """Whether it puts rows into the chat template, and so takes over that of a run that it starts from."""
    supports_packing: bool = True
    has_dropout: bool = True
    """Whether the model's own dropout is on in training. An adapter's always is."""
    learning_rate_divisor: float = 1
    """The default learning rate is the usual one divided by this."""
    needs_reference: bool = False
    """Whether its objective asks, before training, what the starting weights make of each example."""
    traces_real_examples: bool = False
    """Whether its examples hold arrays that the planner cannot make up from their lengths."""

    @property
    def writes_text(self) -> bool:
        return self.output == "text"

    @property
    def head_outputs(self) -> list[str] | None:
        """The names of the head's outputs, if there is a head and they are known."""
        if self.head is None or self.head.outputs is None:
            return None
        return list(self.head.outputs)


def label_text(value: Any) -> Any:
    """Gives one spelling to a label that is a number or a truth value. Other types stay as they are."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return str(int(value))
    return value


Label = Annotated[str, BeforeValidator(label_text, json_schema_input_type=str | int | bool)]


class ClassificationKeys(TaskKeys):
    labels: Annotated[list[Label], Field(min_length=2, max_length=MOST_LABELS)] | None = None
    """The labels, in the order of the head's outputs. Default: those of the training data."""

    @model_validator(mode="after")
    def _labels_differ(self) -> Self:
        if self.labels and len(set(self.labels)) < len(self.labels):
            raise ValueError("labels names one label twice; remove one")
        return self

    def adjust(self, kind: TaskKind) -> TaskKind:
        if self.labels is None:
            return kind
        return replace(kind, head=Head("single_label_classification", tuple(self.labels)))


class MultipleChoiceKeys(TaskKeys):
    lm_weight: NonNegativeFloat = 1.0
    """The weight of the cross-entropy on the right choice's tokens."""
    unlikelihood_weight: NonNegativeFloat = 1.0
    """The weight of the loss that makes the wrong choices' tokens unlikely."""
    choice_weight: NonNegativeFloat = 1.0
    """The weight of the cross-entropy over the choices' length-normalised likelihoods."""

    @model_validator(mode="after")
    def _some_loss_counts(self) -> Self:
        if not (self.lm_weight or self.unlikelihood_weight or self.choice_weight):
            raise ValueError("all three weights are 0, so nothing would be learned; raise one")
        return self


class DpoKeys(TaskKeys):
    beta: PositiveFloat = 0.1
    """How firmly the model is held to the reference model, which is the one that it started as."""


class CustomKeys(TaskKeys):
    options: dict[str, Any] | None = None
    """The keyword arguments of its class."""


_CHAT_KEYS = {"chat_template", "chat_template_kwargs"}

_BUILT_IN = (
    TaskKind(
        name="text",
        module="orchestrator.tasks.text",
        data_keys=frozenset({"text"}),
        input_key="text",
        joins_documents=True,
    ),
    TaskKind(
        name="sft",
        module="orchestrator.tasks.sft",
        data_keys=frozenset({"prompt", "completion", "messages", "tools", "overlong", *_CHAT_KEYS}),
        renders_chats=True,
    ),
    TaskKind(
        name="classification",
        module="orchestrator.tasks.classification",
        data_keys=frozenset({"text", "label", "label_map", "overlong"}),
        keys=ClassificationKeys,
        scores={"accuracy": "higher", "macro_f1": "higher"},
        head=Head("single_label_classification"),
        output="label",
        input_key="text",
    ),
    TaskKind(
        name="multiple_choice",
        module="orchestrator.tasks.multiple_choice",
        data_keys=frozenset({"prompt", "choices", "label", "label_map", "overlong", *_CHAT_KEYS}),
        keys=MultipleChoiceKeys,
        scores={"accuracy": "higher"},
        output="label",
        sequences=4,
        renders_chats=True,
    ),
    TaskKind(
        name="dpo",
        module="orchestrator.tasks.dpo",
        data_keys=frozenset({"prompt", "chosen", "rejected", "messages", "tools", "overlong", *_CHAT_KEYS}),
        keys=DpoKeys,
        scores={"accuracy": "higher", "reward_margin": "higher"},
        sequences=2,
        renders_chats=True,
        has_dropout=False,  # with it, the policy would differ from its reference before it has learned anything
        learning_rate_divisor=20,
        needs_reference=True,
    ),
)
TASK_KINDS = {kind.name: kind for kind in _BUILT_IN}

CUSTOM_KIND = TaskKind(
    name="A task of your own",
    module="orchestrator.tasks.custom",
    data_keys=frozenset({"text", "prompt", "completion", "overlong", *_CHAT_KEYS}),
    keys=CustomKeys,
    has_expected_answers=False,
    supports_packing=False,
    traces_real_examples=True,
)
"""`register_task` makes an entry from this one, with the name, head, scores and packing that the user declares."""
