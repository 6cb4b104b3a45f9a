"""Reading and writing by index, by mask and through a view."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from faithful_ops.catalogue import Call
from faithful_ops.context import context
from faithful_ops.decompositions.pieces import along, is_empty, merged, missing, real_or_complex, same_shape

aten = torch.ops.aten

_SUMS = "exact, or that of the sum"


@real_or_complex("masked_select", bound="exact")
def masked_select(self: Tensor, mask: Tensor) -> Tensor:
    self, mask = torch.broadcast_tensors(self, mask)
    return aten.index.Tensor(self.flatten(), [mask.flatten()])


@real_or_complex("take", bound="exact", fixes="an index with no axes does not export")
def take(self: Tensor, index: Tensor) -> Tensor:
    return self.flatten().index_select(0, index.flatten()).reshape(index.shape)


@real_or_complex("put", bound=_SUMS)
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


def scatter_operands(self: Tensor, index: Tensor, src: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The three as ScatterElements takes them: each with an axis, and `src` a tensor of the shape of `index`."""
    base, index = (x if x.ndim else x.unsqueeze(0) for x in (self, index))
    if not isinstance(src, Tensor):
        return base, index, base.new_full(index.shape, src)
    src = src if src.ndim else src.unsqueeze(0)
    for axis, size in enumerate(index.shape):
        src = src if statically_known_true(src.shape[axis] == size) else src.narrow(axis, 0, size)
    return base, index, src


def _is_beyond_scatter_elements(call: Call) -> bool:
    plain = isinstance(call.src, Tensor) and call.self.ndim and call.index.ndim and same_shape(call.src, call.index)
    return bool(call.reduce) or not plain or is_empty(call.index)


@missing(
    "scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_add",
    bound=_SUMS,
    fixes="`reduce` does not export; a tensor with no axes, or a source larger than the index, does not run",
    when=_is_beyond_scatter_elements,
    takes_half=True,
)
def real_scatter(self: Tensor, dim: int, index: Tensor, src: Any, *, reduce: str | None = None) -> Tensor:
    if is_empty(index):
        return self
    base, index, src = scatter_operands(self, index, src)
    if reduce == "multiply":
        return base.scatter_reduce(dim, index, src, "prod").reshape(self.shape)
    write = torch.scatter_add if reduce or context().op is aten.scatter_add.default else torch.scatter
    return write(base, dim, index, src).reshape(self.shape)


@missing("index_reduce", bound="that of scatter_reduce")
def index_reduce(
    self: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    if is_empty(source):
        return self
    base, source = (x if x.ndim else x.unsqueeze(0) for x in (self, source))
    places = along(index.flatten().long(), dim, source.ndim).expand(source.shape)
    return base.scatter_reduce(dim, places, source, reduce, include_self=include_self).reshape(self.shape)


_SEGMENT_REDUCTIONS = {
    "sum": ("sum", 0),
    "mean": ("sum", 0),
    "prod": ("prod", 1),
    "max": ("amax", -math.inf),
    "min": ("amin", math.inf),
}


@missing("segment_reduce", bound="that of scatter_reduce")
def segment_reduce(
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    indices: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: float | None = None,
) -> Tensor:
    if offsets is None:
        assert lengths is not None
        offsets = torch.cat([lengths.new_zeros((*lengths.shape[:-1], 1)), lengths], -1).cumsum(-1)
        if not unsafe:
            fit = (lengths >= 0) & (offsets[..., -1:] == data.shape[lengths.ndim - 1])
            rule = "segment_reduce: lengths must not be negative, and must add up to the length of the data"
            offsets = torch.ops.faithful_ops.provided(offsets, fit, rule)
    axis, edges = offsets.ndim - 1, offsets.long()
    # These would pass for a broadcast, which the guards try in eager. Eager then reads out of bounds.
    for own, given in zip(data.shape, edges.shape[:axis], strict=False):
        torch._check(own == given)
    trailing = (..., *[None] * (data.ndim - 1 - axis))
    how, start = _SEGMENT_REDUCTIONS[reduce]
    # What lies before the first segment or after the last goes to a spare slot at that end.
    items = torch.arange(data.shape[axis], device=data.device).expand(data.shape[: axis + 1])
    slots = torch.searchsorted(edges, items, right=True)[trailing].expand(data.shape)
    shape = (*data.shape[:axis], edges.shape[-1] + 1, *data.shape[axis + 1 :])
    totals = data.new_full(shape, start if initial is None else initial).scatter_reduce(axis, slots, data, how)
    totals = totals.narrow(axis, 1, edges.shape[-1] - 1)
    if reduce != "mean":
        return totals
    sizes = (edges[..., 1:] - edges[..., :-1])[trailing].to(data.dtype)
    return totals / (sizes if initial is None else sizes.clamp(min=1))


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
