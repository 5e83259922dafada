"""The table of optimizers, and the job's `train.optimizer`.

An entry holds what is needed without torch, and names the module that has the rest. Nothing outside the entry and that
module compares against an optimizer's name.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import (
    Field,
    PositiveFloat,
    SerializerFunctionWrapHandler,
    field_validator,
    model_serializer,
    model_validator,
)

from orchestrator.spec.errors import did_you_mean
from orchestrator.spec.section import Section

Beta = Annotated[float, Field(ge=0, lt=1)]


@dataclass(frozen=True)
class OptimizerKind:
    title: str
    """Its name in messages."""
    module: str
    """The module whose `UPDATE_RULE` builds it and declares its state. See `engine/optimizers/base.py`."""
    defaults: Mapping[str, Any]
    """The keys of `train.optimizer` that it takes, with their defaults. Any other key is refused."""
    needs_whole_tensors: str | None
    """Why it would learn something else on ZeRO's flat shards. None if it updates each element on its own."""
    scales_with_weight: bool = False
    """Whether an update is proportional to the size of its weight, so that a weight of zeros would barely move."""
    is_suggested_for_memory: bool = False
    """Whether it has less state than the default, and takes the same learning rate."""


DEFAULT_OPTIMIZER = "adamw"

OPTIMIZERS = {
    "adamw": OptimizerKind(
        title="AdamW",
        module="orchestrator.engine.optimizers.adamw",
        defaults={"betas": (0.9, 0.999), "eps": 1e-8},
        needs_whole_tensors=None,
    ),
    "adamw_8bit": OptimizerKind(
        title="8-bit AdamW",
        module="orchestrator.engine.optimizers.adamw_8bit",
        defaults={"betas": (0.9, 0.999), "eps": 1e-8},
        needs_whole_tensors="quantizes each tensor's state in blocks",
        is_suggested_for_memory=True,
    ),
    "muon": OptimizerKind(
        title="Muon",
        module="orchestrator.engine.optimizers.muon",
        defaults={"momentum": 0.95, "betas": (0.9, 0.999), "eps": 1e-8},
        needs_whole_tensors="works on whole matrices",
        is_suggested_for_memory=True,
    ),
    "adafactor": OptimizerKind(
        title="Adafactor",
        module="orchestrator.engine.optimizers.adafactor",
        defaults={},
        needs_whole_tensors="works on whole matrices",
        scales_with_weight=True,
    ),
}


def _list_the_types(schema: dict[str, Any]) -> None:
    schema["enum"] = list(OPTIMIZERS)


class OptimizerSpec(Section):
    type: str = Field(default=DEFAULT_OPTIMIZER, json_schema_extra=_list_the_types)
    """`adamw`; `adamw_8bit`, with a quarter of its state; `muon`, with half; or `adafactor`, which scales each update
    by the size of its weight. All but the first run only without ZeRO."""
    betas: Annotated[tuple[Beta, Beta], Field(strict=False)] | None = None
    """AdamW: decay rates of the gradient's mean and of its square. Default: `[0.9, 0.999]`."""
    eps: PositiveFloat | None = None
    """AdamW: added to the denominator of each update. Default: 1e-8."""
    momentum: Beta | None = None
    """Muon: decay rate of the gradient's mean. Default: 0.95. Its `betas` and `eps` are for what it leaves to AdamW."""

    @property
    def kind(self) -> OptimizerKind:
        return OPTIMIZERS[self.type]

    @property
    def settings(self) -> dict[str, Any]:
        """The values of the keys that this optimizer takes."""
        return {key: getattr(self, key) for key in self.kind.defaults}

    @field_validator("type")
    @classmethod
    def _is_in_the_table(cls, name: str) -> str:
        if name not in OPTIMIZERS:
            raise ValueError(f"there is no optimizer '{name}'. {did_you_mean(name, OPTIMIZERS)}")
        return name

    @model_validator(mode="after")
    def _fill_in_its_own_keys(self) -> Self:
        if foreign := self.model_fields_set - {"type", *self.kind.defaults}:
            raise ValueError(f"{self.kind.title} has no {min(foreign)}; remove it")
        for key, default in self.kind.defaults.items():
            if getattr(self, key) is None:
                object.__setattr__(self, key, default)  # it stays "unset", so an override of `type` leaves it behind
        return self

    @model_serializer(mode="wrap")
    def _only_its_own_keys(self, usual: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {key: value for key, value in usual(self).items() if key == "type" or key in self.kind.defaults}
