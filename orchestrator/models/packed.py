"""A packed row: sequences laid end to end, which attention and recurrent layers must keep apart."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator.data.prefix_tree import PrefixTree

_CPU = torch.device("cpu")
_SHARE_READ_THAT_REPAYS_SKIPPING = 0.75


def to_device(array: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Copies from the CPU without waiting for a GPU."""
    tensor = torch.as_tensor(array)
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


@dataclass(frozen=True)
class Paths:
    """Where a row is a tree, each of its parts is a branch, and also sees a prefix that lies elsewhere in the row."""

    shared: list[int]
    """The length of each branch's prefix."""
    places: Tensor
    """On the device: for one branch after another, the places in the row of its prefix and of itself."""
    for_kernels: dict[str, Any] = field(default_factory=dict)
    """What a kernel works out in the first layer, and needs in all."""


@dataclass(frozen=True)
class Packed:
    """The layout of a row, as the model's layers get it."""

    lengths: list[int]
    edges: Tensor
    """[examples + 1], on the device: where each example starts, and where the last one ends."""
    edges_on_cpu: Tensor
    continues: Tensor
    """[1, tokens], on the device: false at each example's first token."""
    positions: Tensor
    """[1, tokens], on the device: each token's position in its own example. Under sequence parallelism, only of this
    worker's tokens."""
    paths: Paths | None = None
    read: Tensor | None = None
    """On the device: the places whose hidden states the task reads, if the last layer may skip the others."""

    @classmethod
    def of(cls, lengths: Tensor, device: torch.device, paths: Paths | None = None) -> "Packed":
        """Takes the examples' lengths on the CPU, so that nothing waits for the device."""
        edges = nn.functional.pad(lengths.cumsum(0), (1, 0)).int()
        starts = paths.shared if paths else [0] * len(lengths)
        ranges = [np.arange(start, start + length) for start, length in zip(starts, lengths.tolist(), strict=True)]
        positions = to_device(np.concatenate(ranges), device)[None]
        return cls(lengths.tolist(), to_device(edges, device), edges, positions > 0, positions, paths)


@dataclass(frozen=True)
class PackedRow:
    """The sequences of a micro-batch, as a task gives them. They stay on the CPU, where Python reads them."""

    tokens: np.ndarray
    """Those of all sequences, end to end."""
    lengths: np.ndarray
    read: np.ndarray
    """The indices of the tokens whose hidden states the task needs."""
    tree: PrefixTree | None = None
    device: torch.device = _CPU
    """Where it is to be computed."""

    @classmethod
    def of(cls, sequences: Sequence[np.ndarray], read: np.ndarray | None = None) -> "PackedRow":
        tokens = np.concatenate(sequences, dtype=np.int64)
        lengths = np.array([len(sequence) for sequence in sequences])
        return cls(tokens, lengths, np.arange(len(tokens)) if read is None else read)

    def sharing_prefixes(self) -> "PackedRow":
        return replace(self, tree=PrefixTree.of(np.split(self.tokens, self.lengths.cumsum()[:-1])))

    def as_hardest_tree(self, nodes: int) -> "PackedRow":
        """Serves only to try or to predict memory, as its sequences then see tokens that are not theirs."""
        return replace(self, tree=PrefixTree.made_up(self.lengths, nodes))

    def places_of(self, indices: np.ndarray) -> np.ndarray:
        """Gives where these tokens are among those that are computed."""
        return indices if self.tree is None else self.tree.places[indices]

    def input_ids(self) -> Tensor:
        """Gives the tokens that are computed, as [1, tokens] on the device."""
        if self.tree is None:
            return to_device(self.tokens, self.device)[None]
        nodes = np.empty(self.tree.places.max() + 1, np.int64)
        nodes[self.tree.places] = self.tokens
        return to_device(nodes, self.device)[None]

    def layout(self) -> Packed:
        if self.tree is None:
            packed = Packed.of(torch.from_numpy(self.lengths), self.device)
        else:
            branches = self.lengths - self.tree.shared
            has_branch = branches > 0  # the others are the beginning of another sequence, or equal to it
            places = self.tree.places[has_branch.repeat(self.lengths)]
            paths = Paths(self.tree.shared[has_branch].tolist(), to_device(places, self.device))
            packed = Packed.of(torch.from_numpy(branches[has_branch]), self.device, paths)
        read = np.unique(self.places_of(self.read))
        if 0 < len(read) <= _SHARE_READ_THAT_REPAYS_SKIPPING * sum(packed.lengths):
            return replace(packed, read=to_device(read, self.device))
        return packed
