"""`arange`, in the types where a Range node would round or drift."""

from typing import Any

import onnx_ir as ir

from faithful_ops.onnx.graph import DOUBLE, FLOAT, INT64, as_value, eager_type, narrow_to, op, opmath
from faithful_ops.onnx.sizes import arange
from faithful_ops.ops.elementwise.promotion import Operand, as_double, is_float
from faithful_ops.registry import Call, kernel


def _type_of_range(options: dict[str, Any]) -> ir.DataType:
    return eager_type() or ir.DataType(max(options.get("dtype", -1), 0))


def _stock_range_is_inexact(call: Call) -> bool:
    dtype, whole = _type_of_range(call.options), not any(map(is_float, (call.start, call.end, call.step)))
    if not dtype.is_floating_point():
        return whole and dtype.is_integer() and dtype != INT64
    small = whole and all(isinstance(x, int) and abs(x) < 2**23 for x in (call.start, call.step))
    return not (small and dtype == FLOAT)


@kernel(
    "aten::arange.start",
    "aten::arange.start_step",
    family="arithmetic",
    fixes="float64 and int32 ranges go through float32, and drift as the runtime adds up the steps",
    bound="eager's length; each value is start + i * step in float64, rounded",
    takes_half=True,
    when=_stock_range_is_inexact,
)
def aten_arange_start_step(start: Operand, end: Operand, step: Operand = 1, **options: Any) -> ir.Value:
    """arange.start_step(Scalar start, Scalar end, Scalar step=1, *, ScalarType? dtype=None, ...) -> Tensor"""
    dtype = _type_of_range(options)
    if dtype.is_integer():
        return op.Cast(op.Range(*map(as_value, (start, end, step))), to=dtype)
    first, stride = as_double(start), as_double(step)
    count = op.Cast(op.Ceil(op.Div(op.Sub(as_double(end), first), stride)), to=INT64)
    values = op.Add(first, op.Mul(op.Cast(arange(count), to=DOUBLE), stride))
    return narrow_to(op.Cast(values, to=opmath(dtype)), dtype)
