"""Selections and comparisons that torch cannot trace, or only at the example's sizes."""

from typing import Any

import torch
from torch import Tensor

from faithful_ops.ops.shapes.broadcasting import broadcast
from faithful_ops.ops.symbolic import is_dynamic, is_symbolic
from faithful_ops.registry import traced_as


def mask_may_stretch(input: Tensor, mask: Tensor) -> bool:
    return mask.ndim > input.ndim or any(not is_symbolic(n) and n == 1 for n in input.shape)


@traced_as(torch.narrow, Tensor.narrow, family="missing", when=lambda call: isinstance(call.start, Tensor))
def _narrow_from_a_tensor(input: Tensor, dim: int, start: Any, length: int) -> Tensor:
    first = torch.where(start < 0, start + input.shape[dim], start).to(input.device)
    return input.index_select(dim, first + torch.arange(length, device=input.device))


@traced_as(
    torch.masked_select,
    Tensor.masked_select,
    family="missing",
    when=lambda call: mask_may_stretch(call.input, call.mask),
)
def select_stretched(input: Tensor, mask: Tensor) -> Tensor:
    """Tracing takes the count to be at most that of the input's own items."""
    return torch.masked_select(*torch.broadcast_tensors(input, mask))


@traced_as(torch.equal, Tensor.equal, family="missing")
def _equal(input: Tensor, other: Tensor) -> Any:
    """The answer is a symbolic boolean: the model can return it or give it to `torch.cond`, but not to `if`."""
    return input.shape == other.shape and (input == other).all().item()


@traced_as(torch.allclose, Tensor.allclose, family="missing")
def _allclose(*args: Any, **kwargs: Any) -> Any:
    return torch.isclose(*args, **kwargs).all().item()


@traced_as(
    Tensor.fill_diagonal_,
    family="missing",
    when=lambda call: call.self.ndim == 2 and is_dynamic(call.self) and not call.wrap,
)
def _fill_diagonal(self: Tensor, fill_value: float, wrap: bool = False) -> Tensor:
    self.diagonal().fill_(fill_value)
    return self


@traced_as(torch.combinations, family="missing", when=lambda call: call.input.ndim == 1 and call.r > 0)
def _combinations(input: Tensor, r: int = 2, with_replacement: bool = False) -> Tensor:
    """torch selects each column by the same mask, and then cannot tell that they are equally long."""
    places = torch.arange(input.shape[0], device=input.device)
    follows = places.unsqueeze(1) <= places if with_replacement else places.unsqueeze(1) < places
    ascends = torch.ones_like(places, dtype=torch.bool)
    for _ in range(r - 1):
        ascends = ascends.unsqueeze(-1) & follows
    return input[ascends.nonzero()]


@traced_as(
    torch.take_along_dim,
    Tensor.take_along_dim,
    family="arguments",
    when=lambda call: (
        call.dim is not None and call.input.ndim == call.indices.ndim and is_dynamic(call.input, call.indices)
    ),
)
def _take_along_dim(input: Tensor, indices: Tensor, dim: int) -> Tensor:
    axis = range(input.ndim)[dim]
    if input.is_complex():
        return torch.complex(*(_take_along_dim(part, indices, dim) for part in (input.real, input.imag)))
    places = torch.where(indices < 0, indices + input.shape[axis], indices)
    return broadcast(input, indices, axis).gather(axis, broadcast(places, input, axis))
