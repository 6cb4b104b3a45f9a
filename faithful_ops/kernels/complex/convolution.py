"""Convolutions, and the real ones that they come down to where ONNX Runtime has no kernel for those."""

import math
from typing import Any

import torch
from torch import Tensor

from faithful_ops.kernels.complex.products import bilinear
from faithful_ops.kernels.complex.rules import named, rule

aten = torch.ops.aten

_BOUND = "that of a real convolution with twice the taps"


def _padded(x: Tensor, before: list[int], after: list[int]) -> Tensor:
    return aten.constant_pad_nd(x, [n for ends in zip(before[::-1], after[::-1], strict=True) for n in ends])


def _by_windows(x: Tensor, weight: Tensor, stride: list[int], dilation: list[int], groups: int) -> Tensor:
    """An unpadded convolution as one matrix product."""
    rank, taps = weight.ndim - 2, weight.shape[2:]
    for axis in reversed(range(rank)):
        count = (x.shape[2 + axis] - dilation[axis] * (taps[axis] - 1) - 1) // stride[axis] + 1
        tap, start = (torch.arange(n, device=x.device) for n in (taps[axis], count))
        places = tap.unsqueeze(1) * dilation[axis] + start * stride[axis]
        x = x.index_select(2 + axis, places.reshape(-1)).unflatten(2 + axis, (taps[axis], count))
    x = x.permute(0, 1, *range(2, x.ndim, 2), *range(3, x.ndim, 2))
    batch, sizes, depth = x.shape[0], x.shape[2 + rank :], math.prod(weight.shape[1:])
    product = weight.reshape(groups, -1, depth) @ x.reshape(batch, groups, depth, math.prod(sizes))
    return product.reshape(batch, weight.shape[0], *sizes)


def _transposed_by_windows(x: Tensor, weight: Tensor, stride: list[int], dilation: list[int], groups: int) -> Tensor:
    """The plain convolution, with the taps reversed, of x with zeros between its samples."""
    for axis, step in enumerate(stride, 2):
        spread = aten.constant_pad_nd(x.unsqueeze(axis + 1), [0, 0] * (x.ndim - 1 - axis) + [0, step - 1])
        x = spread.flatten(axis, axis + 1).narrow(axis, 0, (x.shape[axis] - 1) * step + 1)
    reach = [gap * (taps - 1) for gap, taps in zip(dilation, weight.shape[2:], strict=True)]
    weight = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(list(range(2, weight.ndim)))
    return _by_windows(_padded(x, reach, reach), weight, [1] * len(stride), dilation, groups)


@rule("convolution", bound=_BOUND, fixes="no complex128, nor an output_padding as large as the stride", real_too=True)
def convolution(input: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    rank, transposed, groups = weight.ndim - 2, options[3], options[5]
    stride, padding, dilation, extra = (list(options[i]) * (rank // len(options[i])) for i in (0, 1, 2, 4))
    in_double = input.dtype == torch.float64
    if input.is_complex():
        y = bilinear(lambda x, w: aten.convolution(x, w, None, *options), input, weight)
    elif transposed and (in_double or any(n >= step for n, step in zip(extra, stride, strict=True))):
        if in_double:
            y = _transposed_by_windows(input, weight, stride, dilation, groups)
        else:
            y = aten.convolution(input, weight, None, stride, [0] * rank, dilation, True, [0] * rank, groups)
        y = _padded(_padded(y, [0] * rank, extra), *[[-n for n in padding]] * 2)
    elif in_double:
        y = _by_windows(_padded(input, padding, padding), weight, stride, dilation, groups)
    else:
        return NotImplemented
    return y if bias is None else y + bias.reshape(-1, *[1] * rank)


@rule("conv1d conv2d conv3d", bound=_BOUND, fixes="no complex128, and no input without a batch axis")
def conv(*args: Any, op: Any) -> Tensor:
    x, weight, bias, *sizes, groups = named(op, args, {}).values()
    batched = x.ndim == weight.ndim
    stride, padding, dilation = ([n] if isinstance(n, int) else n for n in sizes)
    y = convolution(x if batched else x.unsqueeze(0), weight, bias, stride, padding, dilation, False, [0], groups)
    return y if batched else y.squeeze(0)
