"""Convolutions and linear layers that no Conv, ConvTranspose or Gemm node of the target can compute."""

import math
import operator
from collections.abc import Sequence

import onnx_ir as ir
import torch
from torch import Tensor

from faithful_ops.onnx.context import target_has
from faithful_ops.ops.entries import arguments_decomposition, missing
from faithful_ops.ops.symbolic import is_symbolic
from faithful_ops.registry import Call, per_axis

aten = torch.ops.aten


def _padded(x: Tensor, before: list[int], after: list[int]) -> Tensor:
    pads = [n for ends in zip(before[::-1], after[::-1], strict=True) for n in ends]
    if not (is_symbolic(*pads) or any(pads)):
        return x
    return aten.constant_pad_nd(x, pads) if x.dtype != torch.int16 else aten.constant_pad_nd(x.int(), pads).short()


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
    product = _product(weight.reshape(groups, -1, depth), x.reshape(batch, groups, depth, math.prod(sizes)))
    return product.reshape(batch, weight.shape[0], *sizes)


def _transposed_by_windows(x: Tensor, weight: Tensor, stride: list[int], dilation: list[int], groups: int) -> Tensor:
    """The plain convolution, with the taps reversed, of x with zeros between its samples."""
    for axis, step in enumerate(stride, 2):
        spread = aten.constant_pad_nd(x.unsqueeze(axis + 1), [0, 0] * (x.ndim - 1 - axis) + [0, step - 1])
        x = spread.flatten(axis, axis + 1).narrow(axis, 0, (x.shape[axis] - 1) * step + 1)
    reach = [gap * (taps - 1) for gap, taps in zip(dilation, weight.shape[2:], strict=True)]
    weight = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(list(range(2, weight.ndim)))
    return _by_windows(_padded(x, reach, reach), weight, [1] * len(stride), dilation, groups)


def _by_products(x: Tensor) -> bool:
    """ONNX defines Conv for floating types only."""
    return not x.is_floating_point() or (x.dtype == torch.float64 and not target_has("Conv", ir.DataType.DOUBLE))


def _product(a: Tensor, b: Tensor) -> Tensor:
    """MatMul has no integers below 32 bits. Narrowing its result wraps around as a narrow sum would."""
    return a @ b if a.dtype.itemsize >= 4 else (a.int() @ b.int()).to(a.dtype)


def _is_beyond_conv(call: Call) -> bool:
    extra, stride = (per_axis(option, call.weight.ndim - 2) for option in (call.output_padding, call.stride))
    if _by_products(call.input) or is_symbolic(*call.padding, *extra):
        return True
    return call.transposed and any(map(operator.ge, extra, stride))


def with_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + bias.reshape(-1, *[1] * (y.ndim - 2))


@arguments_decomposition(
    "convolution",
    fixes="float64 and integers do not load, nor does a dynamic padding or an `output_padding` as large as the stride",
    bound="that of the matrix product",
    when=_is_beyond_conv,
)
def real_convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Tensor:
    stride, padding, dilation, extra = (
        per_axis(x, weight.ndim - 2) for x in (stride, padding, dilation, output_padding)
    )
    nothing = [0] * len(stride)
    if not transposed:
        padded = _padded(input, padding, padding)
        if _by_products(input):
            return with_bias(_by_windows(padded, weight, stride, dilation, groups), bias)
        return aten.convolution(padded, weight, bias, stride, nothing, dilation, False, nothing, groups)
    if _by_products(input):
        y = _transposed_by_windows(input, weight, stride, dilation, groups)
    else:
        y = aten.convolution(input, weight, None, stride, nothing, dilation, True, nothing, groups)
    # The whole result is computed first. Then `output_padding` lengthens it, and `padding` crops both ends.
    return with_bias(_padded(_padded(y, nothing, extra), *[[-n for n in padding]] * 2), bias)


@missing(
    "conv1d conv2d conv3d",
    bound="that of the matrix product",
    fixes="float64 and integers do not load, and a dynamic padding does not export",
    when=lambda call: _by_products(call.input) or is_symbolic(*call.padding),
)
def convolution_by_products(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Tensor:
    batch = input if input.ndim == weight.ndim else input.unsqueeze(0)
    y = real_convolution(batch, weight, bias, [*stride], [*padding], [*dilation], False, [0], groups)
    return y if batch is input else y[0]


@missing("linear", bound="exact", fixes="integers do not load", when=lambda call: not call.input.is_floating_point())
def integer_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    y = _product(input, weight.t())
    return y if bias is None else y + bias
