"""The arctangent from arithmetic alone. ONNX has no atan2, and a target may lack Atan."""

import math

import onnx_ir as ir
import torch

from faithful_ops.onnx.graph import DOUBLE, FLOAT, dtype_of, opmath
from faithful_ops.onnx.terms import Term
from faithful_ops.ops.elementwise.signs import has_sign_bit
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


def arctangent2(y: Term, x: Term) -> Term:
    """The angle of the point (x, y), within 3 ULP. Both are float32, or both float64."""
    dtype, width, height = x.dtype, abs(x), abs(y)
    is_left, is_below = ((v + 1 / v < 0).to(dtype) for v in (x, y))
    slope = width.apply("Min", height) / width.apply("Max", height)
    slope = slope.unless(width.equals(height), (width > 0).to(dtype))

    # The angle is `eighths` of a turn, plus or minus the arctangent of u, where |u| <= tan(pi / 8).
    eighths = (slope > math.tan(math.pi / 8)).to(dtype)
    u = (slope - eighths) / (1 + slope * eighths)
    for mirrored, mirror in (((height > width).to(dtype), 2), (is_left, 4)):
        eighths, u = abs(eighths - mirrored * mirror), u * (1 - (mirrored + mirrored))

    square, (high, low) = u * u, (eighths * part for part in _EIGHTH_TURN)
    angle = high + (u + (low + u * (square.polynomial(_SERIES[dtype][::-1]) * square)))
    return angle * (1 - (is_below + is_below))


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
    return arctangent2(Term.of(self, dtype), Term.of(other, dtype)).to(_floating(self)).value


@kernel("aten::angle", family="complex", fixes="a real tensor does not export", bound="exact", takes_half=True)
def aten_angle(self: ir.Value) -> ir.Value:
    """angle(Tensor self) -> Tensor"""
    x = Term.of(self, opmath(_floating(self)))
    # The angle of -0 is 0 in torch 2.13, and pi in 2.16. Its reciprocal is -inf.
    is_negative = has_sign_bit(x) if torch.tensor(-0.0, device="cpu").angle() else x < 0
    return x.unless(x.equals(x), is_negative.to(x.dtype) * math.pi).to(_floating(self)).value
