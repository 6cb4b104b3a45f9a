"""Exact sums and products of integers."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from faithful_ops.onnx.context import target_suffers
from faithful_ops.onnx.control_flow import choose
from faithful_ops.onnx.graph import BOOL, DOUBLE, FLOAT, INT64, cast, const, dtype_of, op, rank_of, shape_of
from faithful_ops.onnx.patterns import operand_of
from faithful_ops.onnx.sizes import cut, ints, size
from faithful_ops.onnx.target import Fault
from faithful_ops.ops.entries import arguments_kernel, gains_without
from faithful_ops.ops.scans.doubling import running_products
from faithful_ops.registry import Call

_LONGEST = 2**31
"""Stands in for a dynamic number of terms."""


def _before_promotion(x: ir.Value) -> ir.Value:
    """Type promotion has made every term an int64. Most were narrower before."""
    source = operand_of(x, "Cast") if x.dtype == INT64 else None
    return x if source is None or source.dtype is None or source.dtype.is_floating_point() else source


def significant_bits(x: ir.Value) -> int:
    dtype = _before_promotion(x).dtype or INT64
    return 1 if dtype == BOOL else dtype.bitwidth


def _digit_width(x: ir.Value, dim: Sequence[int] | None, precision: int = 53) -> int:
    """How many bits each term may have, for a floating type of this precision to hold their sum exactly."""
    lengths = [shape_of(x)[axis] for axis in dim or range(rank_of(x))]
    count = math.prod(n if isinstance(n, int) else _LONGEST for n in lengths)
    return precision - (min(count, _LONGEST) - 1).bit_length()


def _type_of_total(x: ir.Value, dtype: int) -> ir.DataType:
    return ir.DataType(dtype) if dtype > 0 else dtype_of(x) if dtype_of(x).is_floating_point() else INT64


def _stock_sum_falls_short(call: Call) -> bool:
    x, result = call.self, _type_of_total(call.self, call.dtype)
    if not (rank_of(x) and dtype_of(x).is_integer() and result.is_integer()):
        return False
    too_wide = significant_bits(x) > _digit_width(x, call.dim) and target_suffers(Fault.INTEGERS_THROUGH_FLOAT64)
    return too_wide or result != INT64 or gains_without("ReduceSum")(call)


@arguments_kernel(
    "sum sum.dim_IntList",
    fixes="the runtime adds integers slowly and in float64, which loses the low bits past 2^53 and does not wrap",
    bound="exact",
    when=_stock_sum_falls_short,
)
def aten_sum(self: ir.Value, dim: Sequence[int] | None = None, keepdim: bool = False, dtype: int = -1) -> ir.Value:
    """sum.dim_IntList(Tensor self, int[1]? dim, bool keepdim=False, *, ScalarType? dtype=None) -> Tensor"""
    result, width, bits = _type_of_total(self, dtype), _digit_width(self, dim), significant_bits(self)

    def total(x: ir.Value, bits: int) -> ir.Value:
        """Summed as digits of `width` bits, whose own sums float64 holds."""
        if bits <= width:
            return op.ReduceSum(x, const(dim) if dim else None, keepdims=keepdim)
        base = const(2**width)
        high = op.Div(x, base)
        return op.Add(op.Mul(total(high, bits - width), base), total(op.Sub(x, op.Mul(high, base)), width))

    def in_floats(x: ir.Value) -> ir.Value:
        return op.Cast(op.ReduceSum(x, const(dim) if dim else None, keepdims=keepdim), to=INT64)

    def by_digits() -> ir.Value:
        return total(cast(self, INT64), bits)

    if not gains_without("ReduceSum")(Call(self=self)):
        return cast(by_digits(), result)
    terms = cast(_before_promotion(self), FLOAT if bits <= _digit_width(self, dim, 24) else DOUBLE)
    if bits <= width:
        return cast(in_floats(terms), result)
    are_small = op.Less(op.ReduceL1(terms, keepdims=0), const(2.0**52, DOUBLE))
    return cast(choose("sum", are_small, lambda: in_floats(terms), by_digits, INT64), result)


def _product_by_halves(x: ir.Value, axis: int, length: int) -> ir.Value:
    while length > 1:
        half, is_odd = divmod(length, 2)
        pairs = op.Mul(cut(x, axis, 0, half), cut(x, axis, half, 2 * half))
        x, length = op.Concat(pairs, cut(x, axis, -1), axis=axis) if is_odd else pairs, half + is_odd
    return x


@arguments_kernel(
    "prod prod.dim_int",
    fixes="the runtime multiplies integers in float64, and not on a GPU",
    bound="exact",
    when=lambda call: not rank_of(call.self) or _type_of_total(call.self, call.dtype).is_integer(),
)
def aten_prod(self: ir.Value, dim: int | None = None, keepdim: bool = False, dtype: int = -1) -> ir.Value:
    """prod.dim_int(Tensor self, int dim, bool keepdim=False, *, ScalarType? dtype=None) -> Tensor"""
    result = _type_of_total(self, dtype)
    if not rank_of(self):
        return cast(self, result)
    x = cast(self, INT64)
    if dim is None:
        x, axis, ones = op.Reshape(x, [-1]), 0, const([1])
        length = math.prod(shape_of(self).numpy()) if shape_of(self).is_static() else op.Shape(x)
    else:
        axis, length = dim % rank_of(self), size(self, dim % rank_of(self))
        ones = op.Expand(const(1), ints(*(1 if i == axis else size(self, i) for i in range(rank_of(self)))))
    if isinstance(length, int) and not target_suffers(Fault.INT64_HAS_32_BITS):
        x = _product_by_halves(x, axis, length)
    else:
        x = running_products("prod", x, axis, length, INT64)
    if not isinstance(length, int) or not length:
        x = op.Concat(ones, x, axis=axis)
    return cast(op.Gather(x, const([-1] if keepdim else -1), axis=axis), result)
