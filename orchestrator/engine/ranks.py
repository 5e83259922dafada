"""This worker's place among the others."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from pathlib import Path
from typing import TypeVar

import torch
from torch import distributed

from orchestrator.models.long_context.sequence import SequenceGroup

Value = TypeVar("Value")


def join_on_this_node(rendezvous_file: Path, device: torch.device, rank: int, size: int, timeout: float) -> None:
    """Makes the process group through a file. torch's usual way listens on every interface, and asks DNS."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    for library in ("GLOO", "NCCL"):
        os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo")
    backend = "nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, rendezvous_file.as_uri(), timedelta(seconds=timeout), size, rank)


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    size: int = 1
    sequence_group: SequenceGroup = field(default_factory=SequenceGroup)

    @classmethod
    def of_process_group(cls, device: torch.device) -> "Ranks":
        if not distributed.is_initialized():
            return cls(device)
        return cls(device, distributed.get_rank(), distributed.get_world_size())

    def sharing_sequences(self, size: int, timeout: float) -> "Ranks":
        """Joins neighbouring ranks, which are on one node if it has so many.

        All ranks call it, and before a memory cap is set, against which the stacks of the group's threads would count.
        """
        if size == 1:
            return self
        process_group, _ = distributed.new_subgroups(size, timeout=timedelta(seconds=timeout))
        return replace(self, sequence_group=SequenceGroup(size, self.rank % size, process_group))

    def gather_numbers(self, numbers: Sequence[float]) -> torch.Tensor:
        """Gives every rank's numbers as a CPU tensor of shape [ranks, numbers]."""
        table = torch.zeros(self.size, len(numbers), dtype=torch.float64)
        table[self.rank] = torch.tensor(numbers, dtype=torch.float64)
        if self.size > 1:
            table = table.to(self.device)
            distributed.all_reduce(table)
        return table.cpu()

    def largest(self, number: int) -> int:
        return int(self.gather_numbers([number]).max())

    def gather_objects(self, own: Value) -> list[Value]:
        gathered = [own] * self.size
        if self.size > 1:
            distributed.all_gather_object(gathered, own)
        return gathered

    def first_fault(self, own: str | None) -> str | None:
        """Gives all ranks the fault of the first rank that has one, so that they all act alike."""
        return next(filter(None, self.gather_objects(own)), None)
