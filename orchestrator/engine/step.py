"""One optimizer step: the same gradient however the batch is split."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from orchestrator.data.batches import MicroBatch, split_batch
from orchestrator.data.examples import Examples
from orchestrator.engine.backends.base import Backend, Result
from orchestrator.engine.optimizer import shrink_loss_scale
from orchestrator.engine.ranks import Ranks
from orchestrator.models.network import Network
from orchestrator.models.seeded import derived_seed
from orchestrator.spec.events import Progress
from orchestrator.spec.plan import Plan
from orchestrator.tasks.base import LENGTHS, Batch, Objective


class Part(NamedTuple):
    batch: Batch
    factor: float
    """Turns its loss sum into its part of the step's mean."""


@dataclass(frozen=True)
class TrainStep:
    """A task on a backend, under a plan."""

    task: Objective
    backend: Backend
    plan: Plan
    ranks: Ranks

    def share(self, indices: Sequence[int], examples: Examples) -> list[MicroBatch]:
        return split_batch(indices, examples.sizes, self.plan)[self.ranks.rank]

    def run(self, compute: Callable[[Network, Batch], Result], batch: Batch) -> Result:
        device = self.ranks.device
        on_device = {name: it if name == LENGTHS else it.to(device, non_blocking=True) for name, it in batch.items()}
        return self.backend.run(lambda network: compute(network, on_device))

    def loss_sum(self, batch: Batch) -> torch.Tensor:
        return self.run(self.task.loss_sum, batch)

    def results(
        self, compute: Callable[[Network, Batch], Result], indices: Sequence[int], examples: Examples
    ) -> Iterator[tuple[list[int], Result]]:
        """Of this rank's micro-batches, each with its examples. Fillers are run and left out."""
        for micro_batch in self.share(indices, examples):
            result = self.run(compute, self.task.collate([examples[index] for index in micro_batch.indices]))
            if not micro_batch.filler:
                yield micro_batch.indices, result

    def prepare(self, indices: Sequence[int], examples: Examples) -> list[Part]:
        """This rank's micro-batches, ready to be copied to the device."""
        weight, parts = self.task.weight(examples.sizes, indices), []
        for micro_batch in self.share(indices, examples):
            batch = self.task.collate([examples[index] for index in micro_batch.indices])
            if self.ranks.device.type == "cuda":
                batch = {name: tensor.pin_memory() for name, tensor in batch.items()}
            parts.append(Part(batch, 0 if micro_batch.filler else 1 / weight))
        return parts

    def step(
        self, parts: list[Part], rate: float, progress: Progress, seed: int, meanwhile: Callable[[], object] = bool
    ) -> tuple[float, float]:
        """Gives the loss and the gradient's norm. After an fp16 overflow the same batch is tried at a lower scale.

        Nothing waits for the device until the update. `meanwhile` is called before that, while a GPU is still busy.
        """
        while True:
            torch.manual_seed(derived_seed(seed, progress.step, self.ranks.rank))
            own_loss = torch.zeros((), device=self.ranks.device)
            for batch, factor in parts:
                self.backend.backward(part := self.loss_sum(batch) * factor, progress.loss_scale)
                own_loss += part.detach()
            meanwhile()
            norm = self.backend.step(rate, progress.loss_scale)
            loss = self.ranks.gather_numbers([own_loss.item()]).sum().item()
            if math.isfinite(norm) or not math.isfinite(loss) or not shrink_loss_scale(progress):
                return loss, norm
