"""Shape-only tensors: ordinary CPU tensors of any size that take no memory, and operations on their shapes.

torch's fake tensors would not do: transformers sees that they are traced, and builds attention masks that a real run
leaves out. Here small integer tensors, such as positions and masks, keep their values, so a model takes its real path.
"""

import mmap
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload
from torch.utils.flop_counter import flop_registry

aten = torch.ops.aten

_MOST_COMPUTED = 2**20  # elements of an integer tensor that keeps its values
_MOST_WITHOUT_A_SHAPE_RULE = 2**26  # elements that an operation may be given if only running it tells its shapes

_shape_only_addresses: set[int] = set()


class TensorLayout(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "TensorLayout":
        return cls(tensor.shape, tensor.stride(), tensor.dtype)

    @property
    def span(self) -> int:
        """Counts the elements of its storage."""
        if 0 in self.shape:
            return 0
        return 1 + sum((extent - 1) * stride for extent, stride in zip(self.shape, self.stride, strict=True))

    @property
    def keeps_values(self) -> bool:
        return not (self.dtype.is_floating_point or self.dtype.is_complex) and self.span <= _MOST_COMPUTED


class _Argument(NamedTuple):
    """A result that is one of the operation's own tensors, changed in place."""

    position: int


def shape_only(layout: TensorLayout) -> torch.Tensor:
    """Makes a tensor that reads as zeros, with a storage of its own whose lifetime is that of a real one."""
    size = layout.span * layout.dtype.itemsize
    if layout.keeps_values or not size:
        return torch.empty_strided(layout.shape, layout.stride, dtype=layout.dtype).zero_()
    storage = torch.frombuffer(_untouched_pages(size.bit_length()), dtype=torch.uint8, count=size).untyped_storage()
    _shape_only_addresses.add(storage.data_ptr())
    return torch.empty(0, dtype=layout.dtype).set_(storage, 0, layout.shape, layout.stride)


@cache
def _untouched_pages(bits: int) -> mmap.mmap:
    # A sparse file takes neither disk nor RAM, and counts against no limit on memory.
    with tempfile.TemporaryFile() as file:
        file.truncate(2**bits)
        return mmap.mmap(file.fileno(), 2**bits)


def run_for_shapes(operation: OpOverload, arguments: Sequence[Any], options: dict[str, Any]) -> tuple[Any, int]:
    """Gives the operation's results, shape-only where they would take work, and the FLOPs of that work."""
    given = list(tensors_in((arguments, tuple(options.values()))))
    description = _mapped((arguments, tuple(options.items())), torch.Tensor, TensorLayout.of)
    inferred = _infer(operation, description, tuple(map(type, arguments)))
    if inferred is None:
        is_too_large = sum(tensor.numel() for tensor in given) > _MOST_WITHOUT_A_SHAPE_RULE
        if is_too_large or _writes_to_shape_only(operation, given):
            raise NotImplementedError(f"the shapes that {operation} gives cannot be told without running it")
        return operation(*arguments, **options), 0
    results, flops, computable = inferred
    if computable and not _writes_to_shape_only(operation, given):
        return operation(*arguments, **options), 0

    def make(result: TensorLayout | _Argument) -> torch.Tensor:
        return shape_only(result) if isinstance(result, TensorLayout) else given[result.position]

    return _mapped(results, (TensorLayout, _Argument), make), flops


@lru_cache(maxsize=2**14)
def _infer(operation: OpOverload, description: Any, _types: tuple[type, ...]) -> tuple[Any, int, bool] | None:
    """Gives the results' layouts, their FLOPs, and whether to compute them after all; None if they depend on values.

    The types keep the cache from taking 1 for 1.0.
    """
    arguments, pairs = _mapped(description, TensorLayout, _on_meta)
    options = dict(pairs)
    if any(argument.name == "device" and argument.kwarg_only for argument in operation._schema.arguments):
        options["device"] = "meta"
        if "pin_memory" in options:
            options["pin_memory"] = False
    try:
        results = operation(*arguments, **options)
    except Exception:  # each shape rule refuses in its own way
        return None
    given = list(tensors_in((arguments, tuple(value for _, value in pairs))))
    positions = {id(tensor): _Argument(position) for position, tensor in enumerate(given)}
    count_flops = _flop_formula(operation)
    return (
        _mapped(results, torch.Tensor, lambda tensor: positions.get(id(tensor)) or TensorLayout.of(tensor)),
        count_flops(*arguments, **options, out_val=results) if count_flops else 0,
        all(TensorLayout.of(tensor).keeps_values for tensor in (*given, *tensors_in(results))),
    )


def _flop_formula(operation: OpOverload) -> Callable[..., int] | None:
    if "grouped_mm" in operation.name():
        return _grouped_flops
    if "_linear_pointwise" in operation.name():
        return _linear_flops
    if operation is aten._scaled_dot_product_flash_attention.default:
        return _flash_flops
    if operation is aten._scaled_dot_product_flash_attention_backward.default:
        return _flash_backward_flops
    if operation in (aten._flash_attention_forward.default, aten._flash_attention_backward.default):
        return None  # these depend on the values of the edges, and only rows that are not packed are timed
    return flop_registry.get(aten.addmm if operation is aten.addmm_.default else operation.overloadpacket)


def _flash_flops(
    query: torch.Tensor, key: torch.Tensor, _value: Any, _dropout: float = 0.0, is_causal: bool = False, **_options: Any
) -> int:
    """Torch's own formula counts the half that causal attention skips, and in 2.10 refuses grouped queries."""
    return (2 if is_causal else 4) * query.numel() * key.shape[2]


def _flash_backward_flops(_gradient: Any, query: torch.Tensor, key: torch.Tensor, *others: Any, **_options: Any) -> int:
    """It takes five products in place of two, as the scores are computed again."""
    *_, is_causal, _seed, _offset = others
    return _flash_flops(query, key, None, is_causal=is_causal) * 5 // 2


def _grouped_flops(left: torch.Tensor, right: torch.Tensor, *_arguments: Any, **_options: Any) -> int:
    """Counts the grouped products of an MoE layer, for which torch has no formula."""
    return 2 * left.numel() * right.shape[-1]


def _linear_flops(rows: torch.Tensor, weight: torch.Tensor, *_arguments: Any, **_options: Any) -> int:
    return 2 * len(rows) * weight.numel()


def _on_meta(layout: TensorLayout) -> torch.Tensor:
    return torch.empty_strided(layout.shape, layout.stride, dtype=layout.dtype, device="meta")


def _writes_to_shape_only(operation: OpOverload, given: list[torch.Tensor]) -> bool:
    return operation._schema.is_mutable and any(
        tensor.untyped_storage().data_ptr() in _shape_only_addresses for tensor in given
    )


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def _mapped(value: Any, kind: type | tuple[type, ...], change: Callable[[Any], Any]) -> Any:
    """Lists become tuples, so that the result can be a cache's key."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, list | tuple):
        return tuple(_mapped(item, kind, change) for item in value)
    return value
