"""The `quantized_decomposed` ops of the PT2E flow, in which the integers are plain tensors."""

import onnx_ir as ir
import torch
from torch import Tensor

from faithful_ops.onnx.graph import DOUBLE, FLOAT, as_value, cast, const, dtype_of, has_float64, rank_of, typed
from faithful_ops.ops.quantized.fake import quantized_kernel
from faithful_ops.ops.quantized.formulas import formula
from faithful_ops.ops.quantized.grids import along, as_scalar, dequantize, quantize, reciprocal

_FIXES = "the range is dropped, ties round otherwise, and tensor or wide arguments do not export"


def _ops(name: str, *overloads: str) -> str:
    return " ".join(f"quantized_decomposed::{name}{overload}" for overload in ("", *overloads))


def _widened(x: ir.Value, out_dtype: int | None) -> ir.Value:
    return cast(typed(x, FLOAT), FLOAT if out_dtype in (None, -1) else ir.DataType(out_dtype))


@quantized_kernel(_ops("quantize_per_tensor", ".tensor", ".tensor2"), fixes=_FIXES, takes_half=True)
def quantized_decomposed_quantize_per_tensor(
    input: ir.Value,
    scale: ir.Value | float,
    zero_point: ir.Value | int,
    quant_min: ir.Value | int,
    quant_max: ir.Value | int,
    dtype: int,
) -> ir.Value:
    """quantize_per_tensor(Tensor input, float scale, int zero_point, int quant_min, int quant_max, ScalarType dtype)"""
    if isinstance(scale, ir.Value):
        inverse = reciprocal(as_scalar(scale, DOUBLE if scale.dtype == DOUBLE and has_float64() else FLOAT))
    else:
        inverse = const(1 / scale, FLOAT)
    shift = as_scalar(zero := as_value(zero_point), dtype_of(zero))
    return quantize(cast(input, FLOAT), inverse, shift, (quant_min, quant_max), ir.DataType(dtype))


@quantized_kernel(_ops("dequantize_per_tensor", ".tensor", ".tensor2"), fixes=_FIXES, bound="exact", takes_half=True)
def quantized_decomposed_dequantize_per_tensor(
    input: ir.Value,
    scale: ir.Value | float,
    zero_point: ir.Value | int,
    quant_min: ir.Value | int,
    quant_max: ir.Value | int,
    dtype: int,
    out_dtype: int | None = None,
) -> ir.Value:
    """dequantize_per_tensor(Tensor input, float scale, int zero_point, int quant_min, int quant_max, ...) -> Tensor"""
    return _widened(dequantize(input, as_value(scale, FLOAT), as_value(zero_point)), out_dtype)


@quantized_kernel(_ops("quantize_per_channel"), fixes=_FIXES, takes_half=True)
def quantized_decomposed_quantize_per_channel(
    input: ir.Value, scales: ir.Value, zero_points: ir.Value, axis: int, quant_min: int, quant_max: int, dtype: int
) -> ir.Value:
    """quantize_per_channel(Tensor input, Tensor scales, Tensor zero_points, int axis, int quant_min, ...) -> Tensor"""
    wide = DOUBLE if scales.dtype == DOUBLE and has_float64() else FLOAT
    scales, zero_points = (along(x, axis, rank_of(input)) for x in (scales, zero_points))
    inverse = reciprocal(cast(scales, wide))
    return quantize(cast(input, wide), inverse, zero_points, (quant_min, quant_max), ir.DataType(dtype))


@quantized_kernel(_ops("dequantize_per_channel"), fixes=_FIXES, bound="two roundings", takes_half=True)
def quantized_decomposed_dequantize_per_channel(
    input: ir.Value,
    scales: ir.Value,
    zero_points: ir.Value | None,
    axis: int,
    quant_min: int,
    quant_max: int,
    dtype: int,
    out_dtype: int | None = None,
) -> ir.Value:
    """dequantize_per_channel(Tensor input, Tensor scales, Tensor? zero_points, int axis, ...) -> Tensor"""
    return _widened(dequantize(input, scales, zero_points or const(0), axis), out_dtype)


def _range_with_zero(x: Tensor, dim: list[int]) -> tuple[Tensor, Tensor]:
    return x.amin(dim, keepdim=True).clamp(max=0), x.amax(dim, keepdim=True).clamp(min=0)


@formula(_ops("choose_qparams.tensor"))
def choose_qparams(input: Tensor, qmin: int, qmax: int, eps: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    least, most = _range_with_zero(input.reshape(-1), [0])
    scale = ((most - least) / float(qmax - qmin)).float().clamp(min=eps)
    return scale.double(), (qmin - (least / scale).round()).clamp(qmin, qmax).long()


@formula(_ops("choose_qparams_symmetric.tensor"))
def choose_qparams_symmetric(
    input: Tensor, qmin: int, qmax: int, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    scale = (input.reshape(-1).abs().amax(0, keepdim=True) / ((qmax - qmin) / 2)).float().clamp(min=eps)
    return scale.double(), torch.full_like(scale, 128 * (dtype == torch.uint8), dtype=torch.int64)


@formula(_ops("choose_qparams_per_token"))
def choose_qparams_per_token(input: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    peak = input.abs().amax(-1, keepdim=True)
    scale = (peak.float() if peak.dtype == torch.float16 else peak).clamp(min=1e-5) / 127
    # Tracing has given the results these types, though eager keeps the input's.
    return scale.double(), torch.zeros_like(scale, dtype=torch.int64)


@formula(_ops("choose_qparams_per_token_asymmetric"))
def choose_qparams_per_token_asymmetric(input: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    least, most = _range_with_zero(input, [-1])
    scale = ((most - least) / 255.0).clamp(min=torch.finfo(torch.float32).eps)
    below, above = least / scale, most / scale
    zero_point = torch.where((below - 128) + (above + 127) > 0, -128 - below, 127 - above)
    return scale.double(), zero_point.clamp(-128, 127).round().long()


@formula(_ops("quantize_per_token"))
def quantize_per_token(
    input: Tensor, scales: Tensor, zero_points: Tensor, quant_min: int, quant_max: int, dtype: torch.dtype
) -> Tensor:
    return (input * scales.reciprocal() + zero_points).round().clamp(quant_min, quant_max).to(dtype)


@formula(_ops("dequantize_per_token"))
def dequantize_per_token(
    input: Tensor,
    scales: Tensor,
    zero_points: Tensor,
    quant_min: int,
    quant_max: int,
    dtype: torch.dtype,
    output_dtype: torch.dtype = torch.float32,
) -> Tensor:
    return ((_as_floats(input) - zero_points) * scales).to(output_dtype)


def _as_floats(integers: Tensor) -> Tensor:
    """By the op that keeps weights narrow in the file."""
    one, zero = integers.new_ones((), dtype=torch.float32), integers.new_zeros(())
    return torch.ops.faithful_ops.widened(integers, one, zero, 0)


def _in_groups(x: Tensor, group_size: int) -> Tensor:
    return x.reshape(-1, min(group_size, x.shape[-1]))


@formula(_ops("quantize_per_channel_group"))
def quantize_per_channel_group(
    input: Tensor,
    scales: Tensor,
    zero_points: Tensor,
    quant_min: int,
    quant_max: int,
    dtype: torch.dtype,
    group_size: int = 128,
) -> Tensor:
    columns = scales.reshape(-1, 1), zero_points.reshape(-1, 1)
    return quantize_per_token(_in_groups(input, group_size), *columns, quant_min, quant_max, dtype).reshape(input.shape)


@formula(_ops("dequantize_per_channel_group"))
def dequantize_per_channel_group(
    input: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    quant_min: int,
    quant_max: int,
    dtype: torch.dtype,
    group_size: int = 128,
    output_dtype: torch.dtype = torch.float32,
) -> Tensor:
    steps = _as_floats(_in_groups(input, group_size))
    steps = steps if zero_points is None else steps - zero_points.reshape(-1, 1)
    return (steps * scales.reshape(-1, 1)).reshape(input.shape).to(output_dtype)


@formula(_ops("convert_element_type.no_fuse"))
def convert_element_type(input: Tensor, dtype: torch.dtype) -> Tensor:
    return input.to(dtype, copy=True)
