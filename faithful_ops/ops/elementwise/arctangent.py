"""The arctangent from arithmetic alone. ONNX has no atan2, and a target may lack Atan."""

import math

import onnx_ir as ir
import torch

from faithful_ops.onnx.graph import DOUBLE, FLOAT, cast, const, dtype_of, narrow_to, op, opmath
from faithful_ops.registry import kernel

# (atan(u) / u - 1) / u² as a polynomial in u², highest power first: mpmath.chebyfit on [0, 0.172].
_SERIES = {
    FLOAT: (-0.06446719462077065, 0.10742157915905193, -0.1426380982921184, 0.19999536271134155, -0.3333333174281791),
    DOUBLE: (
        -0.019140021905694565, 0.03920151873355892, -0.050844051701967326, 0.05857949051651406,
        -0.06664488411798739, 0.07692181553432291, -0.0909090450755384, 0.11111111013517383,
        -0.14285714284644896, 0.19999999999995416, -0.3333333333333333,
    ),
}  # fmt: skip
# pi / 4 in two terms. The first is short, so that its multiples are exact.
_EIGHTH_TURN = (0.78515625, 0.00024191339744830961)


def arctangent2(y: ir.Value, x: ir.Value, dtype: ir.DataType) -> ir.Value:
    """The angle of the point (x, y), within 3 ULP. Both are of `dtype`, float32 or float64."""
    zero, one, two, four = (const(value, dtype) for value in (0, 1, 2, 4))

    def flag(test: ir.Value) -> ir.Value:
        return op.Cast(test, to=dtype)

    def sign_bit(v: ir.Value) -> ir.Value:
        return flag(op.Less(op.Add(v, op.Div(one, v)), zero))

    def sign(bit: ir.Value) -> ir.Value:
        return op.Sub(one, op.Add(bit, bit))

    width, height = op.Abs(x), op.Abs(y)
    slope = op.Div(op.Min(width, height), op.Max(width, height))
    slope = op.Where(op.Equal(width, height), flag(op.Greater(width, zero)), slope)
    # The angle is `eighths` of a turn, plus or minus the arctangent of u, where |u| <= tan(pi / 8).
    eighths = flag(op.Greater(slope, const(math.tan(math.pi / 8), dtype)))
    u = op.Div(op.Sub(slope, eighths), op.Add(one, op.Mul(slope, eighths)))
    for mirrored, mirror in ((flag(op.Greater(height, width)), two), (sign_bit(x), four)):
        eighths, u = op.Abs(op.Sub(eighths, op.Mul(mirrored, mirror))), op.Mul(u, sign(mirrored))
    square = op.Mul(u, u)
    series = const(_SERIES[dtype][0], dtype)
    for coefficient in _SERIES[dtype][1:]:
        series = op.Add(op.Mul(series, square), const(coefficient, dtype))
    high, low = (op.Mul(eighths, const(term, dtype)) for term in _EIGHTH_TURN)
    angle = op.Add(high, op.Add(u, op.Add(low, op.Mul(u, op.Mul(series, square)))))
    return op.Mul(angle, sign(sign_bit(y)))


def _floating(x: ir.Value) -> ir.DataType:
    return dtype_of(x) if dtype_of(x).is_floating_point() else FLOAT


@kernel(
    "aten::atan2",
    "prims::atan2",
    family="complex",
    fixes="-pi on the negative axis; wrong at signed zeros and infinities; no float64; not on a GPU",
    bound="3 ULP",
    takes_half=True,
)
def aten_atan2(self: ir.Value, other: ir.Value) -> ir.Value:
    """atan2(Tensor self, Tensor other) -> Tensor"""
    dtype = opmath(_floating(self))
    return narrow_to(arctangent2(cast(self, dtype), cast(other, dtype), dtype), _floating(self))


@kernel("aten::angle", family="complex", fixes="a real tensor does not export", bound="exact", takes_half=True)
def aten_angle(self: ir.Value) -> ir.Value:
    """angle(Tensor self) -> Tensor"""
    dtype = opmath(_floating(self))
    x = cast(self, dtype)
    # The angle of -0 is 0 in torch 2.13, and pi in 2.16. Its reciprocal is -inf.
    side = op.Add(x, op.Reciprocal(x)) if torch.tensor(-0.0, device="cpu").angle() else x
    angle = op.Mul(op.Cast(op.Less(side, const(0, dtype)), to=dtype), const(math.pi, dtype))
    return narrow_to(op.Where(op.Equal(x, x), angle, x), _floating(self))
