"""Reading and writing by index, by mask and through a view."""

import math

import torch
from torch import Tensor

from faithful_ops.ops.entries import SUMS, missing, real_or_complex
from faithful_ops.ops.tensors import is_empty, merged

aten = torch.ops.aten


@real_or_complex("masked_select", bound="exact")
def masked_select(self: Tensor, mask: Tensor) -> Tensor:
    self, mask = torch.broadcast_tensors(self, mask)
    return aten.index.Tensor(self.flatten(), [mask.flatten()])


@real_or_complex("take", bound="exact", fixes="an index with no axes does not export")
def take(self: Tensor, index: Tensor) -> Tensor:
    return self.flatten().index_select(0, index.flatten()).reshape(index.shape)


@real_or_complex("put", bound=SUMS)
def put(self: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    if is_empty(index):
        return self
    write = torch.scatter_add if accumulate else torch.scatter
    return write(self.flatten(), 0, index.flatten(), source.flatten()).reshape(self.shape)


@real_or_complex("diagonal_scatter", bound="exact", fixes="it does not export, nor does a write to `x.diagonal()`")
def diagonal_scatter(self: Tensor, src: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    if is_empty(src):
        return self
    matrices = self.movedim((dim1, dim2), (-2, -1))
    width = matrices.shape[-1]
    places = torch.arange(src.shape[-1], device=self.device) * (width + 1) + (offset if offset > 0 else -offset * width)
    written = merged(matrices, -2).scatter(-1, places.expand(src.shape), src.to(self.dtype))
    return written.reshape(matrices.shape).movedim((-2, -1), (dim1, dim2))


@real_or_complex("as_strided_scatter", bound="exact", fixes="it does not export, nor does `fill_diagonal_`")
def as_strided_scatter(
    self: Tensor, src: Tensor, size: list[int], stride: list[int], storage_offset: int | None = None
) -> Tensor:
    places = torch.full((), 0 if storage_offset is None else storage_offset, dtype=torch.int64, device=self.device)
    for length, step in zip(size, stride, strict=True):
        places = places.unsqueeze(-1) + torch.arange(length, device=self.device) * step
    return put(self, places, src.to(self.dtype))


@missing("gather", bound="exact", fixes="an empty index does not load", when=lambda call: is_empty(call.index))
def gather_nothing(self: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    return self.new_zeros(index.shape)


@real_or_complex(
    "nonzero",
    bound="exact",
    fixes="float64 and short integers do not load",
    when_real=lambda call: call.self.dtype in (torch.float64, torch.int8, torch.int16),
)
def nonzero(self: Tensor) -> Tensor:
    places = torch.atleast_1d(self != 0).nonzero()
    return places if self.ndim else places[:, :0]


@real_or_complex("nonzero_static", bound="exact")
def nonzero_static(self: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    if self.ndim == 0 or is_empty(self):
        return self.new_full((size, self.ndim), fill_value, dtype=torch.int64)
    found = (self != 0).flatten()
    # Zeros, and what is found too late, go to one spare slot at the end.
    slots = torch.where(found, found.long().cumsum(0) - 1, size).clamp(max=size)
    places = slots.new_full((size + 1,), -1).scatter(0, slots, torch.arange(self.numel(), device=self.device))
    places = places[:size].unsqueeze(1)
    lengths = [torch.sym_max(length, 1) for length in self.shape]
    columns = [places // math.prod(lengths[axis + 1 :]) % length for axis, length in enumerate(lengths)]
    return torch.where(places < 0, fill_value, torch.cat(columns, 1))
