"""Questions about torch tensors, and small ops on them, for the decompositions of several topics."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from faithful_ops.ops.symbolic import is_symbolic

Dims = int | Sequence[int] | None


def axes_of(x: Any, dim: Dims) -> list[int]:
    """The axes of a tensor, or of an ONNX value, that a reduction's `dim` means: all of them, if it names none."""
    rank = len(x.shape)
    return [axis % rank for axis in ([dim] if isinstance(dim, int) else dim or range(rank))] if rank else []


def is_empty(x: Tensor) -> bool:
    """Whether x has no items at any size that the file takes."""
    return any(not is_symbolic(size) and size == 0 for size in x.shape)


def same_shape(a: Tensor, b: Tensor) -> bool:
    return statically_known_true(sym_eq(a.shape, b.shape))


def comparable(x: Tensor) -> Tensor:
    """The same values in a type of at least 32 bits, which every runtime can compare, sort and select from."""
    return x if x.dtype.itemsize >= 4 else x.to(torch.float32 if x.is_floating_point() else torch.int32)


def extreme(dtype: torch.dtype, *, largest: bool) -> float:
    """The value that nothing of this type lies beyond."""
    if dtype.is_floating_point:
        return torch.inf if largest else -torch.inf
    return torch.iinfo(dtype).max if largest else torch.iinfo(dtype).min


def without_nan(x: Tensor) -> Tensor:
    """Infinity in place of NaN, since runtimes differ in where they sort a NaN."""
    return torch.where(x.isnan(), torch.inf, x) if x.is_floating_point() else x


def merged(x: Tensor, start: int) -> Tensor:
    """`x.flatten(start)`, whose stock translation fails if an earlier axis is empty at run time."""
    return x.reshape(*x.shape[:start], math.prod(x.shape[start:]))


def along(vector: Tensor, dim: int, rank: int) -> Tensor:
    """The vector, shaped to broadcast along one axis of a tensor of this rank."""
    return vector[(slice(None), *[None] * (rank - 1 - dim % rank))]


def positions(x: Tensor, dim: int) -> Tensor:
    """Each item's index along `dim`, in a shape that broadcasts to x's."""
    return along(torch.arange(x.shape[dim], device=x.device), dim, x.ndim)


def count(flags: Tensor, dim: int) -> Tensor:
    """How many are true along `dim`, which is kept."""
    return flags.sum(dim, keepdim=True)


def previous(x: Tensor, dim: int) -> Tensor:
    """The item before each. The first has itself."""
    return x.index_select(dim, (torch.arange(x.shape[dim], device=x.device) - 1).clamp(min=0))
