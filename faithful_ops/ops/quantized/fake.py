"""Rounding a float tensor to a grid, which is all that a fake quantiser does, and widening stored integers."""

from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from faithful_ops.onnx.graph import FLOAT, cast, const, dtype_of, op, rank_of, typed
from faithful_ops.ops.entries import NO_EXPORT, shorthand
from faithful_ops.ops.quantized.formulas import formula
from faithful_ops.ops.quantized.grids import along, dequantize, narrowest_type, quantize, reciprocal, shifted_to_bytes
from faithful_ops.ops.quantized.storing import stored
from faithful_ops.ops.quantized.tensors import as_number_tensor
from faithful_ops.registry import kernel, own_op, traced_as

ONE_STEP = "eager's integers, or one step from them after a product, a sum or a mean"
quantized_kernel = shorthand(kernel, family="quantized", fixes=NO_EXPORT, bound=ONE_STEP)
_FIXES = "most ranges do not export, and ties round otherwise"


def _along(x: Tensor, axis: int, rank: int) -> Tensor:
    return x.reshape(()) if x.numel() == 1 else x.reshape(-1, *[1] * (rank - 1 - axis % rank))


def _rounded(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    axis: int,
    low: int,
    high: int,
    step: Tensor,
    shifts_first: bool,
) -> Tensor:
    scale, zero_point = _along(scale, axis, x.ndim).float(), _along(zero_point, axis, x.ndim)
    if shifts_first:
        integers = (x.double() * (1 / scale) + zero_point).float().round()
    else:
        integers = (x * (1 / scale)).round() + zero_point
    return ((integers.clamp(low, high) - zero_point).float() * _along(step, axis, x.ndim).float()).to(x.dtype)


@own_op(
    "rounded(Tensor x, Tensor scale, Tensor zero_point, int axis, int low, int high, Tensor step, bool shifts_first) "
    "-> Tensor",
    eager=_rounded,
)
def _traced_rounded(x: Tensor, *_: Any) -> Tensor:
    """The integers stand for multiples of `step`. The zero point is added first, or after rounding."""
    return x.new_empty(x.shape)


@quantized_kernel("faithful_ops::rounded")
def rounded_to_grid(
    x: ir.Value,
    scale: ir.Value,
    zero_point: ir.Value,
    axis: int,
    low: int,
    high: int,
    step: ir.Value,
    shifts_first: bool,
) -> ir.Value:
    """rounded(Tensor x, Tensor scale, Tensor zero_point, int axis, int low, int high, ...) -> Tensor"""
    dtype, scale = narrowest_type(low, high), cast(scale, FLOAT)
    inverse, shift = reciprocal(along(scale, axis, rank_of(x))), along(zero_point, axis, rank_of(x))
    if dtype_of(zero_point).is_floating_point():
        shifted = typed(op.Add(op.Mul(x, cast(inverse, dtype_of(x))), cast(shift, dtype_of(x))), dtype_of(x), x.shape)
        integers = quantize(shifted, const(1, FLOAT), const(0), (low, high), dtype)
    elif shifts_first:
        integers = stored(typed(shifted_to_bytes(x, inverse, shift, dtype, exact=True), dtype, x.shape))
    else:
        integers = quantize(x, inverse, shift, (low, high), dtype)
    return cast(typed(dequantize(integers, step, zero_point, axis), FLOAT), dtype_of(x))


def _widened(integers: Tensor, scale: Tensor, zero_point: Tensor, axis: int) -> Tensor:
    return (integers.float() - _along(zero_point, axis, integers.ndim)) * _along(scale, axis, integers.ndim).float()


@own_op("widened(Tensor integers, Tensor scale, Tensor zero_point, int axis) -> Tensor", eager=_widened)
def _traced_widened(integers: Tensor, *_: Any) -> Tensor:
    return integers.new_empty(integers.shape, dtype=torch.float32)


@quantized_kernel("faithful_ops::widened", bound="exact")
def widened_integers(integers: ir.Value, scale: ir.Value, zero_point: ir.Value, axis: int) -> ir.Value:
    """widened(Tensor integers, Tensor scale, Tensor zero_point, int axis) -> Tensor"""
    return dequantize(integers, scale, zero_point, axis)


@traced_as(torch.fake_quantize_per_channel_affine, family="quantized")
@formula("fake_quantize_per_channel_affine quantized_decomposed::fake_quant_per_channel", _FIXES, ONE_STEP)
def fake_quantize_per_channel(
    input: Tensor, scale: Tensor, zero_point: Tensor, axis: int, quant_min: int, quant_max: int
) -> Tensor:
    shifts_first = zero_point.is_floating_point()
    return torch.ops.faithful_ops.rounded(input, scale, zero_point, axis, quant_min, quant_max, scale, shifts_first)


@traced_as(torch.fake_quantize_per_tensor_affine, family="quantized")
@formula("fake_quantize_per_tensor_affine fake_quantize_per_tensor_affine.tensor_qparams", _FIXES, ONE_STEP)
def fake_quantize_per_tensor(input: Tensor, scale: Any, zero_point: Any, quant_min: int, quant_max: int) -> Tensor:
    scale, zero_point = as_number_tensor(scale, torch.float32), as_number_tensor(zero_point, torch.int32)
    return torch.ops.faithful_ops.rounded(input, scale, zero_point, 0, quant_min, quant_max, scale, False)
