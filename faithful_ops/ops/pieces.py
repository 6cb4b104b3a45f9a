"""Small pieces that decompositions of several topics share."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from faithful_ops.ops.symbolic import is_symbolic
from faithful_ops.registry import Condition, Function, decomposition

NO_EXPORT = "it does not export"
SUMS = "exact, or that of the sum"


def missing(ops: str, bound: str, fixes: str = NO_EXPORT, **traits: Any) -> Callable[[Function], Function]:
    """Enter a decomposition in the family "missing". Overloads in `ops` that have no namespace are ATen's."""
    names = (name if "::" in name else f"aten::{name}" for name in ops.split())
    return decomposition(*names, family="missing", fixes=fixes, bound=bound, **traits)


def real_or_complex(
    ops: str, bound: str, fixes: str = NO_EXPORT, when_real: Condition | None = None
) -> Callable[[Function], Function]:
    """One function for both kinds of tensor. Each kind has its own family, so either can be switched off alone."""
    names = [f"aten::{name}" for name in ops.split()]
    for_real = missing(ops, bound, fixes, when=when_real, takes_half=True)
    for_complex = decomposition(
        *names, family="complex", fixes=NO_EXPORT, bound=bound, inputs=("complex",), takes_half=True
    )
    return lambda function: for_real(for_complex(function))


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
