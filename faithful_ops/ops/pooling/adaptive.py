"""Adaptive pooling whose windows are worked out at run time. A window is a box, so the axes are pooled in turn."""

from collections.abc import Sequence

import torch
from torch import Tensor

from faithful_ops.ops.entries import arguments_decomposition
from faithful_ops.ops.symbolic import is_symbolic
from faithful_ops.registry import Call


def _windows(x: Tensor, axis: int, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """x with `axis` split into windows and their items, those items' places, and which of them are not repeats.

    All windows are as long as the longest can be. A shorter one repeats its last item.
    """
    length, trailing = x.shape[axis], [1] * (x.ndim - axis - 1)
    edges = torch.arange(count, device=x.device).unsqueeze(1) * length
    starts, ends = edges // count, (edges + (length + count - 1)) // count
    wanted = starts + torch.arange((length + 2 * count - 2) // count, device=x.device)
    places = torch.minimum(wanted, ends - 1)
    items = x.index_select(axis, places.flatten()).unflatten(axis, places.shape)
    return items, places.view(*places.shape, *trailing), (wanted < ends).view(*places.shape, *trailing)


def _has_free_windows(call: Call) -> bool:
    return is_symbolic(*call.self.shape[-len(call.output_size) :], *call.output_size)


@arguments_decomposition(
    "_adaptive_avg_pool2d _adaptive_avg_pool3d",
    fixes="at a dynamic size it keeps the example's windows, and over three axes it does not export",
    bound="that of the sum, and one rounding for each axis",
    when=lambda call: len(call.output_size) == 3 or _has_free_windows(call),
)
def adaptive_average(self: Tensor, output_size: Sequence[int]) -> Tensor:
    x = self
    for axis, count in enumerate(output_size, self.ndim - len(output_size)):
        items, _, inside = _windows(x, axis, count)
        x = items.masked_fill(~inside, 0).sum(axis + 1) / inside.sum(1).to(x.dtype)
    return x


def _has_uneven_windows(call: Call) -> bool:
    lengths = call.self.shape[-len(call.output_size) :]
    return _has_free_windows(call) or any(m and n % m for n, m in zip(lengths, call.output_size, strict=True))


@arguments_decomposition(
    "adaptive_max_pool2d adaptive_max_pool3d",
    fixes="at a dynamic size it keeps the example's windows, and windows of unequal length do not export",
    bound="exact",
    when=_has_uneven_windows,
)
def adaptive_maximum(self: Tensor, output_size: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Going from the last axis to the first gives eager's index: that of the first maximum, or of the last NaN."""
    x, indices, stride = self, None, 1
    for axis, count in reversed(list(enumerate(output_size, self.ndim - len(output_size)))):
        items, places, _ = _windows(x, axis, count)
        x = items.amax(axis + 1)
        first = torch.where(items == x.unsqueeze(axis + 1), places, self.shape[axis]).amin(axis + 1)
        place = torch.where(x.isnan(), torch.where(items.isnan(), places, 0).amax(axis + 1), first)
        indices = place if indices is None else indices.gather(axis, place) + place * stride
        stride = stride * self.shape[axis]
    assert indices is not None
    return x, indices
