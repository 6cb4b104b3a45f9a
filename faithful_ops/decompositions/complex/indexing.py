"""Reading and writing by index or mask."""

import math
from typing import Any

import torch
from torch import Tensor

from faithful_ops.context import context
from faithful_ops.decompositions.complex.movement import each_part
from faithful_ops.decompositions.complex.reductions import from_logarithm
from faithful_ops.decompositions.complex.rules import Operand, rule

aten = torch.ops.aten

_REAL = "that of the real op"


@rule("index.Tensor _unsafe_index.Tensor", bound="exact")
def index(self: Tensor, indices: list[Tensor | None]) -> Tensor:
    """Always on the pair: a mask would give each part a size of its own, not known to be the other's."""
    return torch.view_as_complex(aten.index.Tensor(torch.view_as_real(self), indices))


@rule("masked_select", bound="exact")
def masked_select(self: Tensor, mask: Tensor) -> Tensor:
    self, mask = torch.broadcast_tensors(self, mask)
    return index(self.reshape(-1), [mask.reshape(-1)])


@rule("take", bound="exact")
def take(self: Tensor, index: Tensor) -> Tensor:
    return self.reshape(-1).index_select(0, index.reshape(-1)).reshape(index.shape)


@rule("put", bound=_REAL)
def put(self: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return self.reshape(-1).index_put((index.reshape(-1),), source.reshape(-1), accumulate).reshape(self.shape)


@rule("diagonal_scatter as_strided_scatter", bound="exact")
def put_through_a_view(self: Tensor, src: Tensor, *args: Any) -> Tensor:
    view = aten.diagonal if context().op is aten.diagonal_scatter.default else aten.as_strided
    places = torch.arange(self.numel(), device=self.device).reshape(self.shape)
    return put(self, view(places, *args), src.to(self.dtype))


@rule("index_add", bound=_REAL)
def index_add(self: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Operand = 1) -> Tensor:
    source = source if alpha == 1 else source * alpha
    return each_part(aten.index_add.default, self.dtype, self, dim, index, source)


@rule("gather", bound="exact")
def gather(self: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    z, places = torch.atleast_1d(self), torch.atleast_1d(index)
    if places.ndim != z.ndim:  # Only an empty index may have another rank.
        return self.new_zeros(index.shape)
    return each_part(aten.gather.default, self.dtype, z, dim, places).reshape(index.shape)


@rule("scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_add", bound=_REAL)
def scatter(self: Tensor, dim: int, index: Tensor, src: Operand, *, reduce: str | None = None) -> Tensor:
    op = context().op
    z, index = torch.atleast_1d(self), torch.atleast_1d(index)
    if index.ndim != z.ndim:  # Only an empty index may have another rank.
        return self
    src = torch.atleast_1d(src) if isinstance(src, Tensor) else z.new_full(index.shape, src)
    for axis, size in enumerate(index.shape):
        src = src.narrow(axis, 0, size)
    if reduce == "multiply":
        logs = torch.zeros_like(z, dtype=torch.complex128).scatter_add(dim, index, src.to(torch.complex128).log())
        return (z * from_logarithm(logs)).to(self.dtype).reshape(self.shape)
    op = aten.scatter_add.default if reduce or op is aten.scatter_add.default else aten.scatter.src
    return each_part(op, self.dtype, z, dim, index, src).reshape(self.shape)


@rule("nonzero", bound="exact")
def nonzero(self: Tensor) -> Tensor:
    places = torch.atleast_1d(self != 0).nonzero()
    return places if self.ndim else places[:, :0]


@rule("nonzero_static", bound="exact")
def nonzero_static(self: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    found = (self != 0).reshape(-1)
    # Zeros, and what is found too late, go to one spare slot at the end.
    slots = torch.where(found, found.long().cumsum(0) - 1, size).clamp(max=size)
    places = slots.new_full((size + 1,), -1).scatter(0, slots, torch.arange(self.numel(), device=self.device))
    places = places[:size].unsqueeze(1)
    if self.ndim == 0 or self.numel() == 0:
        return places.new_full((size, self.ndim), fill_value)
    columns = [places // math.prod(self.shape[axis + 1 :]) % length for axis, length in enumerate(self.shape)]
    return torch.where(places < 0, fill_value, torch.cat(columns, 1))
