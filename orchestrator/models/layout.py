"""How the base model's files hold its weights. A saved model keeps to that, which is what inference servers read."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from orchestrator.models.tensor_files import LazyTensor
from orchestrator.models.weight_files import Reader


@dataclass
class Layout:
    renamed: dict[str, str] = field(default_factory=dict)
    """Maps the model's name for a tensor to the name in the files."""
    stored_apart: dict[str, list[list[str]]] = field(default_factory=dict)
    """For stacked experts, the stored names by expert, and then by part. The parts are gate and up, or just one."""
    carried: dict[str, Reader] = field(default_factory=dict)
    """What is saved though it is not in the model: the towers, and the layers for multi-token prediction (MTP)."""

    def as_stored(self, tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
        """Keeps their order, and reads each tensor only once."""
        stored: dict[str, LazyTensor] = {}
        for name, tensor in tensors.items():
            if name in self.stored_apart:
                stored.update(_Stack(tensor, self.stored_apart[name]).matrices())
            else:
                stored[self.renamed.get(name, name)] = tensor
        return stored

    def carried_tensors(self) -> dict[str, LazyTensor]:
        """Reads each once for its shape, so that they need not be in memory together."""
        tensors = {}
        for name, read in self.carried.items():
            value = read()
            tensors[name] = LazyTensor(tuple(value.shape), value.dtype, read)
        return tensors


class _Stack:
    """Holds a tensor of [experts, parts × rows, columns] from the reading of its first matrix to that of its last."""

    def __init__(self, tensor: LazyTensor, names: list[list[str]]) -> None:
        self._tensor = tensor
        self._names = [name for expert in names for name in expert]
        _, rows, *columns = tensor.shape
        self._matrix_shape = (rows // len(names[0]), *columns)
        self._unread: dict[str, Tensor] = {}

    def matrices(self) -> Iterator[tuple[str, LazyTensor]]:
        for name in self._names:
            yield name, LazyTensor(self._matrix_shape, self._tensor.dtype, partial(self._read, name))

    def _read(self, name: str) -> Tensor:
        if name not in self._unread:
            matrices = self._tensor.read().detach().reshape(-1, *self._matrix_shape)
            self._unread = dict(zip(self._names, matrices, strict=True))
        return self._unread.pop(name)
