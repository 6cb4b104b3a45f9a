"""`affine_grid` of a dynamic size, and `grid_sample` of a volume, where no GridSample node takes one."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from faithful_ops.onnx.context import context, target_suffers
from faithful_ops.onnx.target import Fault
from faithful_ops.ops.entries import missing
from faithful_ops.ops.symbolic import in_example, is_symbolic
from faithful_ops.ops.tensors import merged
from faithful_ops.registry import Call, traced_as

aten = torch.ops.aten

_FIRST_OPSET_WITH_VOLUMES = 20
_NEAREST, _BORDER, _REFLECTION = 1, 1, 2


def _has_volumes() -> bool:
    return context().opset >= _FIRST_OPSET_WITH_VOLUMES and not target_suffers(Fault.GRID_SAMPLE_TAKES_NO_VOLUME)


def _source_position(coordinate: Tensor, length: int, padding_mode: int, align_corners: bool) -> Tensor:
    """From the grid's -1 to 1, to a position among the items of an axis."""
    size = coordinate.new_full((), length)
    span, start = (size - 1, 0.0) if align_corners else (size, -0.5)
    offset = (coordinate + 1) / 2 * span
    if padding_mode == _REFLECTION:
        period = (2 * span).clamp(min=1)
        offset = (offset - period * (offset / period).round()).abs()
    position = offset + start
    return torch.minimum(position.clamp(min=0), size - 1) if padding_mode in (_BORDER, _REFLECTION) else position


@missing(
    "grid_sampler grid_sampler_3d",
    bound="that of a sum of 8 products",
    fixes="a volume does not load before opset 20, and `grid_sampler_3d` does not export",
    when=lambda call: call.input.ndim == 5 and (not _has_volumes() or context().op is aten.grid_sampler_3d.default),
)
def sample_volume(
    input: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Tensor:
    if _has_volumes():
        return aten.grid_sampler(input, grid, interpolation_mode, padding_mode, align_corners)
    points, taps = grid.reshape(grid.shape[0], 1, math.prod(grid.shape[1:4]), 3), []
    for axis, length in enumerate(input.shape[2:]):
        position = _source_position(points[..., 2 - axis], length, padding_mode, align_corners)
        low = position.round() if interpolation_mode == _NEAREST else position.floor()
        pairs: list[tuple[Tensor, Any]] = [(low, 1.0)]
        if interpolation_mode != _NEAREST:
            pairs = [(low, low + 1 - position), (low + 1, position - low)]
        stride = math.prod(input.shape[3 + axis :])
        taps.append([(place.long() * stride, (place >= 0) & (place < length), weight) for place, weight in pairs])
    voxels, terms = merged(input, 2), []
    for (z, in_z, by_z), (y, in_y, by_y), (x, in_x, by_x) in itertools.product(*taps):
        inside = in_z & in_y & in_x
        items = voxels.gather(2, ((z + y + x) * inside).expand(-1, input.shape[1], -1))
        terms.append(torch.where(inside, items * (by_z * by_y * by_x), 0.0))
    return sum(terms[1:], terms[0]).reshape(*input.shape[:2], *grid.shape[1:4])


def _is_free_grid(call: Call) -> bool:
    theta, axes = call.theta, len(call.size) - 2
    is_valid = axes in (2, 3) and theta.is_floating_point() and theta.ndim == 3
    return is_valid and is_symbolic(*call.size[2:]) and [*map(in_example, theta.shape[1:])] == [axes, axes + 1]


@traced_as(F.affine_grid, torch.affine_grid_generator, family="arguments", when=_is_free_grid)
def _affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    wide, axes = theta.to(torch.promote_types(theta.dtype, torch.float32)), len(size) - 2
    # Each column of theta is scaled by one coordinate. The first belongs to the last axis, and the last is the shift.
    terms = [wide[(slice(None), *[None] * axes)][..., column] for column in range(axes + 1)]
    for column, length in enumerate(reversed(size[2:])):
        doubled = 2 * torch.arange(length, dtype=wide.dtype, device=wide.device) - (length - 1)
        places = doubled / (torch.sym_max(length - 1, 1) if align_corners else length)
        terms[column] = terms[column] * places.view(length, *itertools.repeat(1, column + 1))
    return functools.reduce(torch.add, reversed(terms)).to(theta.dtype)
