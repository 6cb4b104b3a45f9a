"""Scatters and segment reductions that come down to a ScatterElements."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from faithful_ops.onnx.context import context
from faithful_ops.ops.entries import SUMS, arguments_decomposition, missing
from faithful_ops.ops.tensors import along, is_empty, same_shape
from faithful_ops.registry import Call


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
    bound=SUMS,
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
    write = torch.scatter_add if reduce or context().op is torch.ops.aten.scatter_add.default else torch.scatter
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


@arguments_decomposition(
    "scatter_reduce.two",
    fixes="a source that is larger than the index does not run",
    bound="that of the scatter",
    when=lambda call: call.index.ndim == call.src.ndim > 0 and not same_shape(call.index, call.src),
    takes_half=True,
)
def scatter_reduce_of_a_part(
    self: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    base, index, src = scatter_operands(self, index, src)
    # Tracing cannot always tell that the part has the index's shape, and would then come here again.
    part = src if same_shape(index, src) else src.view(index.shape)
    return base.scatter_reduce(dim, index, part, reduce, include_self=include_self).view(self.shape)
