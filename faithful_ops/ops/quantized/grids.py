"""Rounding to a grid of integers and back, in ONNX.

QuantizeLinear divides by the scale, where eager multiplies by its reciprocal, and the two can fall on different sides
of a tie. So the product is written out, and QuantizeLinear gets a scale of 1. `fusing.py` takes that back where it
would keep a runtime from an integer kernel.
"""

import onnx_ir as ir

from faithful_ops.onnx.graph import DOUBLE, FLOAT, INT32, INT64, cast, const, dtype_of, has_float64, op, rank_of, typed
from faithful_ops.onnx.sizes import ints, size
from faithful_ops.ops.quantized.storing import stored

INT8, UINT8 = ir.DataType.INT8, ir.DataType.UINT8
BYTES = (INT8, UINT8)


def is_single(x: ir.Value) -> bool:
    return x.shape is not None and all(length == 1 for length in x.shape)


def as_scalar(x: ir.Value, dtype: ir.DataType) -> ir.Value:
    return cast(x if rank_of(x) == 0 else typed(op.Reshape(x, const([])), dtype_of(x), []), dtype)


def along(x: ir.Value, axis: int, rank: int) -> ir.Value:
    """One number, or a vector that broadcasts along this axis."""
    if is_single(x):
        return as_scalar(x, dtype_of(x))
    return typed(op.Reshape(x, [-1] + [1] * (rank - 1 - axis % rank)), dtype_of(x))


def reciprocal(scale: ir.Value) -> ir.Value:
    return typed(op.Reciprocal(scale), dtype_of(scale), scale.shape)


def narrowest_type(low: int, high: int) -> ir.DataType:
    return next(dtype for dtype in (UINT8, INT8, INT32, INT64) if dtype.min <= low and high <= dtype.max)


def shifted_to_bytes(x: ir.Value, inverse: ir.Value, zero_point: ir.Value, dtype: ir.DataType, exact: bool) -> ir.Value:
    """FBGEMM adds the zero point before it rounds, by a fused multiply-add. To be `exact` in that takes float64."""
    wide = DOUBLE if exact and has_float64() else FLOAT
    shifted = typed(op.Add(op.Mul(cast(x, wide), cast(inverse, wide)), cast(zero_point, wide)), wide)
    return typed(op.QuantizeLinear(cast(shifted, FLOAT), const(1, FLOAT), const(0, dtype)), dtype)


def quantize(
    x: ir.Value, inverse: ir.Value, zero_point: ir.Value, limits: tuple[ir.Value | int, ...], dtype: ir.DataType
) -> ir.Value:
    """`clamp(round(x * inverse) + zero_point, *limits)` in `dtype`. The operands broadcast."""
    own = dtype_of(x)
    steps = op.Mul(x, cast(inverse, own))

    def clamped(y: ir.Value, to: ir.DataType) -> ir.Value:
        return op.Clip(y, *(const(end, to) if isinstance(end, int) else as_scalar(end, to) for end in limits))

    if dtype in BYTES and own == FLOAT and is_single(zero_point) and dtype_of(zero_point).is_integer():
        integers = op.QuantizeLinear(steps, const(1, FLOAT), as_scalar(zero_point, dtype))
        integers = integers if limits == (dtype.min, dtype.max) else clamped(integers, dtype)
    else:
        # The largest int32 is no float32, and the nearest one does not fit the type.
        limits = limits[0], min(limits[1], 2**31 - 128) if dtype == INT32 and isinstance(limits[1], int) else limits[1]
        integers = op.Cast(clamped(op.Add(op.Round(steps), cast(zero_point, own)), own), to=dtype)
    return stored(typed(integers, dtype, x.shape))


def as_floats(integers: ir.Value) -> ir.Value:
    """An optimiser would fold a Cast of small weights, and so store them wide."""
    if integers.dtype not in BYTES:
        return cast(integers, FLOAT)
    return typed(op.DequantizeLinear(integers, const(1, FLOAT), const(0, dtype_of(integers))), FLOAT, integers.shape)


def dequantize(integers: ir.Value, scale: ir.Value, zero_point: ir.Value, axis: int = 0) -> ir.Value:
    """`(integers - zero_point) * scale` in float32. Those two are each one number, or a vector along `axis`."""
    dtype = dtype_of(integers)
    if dtype not in BYTES or not dtype_of(zero_point).is_integer():
        scale, zero_point = (cast(along(x, axis, rank_of(integers)), FLOAT) for x in (scale, zero_point))
        return op.Mul(op.Sub(as_floats(integers), zero_point), scale)
    if is_single(scale) and is_single(zero_point):
        return op.DequantizeLinear(integers, as_scalar(scale, FLOAT), as_scalar(zero_point, dtype))
    channels = ints(size(integers, axis))
    scale, zero_point = (stored(op.Expand(x, channels)) for x in (cast(scale, FLOAT), cast(zero_point, dtype)))
    return op.DequantizeLinear(integers, scale, zero_point, axis=axis % rank_of(integers))
