"""Convolutions whose number of groups follows a size, as when each sample of a batch has weights of its own.

Conv takes that number as a constant. So each window is gathered, and the groups become a batch of matrix products.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from faithful_ops.frontend.guards.assumptions import require
from faithful_ops.ops.shapes.windows import take_windows, window_places
from faithful_ops.ops.symbolic import is_symbolic
from faithful_ops.ops.tensors import along
from faithful_ops.registry import Call, per_axis, traced_as


def _convolved(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, margins: Sequence[Any], dilation: Any
) -> Tensor:
    """`weight` is [group, output, input, ...], and `margins` has the zeros before and behind each axis."""
    (groups, outputs, inputs, *kernel), rank = weight.shape, weight.ndim - 3
    if x.ndim == rank + 1:
        return _convolved(x.unsqueeze(0), weight, bias, stride, margins, dilation).squeeze(0)
    require(x.shape[1] == groups * inputs)
    x, counts = F.pad(x, [n for pair in reversed(margins) for n in pair]), []
    for axis, (step, gap) in enumerate(zip(per_axis(stride, rank), per_axis(dilation, rank), strict=True)):
        spare = x.shape[2 + 2 * axis] - gap * (kernel[axis] - 1) - 1
        require(spare >= 0)
        counts.append(spare // step + 1)
        x = take_windows(x, 2 + 2 * axis, window_places(x, counts[-1], kernel[axis], step, gap).t())
    taps, batch = inputs * math.prod(kernel), x.shape[0]
    columns = x.permute(0, 1, *range(2, x.ndim, 2), *range(3, x.ndim, 2))
    product = weight.reshape(groups, outputs, taps) @ columns.reshape(batch, groups, taps, math.prod(counts))
    result = product.reshape(batch, groups * outputs, *counts)
    return result if bias is None else result + along(bias, 1, result.ndim).to(result.dtype)


def has_free_groups(call: Call) -> bool:
    return is_symbolic(call.groups)


@traced_as(torch.conv1d, torch.conv2d, torch.conv3d, family="missing", when=has_free_groups)
def _convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> Tensor:
    rank = weight.ndim - 2
    if isinstance(padding, str):
        spans = [
            gap * (k - 1) * (padding == "same")
            for gap, k in zip(per_axis(dilation, rank), weight.shape[2:], strict=True)
        ]
        margins = [(span // 2, span - span // 2) for span in spans]
    else:
        margins = [(n, n) for n in per_axis(padding, rank)]
    by_group = weight.reshape(groups, weight.shape[0] // groups, *weight.shape[1:])
    return _convolved(input, by_group, bias, stride, margins, dilation)


@traced_as(
    torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d, family="missing", when=has_free_groups
)
def _transposed(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: Any = 1,
    dilation: Any = 1,
) -> Tensor:
    """It is a convolution, with the weights reversed, of the input with zeros between its items."""
    rank, x, margins = weight.ndim - 2, input, []
    options = (per_axis(option, rank) for option in (stride, padding, output_padding, dilation))
    for axis, step, cut, extra, gap in zip(range(-rank, 0), *options, strict=True):
        if step > 1:
            spread = torch.stack([x, *[torch.zeros_like(x)] * (step - 1)], axis)
            x = spread.flatten(axis - 1, axis)
        margin = gap * (weight.shape[axis] - 1) - cut
        margins.append((margin, margin + extra - (step - 1)))
    by_group = weight.flip([*range(-rank, 0)]).reshape(groups, weight.shape[0] // groups, *weight.shape[1:])
    return _convolved(x, by_group.transpose(1, 2), bias, 1, margins, dilation)
