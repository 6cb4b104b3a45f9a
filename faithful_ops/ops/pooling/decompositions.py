"""Pooling that no pooling node of the target can compute. The windows are gathered, one axis at a time."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from faithful_ops.onnx.context import context, target_has
from faithful_ops.onnx.graph import DOUBLE
from faithful_ops.ops.entries import missing
from faithful_ops.ops.tensors import along, comparable, extreme, is_empty
from faithful_ops.registry import Call, per_axis

_NO_LOAD = "it does not load in this type"


def _spatial_axes() -> int:
    """The 2 of "aten::avg_pool2d"."""
    return int(context().op.name().partition("pool")[2][0])


def _along_axes(*options: Sequence[int]) -> list[tuple[int, ...]]:
    """For each spatial axis, from the last: its negative index and its item of each option."""
    axes = _spatial_axes()
    return [(-back, *(per_axis(option, axes)[-back] for option in options)) for back in range(1, axes + 1)]


def _windows(x: Tensor, dim: int, size: int, step: int, padding: int, gap: int = 1) -> Tensor:
    """The places that each window reads, some of which lie in the padding: taps by windows."""
    count = context().traced_results()[0].shape[dim]
    taps, starts = (torch.arange(n, device=x.device) for n in (size, count))
    return taps.unsqueeze(1) * gap + (starts * step - padding)


def _gathered(x: Tensor, dim: int, places: Tensor, fill: float) -> Tensor:
    """x with the axis `dim`, which is negative, replaced by the two of `places`."""
    inside = (places >= 0) & (places < x.shape[dim])
    items = x.index_select(dim, (places * inside).flatten()).unflatten(dim, places.shape)
    return torch.where(inside[(..., *[None] * (-1 - dim))], items, fill)


def _lacks_average_pool(call: Call) -> bool:
    lacks_float64 = call.self.dtype == torch.float64 and not target_has("AveragePool", DOUBLE)
    return not call.self.is_floating_point() or lacks_float64


@missing("avg_pool1d avg_pool2d avg_pool3d", bound="that of the sum", fixes=_NO_LOAD, when=_lacks_average_pool)
def average_of_windows(
    self: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    total, count = self, self.new_ones(())
    for dim, size, step, pad in _along_axes(kernel_size, stride or kernel_size, padding):
        places, margin = _windows(self, dim, size, step, pad), pad if count_include_pad else 0
        total = _gathered(total, dim, places, 0).sum(dim - 1)
        counted = ((places >= -margin) & (places < self.shape[dim] + margin)).sum(0)
        count = count * along(counted, dim, self.ndim).to(self.dtype)
    return torch.div(total, divisor_override or count, rounding_mode=None if self.is_floating_point() else "trunc")


def _largest(items: Tensor, places: Tensor, dim: int, beyond: int) -> tuple[Tensor, Tensor]:
    """Along `dim`, the largest item and its place. As in eager, that is the first of equal items, or the last NaN."""
    largest, is_nan = items.amax(dim, keepdim=True), items != items
    first = torch.where(items == largest, places, beyond).amin(dim)
    if not items.is_floating_point():
        return largest.squeeze(dim), first
    last_nan = torch.where(is_nan, places, -1).amax(dim)
    return torch.where(last_nan < 0, largest.squeeze(dim), torch.nan), torch.where(last_nan < 0, first, last_nan)


def _plane_size(x: Tensor) -> int:
    return math.prod(x.shape[-_spatial_axes() :])


def _places_in_plane(x: Tensor) -> Tensor:
    return torch.arange(_plane_size(x), device=x.device).reshape(x.shape[-_spatial_axes() :])


@missing(
    "max_pool1d max_pool2d max_pool3d max_pool1d_with_indices max_pool2d_with_indices max_pool3d_with_indices",
    bound="exact",
    fixes=_NO_LOAD,
    when=lambda call: call.self.dtype in (torch.int16, torch.int32, torch.int64),
)
def largest_of_windows(
    self: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    values, indices = comparable(self), _places_in_plane(self)
    for dim, *window in _along_axes(kernel_size, stride or kernel_size, padding, dilation):
        places = _windows(self, dim, *window)
        items = _gathered(values, dim, places, extreme(values.dtype, largest=False))
        values, indices = _largest(
            items, _gathered(indices, dim, places, _plane_size(self)), dim - 1, _plane_size(self)
        )
    return (values.to(self.dtype), indices) if context().op.name().endswith("indices") else values.to(self.dtype)


@missing("fractional_max_pool2d fractional_max_pool3d", bound="exact", takes_half=True)
def fractional_max_pool(
    self: Tensor, kernel_size: Sequence[int], output_size: Sequence[int], random_samples: Tensor
) -> tuple[Tensor, Tensor]:
    axes, shape = _spatial_axes(), context().traced_results()[0].shape
    if is_empty(self):
        return self.new_zeros(shape), self.new_zeros(shape, dtype=torch.int64)
    values, indices = comparable(self), _places_in_plane(self).expand(self.shape)
    # Each plane has a random shift for each axis. In two dimensions, the width's comes first.
    shifts = random_samples.flip(-1) if axes == 2 else random_samples
    shifts = shifts if self.ndim == axes + 2 else shifts[0]
    for dim, size, count in _along_axes(kernel_size, output_size):
        shift, reach = shifts[..., dim, None], self.shape[dim] - size
        turns = torch.arange(count, device=self.device)
        step = shift.new_full((), reach) / shift.new_full((), max(count - 1, 1))
        starts = torch.where(turns == count - 1, reach, ((turns + shift) * step).long() - (shift * step).long())
        places = (torch.arange(size, device=self.device).unsqueeze(1) + starts.unsqueeze(-2)).flatten(-2)
        places = places[(..., *[None] * (axes + dim), slice(None), *[None] * (-1 - dim))]
        places = places.expand([size * count if axis == dim else n for axis, n in enumerate(values.shape, -self.ndim)])
        values, indices = (x.gather(dim, places).unflatten(dim, (size, count)) for x in (values, indices))
        values, indices = _largest(values, indices, dim - 1, _plane_size(self))
    return values.to(self.dtype), indices
