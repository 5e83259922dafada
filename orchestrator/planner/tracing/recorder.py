"""Counts live bytes while torch runs on shape-only tensors."""

import weakref
from collections.abc import Sequence
from functools import cache, partial
from itertools import count
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from orchestrator.planner.tracing.shape_only import run_for_shapes, tensors_in
from orchestrator.planner.tracing.timeline import Interval, Opening, Weight

aten = torch.ops.aten

# Under a dispatch mode autograd adds up gradients in a copy. Otherwise it does so in place, if nothing else holds them.
_IN_PLACE_WHEN_UNWATCHED = (aten.add.Tensor, aten.index_add.default)
_GPU_ATTENTION_BACKWARD = (
    aten._scaled_dot_product_flash_attention_backward.default,
    aten._scaled_dot_product_efficient_attention_backward.default,
)
_MOST_OPERATIONS = 100_000  # some seconds' worth; a model that loops over its tokens would take minutes
_FLOPS_OF_A_LARGE_PRODUCT = 128  # for each element that it moves; an adapter's products, of low rank, have fewer


class TooLongError(RuntimeError):
    pass


class TraceRecorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.intervals = [Interval("start")]
        self._operations = 0
        self._names = count()
        self._live: dict[int, weakref.ref] = {}
        self._unless_freed: tuple[weakref.ref, int] | None = None

    def mark(self, opening: Opening, weights: tuple[Weight, ...] = ()) -> int:
        """Opens an interval, and gives its number."""
        self._settle()
        self.intervals.append(Interval(opening, weights))
        return len(self.intervals) - 1

    def finish(self) -> list[Interval]:
        self._settle()
        self._live.clear()
        return self.intervals

    def __torch_dispatch__(
        self, operation: OpOverload, types: Any, arguments: Sequence[Any] = (), options: dict[str, Any] | None = None
    ) -> Any:
        with torch._C.DisableTorchFunction():  # else each look at a tensor's shape would pass through `GpuKernels`
            if _only_makes_a_view(operation):
                return operation(*arguments, **(options or {}))
            return self._record(operation, arguments, options or {})

    def _record(self, operation: OpOverload, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
        self._operations += 1
        if self._operations > _MOST_OPERATIONS:
            raise TooLongError(f"one pass takes more than {_MOST_OPERATIONS:,} operations")
        self._settle()
        results, flops = run_for_shapes(operation, arguments, options)
        interval = self.intervals[-1]
        given = list(tensors_in(arguments))
        made = list(tensors_in(results))
        if not operation._schema.is_mutable:
            for tensor in made:
                self._count(tensor.untyped_storage())
        interval.flops += flops
        traffic = sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in (*given, *made))
        interval.traffic += traffic
        if flops and flops >= _FLOPS_OF_A_LARGE_PRODUCT * traffic / given[0].element_size():
            interval.traffic_of_products += traffic
        interval.kernels += _launches(operation, arguments)
        if _sums_gradients(operation) and given[0].nbytes == made[0].nbytes:
            self._unless_freed = (weakref.ref(given[0].untyped_storage()), interval.change)
        else:
            interval.rise = max(interval.rise, interval.change + _scratch(operation, given))
        return results

    def _settle(self) -> None:
        """Counts the last sum of gradients as a copy, unless its summand has been freed: then it was in place."""
        if self._unless_freed:
            summand, level = self._unless_freed
            self._unless_freed = None
            if summand() is not None:
                self.intervals[-1].rise = max(self.intervals[-1].rise, level)

    def _count(self, storage: torch.UntypedStorage) -> None:
        if id(storage) not in self._live:
            name = next(self._names)
            size = storage.nbytes()
            self._live[id(storage)] = weakref.ref(storage, partial(self._freed, id(storage), name, size))
            self._change(name, size)

    def _freed(self, key: int, name: int, size: int, _reference: weakref.ref) -> None:
        del self._live[key]
        self._change(name, -size)

    def _change(self, name: int, size: int) -> None:
        self.intervals[-1].change += size
        self.intervals[-1].storages.append((name, size))


@cache
def _only_makes_a_view(operation: OpOverload) -> bool:
    unmarked = (aten._unsafe_view.default, aten.unsafe_split.Tensor)
    return operation.is_view or torch.Tag.inplace_view in operation.tags or operation in unmarked


def in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


def _sums_gradients(operation: OpOverload) -> bool:
    return operation in _IN_PLACE_WHEN_UNWATCHED and in_backward_pass() and not torch.is_grad_enabled()


def _launches(operation: OpOverload, arguments: Sequence[Any]) -> int:
    """Counts the kernels of one operation. The loop over a mixture's experts has one for each."""
    if operation.name() != "orchestrator::looped_grouped_mm_":
        return 1
    _left, _right, bounds, *_ = arguments
    return len(bounds) - 1


def _scratch(operation: OpOverload, given: list[torch.Tensor]) -> int:
    """Gives the bytes that a kernel takes and frees by itself: fused attention sums the queries' gradient in fp32."""
    return 4 * given[0].numel() if operation in _GPU_ATTENTION_BACKWARD else 0
