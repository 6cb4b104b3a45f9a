"""Pools whose window follows a size, as in `avg_pool2d(x, x.shape[2:])`. They go over one axis at a time."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from faithful_ops.frontend.guards.assumptions import require
from faithful_ops.ops.shapes.windows import take_windows, window_places
from faithful_ops.ops.symbolic import is_symbolic
from faithful_ops.ops.tensors import extreme
from faithful_ops.registry import Call, traced_as


@dataclass
class _Axis:
    dim: int
    length: Any
    window: Any
    stride: Any
    padding: Any
    dilation: Any

    def is_one_window(self) -> bool:
        return all(map(statically_known_true, (self.window == self.length, self.padding == 0, self.dilation == 1)))

    def places(self, x: Tensor, ceil_mode: bool) -> Tensor:
        """Some lie outside the axis."""
        spare = self.length + 2 * self.padding - self.dilation * (self.window - 1) - 1 + (self.stride - 1) * ceil_mode
        require((spare >= 0) & (self.stride > 0) & (self.window > 0))
        count = spare // self.stride + 1
        if ceil_mode:  # No window starts in the padding behind the axis.
            count = torch.sym_min(count, (self.length + self.padding - 1) // self.stride + 1)
        return window_places(x, count, self.window, self.stride, self.dilation) - self.padding

    def shaped(self, x: Tensor, table: Tensor) -> Tensor:
        return table[(..., *[None] * (x.ndim - 1 - self.dim))]

    def windows(self, x: Tensor, places: Tensor, filler: float) -> Tensor:
        inside = places.clamp(0, self.length - 1)
        return take_windows(x, self.dim, inside).masked_fill(self.shaped(x, inside != places), filler)


def _items(option: Any) -> list[Any]:
    return list(option) if isinstance(option, Sequence) else [option]


def _axes(x: Tensor, rank: int, window: Any, stride: Any, padding: Any, dilation: Any = 1) -> Iterator[_Axis]:
    options = (window, stride if stride is not None and _items(stride) else window, padding, dilation)
    for dim, *own in zip(range(x.ndim - rank, x.ndim), *(itertools.cycle(_items(o)) for o in options), strict=False):
        yield _Axis(dim, x.shape[dim], *own)


def follows_a_size(call: Call) -> bool:
    names = ("kernel_size", "stride", "padding")
    return is_symbolic(*(n for name in names for n in _items(getattr(call, name, None))))


def _enter(rank: int) -> None:
    @traced_as(
        getattr(F, f"max_pool{rank}d"),
        getattr(torch, f"max_pool{rank}d"),
        family="missing",
        when=lambda call: follows_a_size(call) and not call.return_indices,
    )
    def maximum(
        input: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Tensor:
        axes, lowest = (
            list(_axes(input, rank, kernel_size, stride, padding, dilation)),
            extreme(input.dtype, largest=False),
        )
        whole = [axis for axis in axes if axis.is_one_window()]
        x = input.amax([axis.dim for axis in whole], keepdim=True) if whole else input
        for axis in (axis for axis in axes if not axis.is_one_window()):
            x = axis.windows(x, axis.places(x, ceil_mode), lowest).amax(axis.dim + 1)
        return x

    @traced_as(
        getattr(F, f"avg_pool{rank}d"),
        family="missing",
        when=lambda call: follows_a_size(call) and call.input.is_floating_point(),
    )
    def average(
        input: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: Any = None,
    ) -> Tensor:
        axes, x = list(_axes(input, rank, kernel_size, stride, padding)), input
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        if whole := [axis.dim for axis in axes if axis.is_one_window()]:
            x = x.mean(whole, keepdim=True) if divisor_override is None else x.sum(whole, keepdim=True)
        for axis in (axis for axis in axes if not axis.is_one_window()):
            places, margin = axis.places(x, ceil_mode), axis.padding * count_include_pad
            x = axis.windows(x, places, 0).sum(axis.dim + 1)
            if divisor_override is None:
                x = x / axis.shaped(x, ((places >= -margin) & (places < axis.length + margin)).sum(1))
        return (x if divisor_override is None else x / divisor_override).to(input.dtype)

    @traced_as(getattr(F, f"lp_pool{rank}d"), family="missing", when=follows_a_size)
    def norm(input: Tensor, norm_type: float, kernel_size: Any, stride: Any = None, ceil_mode: bool = False) -> Tensor:
        means = average(input.pow(norm_type), kernel_size, stride, 0, ceil_mode)
        for axis in _axes(input, rank, kernel_size, stride, 0):
            means = means * axis.window
        return means.pow(1 / norm_type)


for _rank in (1, 2, 3):
    _enter(_rank)
