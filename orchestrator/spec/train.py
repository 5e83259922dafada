"""The `train` section of a job."""

import math
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from orchestrator.spec.optimizers import OptimizerSpec
from orchestrator.spec.section import Section, typed

Precision = Literal["fp32", "bf16", "fp16"]


class TrainSpec(Section):
    batch_size: PositiveInt = 16
    """Examples a step, over all workers."""
    steps: PositiveInt | None = None
    """Number of optimizer steps. Give this or `epochs`."""
    epochs: PositiveFloat | None = None
    """Passes over the training data. Default: 1, unless `steps` is given."""
    early_stopping: PositiveInt | None = None
    """Training ends when this many evaluations in a row have not beaten the best, by `output.best_by`. However
    it ends, `model/` gets the weights of the best."""
    learning_rate: PositiveFloat | None = None
    """The peak rate. Default: 2e-4 with LoRA or DoRA, 3e-3 with IA3, 3e-4 from random weights, else 2e-5. For `dpo`,
    a twentieth of that."""
    optimizer: Annotated[OptimizerSpec, BeforeValidator(typed)] = OptimizerSpec()
    """The name of an optimizer, or a mapping with the keys below."""
    weight_decay: NonNegativeFloat = 0.0
    """Applied to matrices, not to biases, norms, scaling vectors or the decay rates of recurrent models."""
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    """How the rate falls after the warm-up: `linear`, `cosine` or `constant`."""
    warmup: NonNegativeFloat = 0.03
    """Below 1, a share of all steps; otherwise a number of steps."""
    max_grad_norm: NonNegativeFloat = 1.0
    """Gradients are clipped to this global norm. 0 turns clipping off."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """`fp32`, `bf16` or `fp16`. `auto` is settled at the first start, from the workers' hardware, and then kept."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Seeds the order of examples, new weights and dropout."""

    @model_validator(mode="after")
    def _unambiguous(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("give steps or epochs, not both; remove one")
        if self.warmup > 1 and self.warmup % 1:
            raise ValueError("warmup is a share below 1 or a whole number of steps")
        return self

    def steps_per_epoch(self, examples: int) -> int:
        return math.ceil(examples / self.batch_size)

    def total_steps(self, examples: int) -> int:
        return self.steps or _ceil((self.epochs or 1) * self.steps_per_epoch(examples))

    def warmup_steps(self, total_steps: int) -> int:
        return _ceil(self.warmup * total_steps) if self.warmup < 1 else int(self.warmup)


def _ceil(number: float) -> int:
    """Rounds up, but not for a float's last digit: 0.07 × 100 is 7."""
    return math.ceil(number * (1 - 1e-12))
