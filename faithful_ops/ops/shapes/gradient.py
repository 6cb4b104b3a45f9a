"""`torch.gradient` along dynamic axes. Its C++ code reads their lengths as plain numbers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from faithful_ops.ops.symbolic import is_dynamic
from faithful_ops.registry import traced_as


def _slope(y: Tensor, spacing: Any, edge_order: int) -> Tensor:
    """Along the last axis: the slope of the parabola through each three neighbours. `spacing` is a step, or places."""
    is_uneven = isinstance(spacing, Tensor) and spacing.ndim > 0
    gaps = spacing[1:] - spacing[:-1] if is_uneven else spacing
    chords = (y[..., 1:] - y[..., :-1]) / gaps
    if is_uneven:
        before, after = gaps[:-1], gaps[1:]
        span = before + after
        inner = (
            -after / (before * span) * y[..., :-2]
            + (after - before) / (before * after) * y[..., 1:-1]
            + before / (after * span) * y[..., 2:]
        )
    else:
        inner = (y[..., 2:] - y[..., :-2]) / gaps / 2
    first, last = chords[..., :1], chords[..., -1:]
    if edge_order == 2:
        # A chord of a parabola has the mean of the slopes at its ends.
        first, last = 2 * first - inner[..., :1], 2 * last - inner[..., -1:]
    return torch.cat([first, inner, last], -1)


@traced_as(torch.gradient, family="arguments", when=lambda call: is_dynamic(call.input) and call.edge_order in (1, 2))
def _gradient(input: Tensor, *, spacing: Any = None, dim: Any = None, edge_order: int = 1) -> tuple[Tensor, ...]:
    axes = range(input.ndim) if dim is None else dim if isinstance(dim, Sequence) else [dim]
    spacings = spacing if isinstance(spacing, Sequence) else [1 if spacing is None else spacing] * len(axes)
    return tuple(
        _slope(input.movedim(axis, -1), step, edge_order).movedim(-1, axis)
        for axis, step in zip(axes, spacings, strict=True)
    )
