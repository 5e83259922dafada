"""Activation offload in a trace: tensors leave and come back as in a run, and nothing is copied."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from orchestrator.models.long_context.offload import RamStore, Store
from orchestrator.spec.plan import Offload


class TracedStore(Store):
    def __init__(self, place: Offload, note_bytes: Callable[[int], None]) -> None:
        self.prefetches = place == "cpu" and RamStore.prefetches
        self._note_bytes = note_bytes

    def put(self, content: Tensor) -> None:
        self._note_bytes(content.nbytes)

    def get(self, stored: Any, destination: Tensor) -> None:
        return
