"""Integer ops that ONNX Runtime computes in float64, or that the stock translations give another type."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from faithful_ops.kernels.catalogue import kernel
from faithful_ops.kernels.graph import BOOL, INT64, cast, const, dtype_of, ints, op, rank_of, shape_of, size
from faithful_ops.kernels.loops import running_totals

_LONGEST = 2**31
"""Stands in for a dynamic number of terms."""


def _significant_bits(x: ir.Value) -> int:
    """Type promotion has made every term an int64. Most were narrower before."""
    node = x.producer()
    source = node.inputs[0] if node is not None and node.op_type == "Cast" else x
    dtype = source.dtype if source is not None and source.dtype is not None else INT64
    return 1 if dtype == BOOL else dtype.bitwidth if dtype.is_integer() else 64


@kernel(
    "aten::sum",
    "aten::sum.dim_IntList",
    family="arguments",
    fixes="ONNX Runtime adds integers in float64, which loses the low bits past 2^53, and does not wrap around",
    bound="exact",
)
def aten_sum(self: ir.Value, dim: Sequence[int] | None = None, keepdim: bool = False, dtype: int = -1) -> ir.Value:
    """sum.dim_IntList(Tensor self, int[1]? dim, bool keepdim=False, *, ScalarType? dtype=None) -> Tensor"""
    result = ir.DataType(dtype) if dtype > 0 else INT64
    if not rank_of(self) or not dtype_of(self).is_integer() or not result.is_integer():
        return NotImplemented
    lengths = [shape_of(self)[axis] for axis in dim or range(rank_of(self))]
    count = math.prod(n if isinstance(n, int) else _LONGEST for n in lengths)
    width, bits = 53 - (min(count, _LONGEST) - 1).bit_length(), _significant_bits(self)
    if bits <= width and result == INT64:
        return NotImplemented

    def total(x: ir.Value, bits: int) -> ir.Value:
        """Summed as digits of `width` bits, whose own sums float64 holds."""
        if bits <= width:
            return op.ReduceSum(x, const(dim) if dim else None, keepdims=keepdim)
        base = const(2**width)
        high = op.Div(x, base)
        return op.Add(op.Mul(total(high, bits - width), base), total(op.Sub(x, op.Mul(high, base)), width))

    return cast(total(cast(self, INT64), bits), result)


@kernel(
    "aten::prod",
    "aten::prod.dim_int",
    family="arguments",
    fixes="ONNX Runtime multiplies integers in float64, and not on CUDA",
    bound="exact",
)
def aten_prod(self: ir.Value, dim: int | None = None, keepdim: bool = False, dtype: int = -1) -> ir.Value:
    """prod.dim_int(Tensor self, int dim, bool keepdim=False, *, ScalarType? dtype=None) -> Tensor"""
    result = ir.DataType(dtype) if dtype > 0 else dtype_of(self) if dtype_of(self).is_floating_point() else INT64
    if not rank_of(self):
        return cast(self, result)
    if not result.is_integer():
        return NotImplemented
    x = cast(self, INT64)
    if dim is None:
        x, axis, ones = op.Reshape(x, [-1]), 0, const([1])
        length = math.prod(shape_of(self).numpy()) if shape_of(self).is_static() else op.Shape(x)
    else:
        axis, length = dim % rank_of(self), size(self, dim % rank_of(self))
        ones = op.Expand(const(1), ints(*(1 if i == axis else size(self, i) for i in range(rank_of(self)))))
    x = running_totals("prod", op.Mul, x, axis, length, INT64)
    if not isinstance(length, int) or not length:
        x = op.Concat(ones, x, axis=axis)
    return cast(op.Gather(x, const([-1] if keepdim else -1), axis=axis), result)


def _shift_bytes(x: ir.Value | int, count: ir.Value | int, direction: str) -> ir.Value:
    byte = ir.DataType.UINT8
    if any(isinstance(y, ir.Value) and y.dtype != byte for y in (x, count)):
        return NotImplemented
    return op.BitShift(*(y if isinstance(y, ir.Value) else const(y, byte) for y in (x, count)), direction=direction)


_SIGNED = "a uint8 result comes back as int8"
_OVERLOADS = ("Tensor", "Tensor_Scalar", "Scalar_Tensor")


@kernel(
    *(f"aten::bitwise_left_shift.{name}" for name in _OVERLOADS),
    "aten::__lshift__.Scalar",
    family="arguments",
    fixes=_SIGNED,
    bound="exact",
)
def aten_bitwise_left_shift(self: ir.Value | int, other: ir.Value | int) -> ir.Value:
    """bitwise_left_shift.Tensor(Tensor self, Tensor other) -> Tensor"""
    return _shift_bytes(self, other, "LEFT")


@kernel(
    *(f"aten::bitwise_right_shift.{name}" for name in _OVERLOADS),
    "aten::__rshift__.Scalar",
    family="arguments",
    fixes=_SIGNED,
    bound="exact",
)
def aten_bitwise_right_shift(self: ir.Value | int, other: ir.Value | int) -> ir.Value:
    """bitwise_right_shift.Tensor(Tensor self, Tensor other) -> Tensor"""
    return _shift_bytes(self, other, "RIGHT")
