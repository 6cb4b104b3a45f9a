"""Circular and hyperbolic functions, from ops that both providers have in both types."""

import math

import onnx_ir as ir

from faithful_ops.kernels.catalogue import kernel
from faithful_ops.kernels.graph import DOUBLE, op
from faithful_ops.kernels.math.exponentials import stable_log1p
from faithful_ops.kernels.math.real import Real, evaluate, evaluate_if_float64

_NO_KERNEL = "ONNX Runtime has no float64 kernel for it"
_NOT_EVERYWHERE = "ONNX Runtime has no kernel for it on CUDA, nor in float64"


def _with_sign_of(x: Real, magnitude: Real) -> Real:
    """For an odd function whose slope at zero is 1."""
    return x.unless(abs(x) > 1e-9, magnitude * x.apply("Sign"))


def _halves_of_exp(x: Real) -> tuple[Real, Real, Real]:
    """exp(x) / 2 and exp(-x) / 2, but for a common factor that is 1 until exp is about to overflow."""
    most = 700.0 if x.dtype == DOUBLE else 86.0
    inner = x.apply("Clip", -most, most)
    power = inner.apply("Exp")
    return 0.5 * power, 0.5 / power, abs(x - inner).apply("Exp")


@kernel("aten::sinh", "prims::sinh", family="math", fixes=_NOT_EVERYWHERE, bound="4 ULP")
def aten_sinh(self: ir.Value, *, result_type: ir.DataType | None = None) -> ir.Value:
    """sinh(Tensor self) -> Tensor"""

    def formula(x: Real) -> Real:
        rising, falling, rest = _halves_of_exp(x)
        series = x * (x * x).polynomial([1 / math.factorial(2 * k + 1) for k in range(9 if x.dtype == DOUBLE else 6)])
        return series.unless(abs(x) > 1, (rising - falling) * rest)

    return evaluate(formula, self, result_type=result_type)


@kernel("aten::cosh", "prims::cosh", family="math", fixes=_NOT_EVERYWHERE, bound="4 ULP")
def aten_cosh(self: ir.Value, *, result_type: ir.DataType | None = None) -> ir.Value:
    """cosh(Tensor self) -> Tensor"""

    def formula(x: Real) -> Real:
        rising, falling, rest = _halves_of_exp(abs(x))
        return (rising + falling) * rest

    return evaluate(formula, self, result_type=result_type)


@kernel("aten::hypot", family="math", fixes="it does not export", bound="4 ULP")
def aten_hypot(self: ir.Value, other: ir.Value, *, result_type: ir.DataType | None = None) -> ir.Value:
    """hypot(Tensor self, Tensor other) -> Tensor"""

    def formula(a: Real, b: Real) -> Real:
        a, b, largest = abs(a), abs(b), float(a.limits.max)
        scale = a.apply("Max", b).apply("Clip", float(a.limits.tiny), largest)
        x, y = a / scale, b / scale
        # An infinite side wins over a NaN.
        return ((x * x + y * y).apply("Sqrt") * scale).unless(op.Or(a > largest, b > largest), math.inf)

    return evaluate(formula, self, other, result_type=result_type)


@kernel(
    "aten::sinc",
    "aten::special_sinc",
    family="math",
    fixes="pi is a float32, and pi * x is rounded before its sine is taken",
    bound="4 ULP",
)
def aten_sinc(self: ir.Value, *, result_type: ir.DataType | None = None) -> ir.Value:
    """sinc(Tensor self) -> Tensor"""

    def formula(x: Real) -> Real:
        # Both steps are exact: into [-1, 1] by the period, then into [-1/2, 1/2] by symmetry.
        turn = x - 2 * (x / 2).apply("Round")
        folded = 2 * turn.apply("Clip", -0.5, 0.5) - turn
        return ((folded * math.pi).apply("Sin") / math.pi / x).unless(abs(x) < 1e-9, 1)

    return evaluate(formula, self, result_type=result_type, in_float64=True)


def _angle_of(rise: Real, run: Real) -> Real:
    """atan(rise / run) for sides that are not negative: a series about the nearest of 0, 45 and 90 degrees."""
    steep, sloping = rise > 2 * run, rise > 0.5 * run
    t = rise.unless(sloping, rise - run).unless(steep, -run) / run.unless(sloping, rise + run).unless(steep, rise)
    start = Real.of(0, DOUBLE).unless(sloping, math.pi / 4).unless(steep, math.pi / 2)
    square = t * t
    return start + (t - t * square * square.polynomial([(-1) ** k / (2 * k + 3) for k in range(24)]))


def _cosine_of_asin(x: Real) -> Real:
    return ((1 - x) * (1 + x)).apply("Sqrt")


@kernel("aten::atan", family="math", fixes=_NO_KERNEL, bound="4 ULP")
def aten_atan(self: ir.Value) -> ir.Value:
    """atan(Tensor self) -> Tensor"""
    return evaluate_if_float64(lambda x: _with_sign_of(x, _angle_of(abs(x), Real.of(1, DOUBLE))), self)


@kernel("aten::asin", family="math", fixes=_NO_KERNEL, bound="4 ULP")
def aten_asin(self: ir.Value) -> ir.Value:
    """asin(Tensor self) -> Tensor"""
    return evaluate_if_float64(lambda x: _with_sign_of(x, _angle_of(abs(x), _cosine_of_asin(x))), self)


@kernel("aten::acos", family="math", fixes=_NO_KERNEL, bound="4 ULP")
def aten_acos(self: ir.Value) -> ir.Value:
    """acos(Tensor self) -> Tensor"""

    def formula(x: Real) -> Real:
        acute = _angle_of(_cosine_of_asin(x), abs(x))
        return acute.unless(x < 0, math.pi - acute)

    return evaluate_if_float64(formula, self)


def _log_of_twice_if_large(x: Real, otherwise: Real) -> Real:
    """What asinh and acosh come to, long before x * x overflows."""
    return otherwise.unless(x > 1e9, x.apply("Log") + math.log(2))


@kernel("aten::asinh", family="math", fixes=_NO_KERNEL, bound="4 ULP")
def aten_asinh(self: ir.Value) -> ir.Value:
    """asinh(Tensor self) -> Tensor"""

    def formula(x: Real) -> Real:
        size, square = abs(x), x * x
        return _with_sign_of(
            x, _log_of_twice_if_large(size, stable_log1p(size + square / (1 + (1 + square).apply("Sqrt"))))
        )

    return evaluate_if_float64(formula, self)


@kernel("aten::acosh", family="math", fixes=_NO_KERNEL, bound="4 ULP")
def aten_acosh(self: ir.Value) -> ir.Value:
    """acosh(Tensor self) -> Tensor"""

    def formula(x: Real) -> Real:
        excess = x - 1
        moderate = stable_log1p(excess + (excess * (x + 1)).apply("Sqrt"))
        return _log_of_twice_if_large(x, moderate).unless(x < 1, math.nan)

    return evaluate_if_float64(formula, self)


@kernel("aten::atanh", family="math", fixes=_NO_KERNEL, bound="4 ULP")
def aten_atanh(self: ir.Value) -> ir.Value:
    """atanh(Tensor self) -> Tensor"""

    def formula(x: Real) -> Real:
        size = abs(x)
        return _with_sign_of(x, 0.5 * stable_log1p(2 * (size / (1 - size)))).unless(size > 1, math.nan)

    return evaluate_if_float64(formula, self)


@kernel("aten::deg2rad", family="math", fixes="float64 uses a float32 constant", bound="eager's bits")
def aten_deg2rad(self: ir.Value) -> ir.Value:
    """deg2rad(Tensor self) -> Tensor"""
    return evaluate_if_float64(lambda x: x * (math.pi / 180), self)


@kernel("aten::rad2deg", family="math", fixes="float64 uses a float32 constant", bound="eager's bits")
def aten_rad2deg(self: ir.Value) -> ir.Value:
    """rad2deg(Tensor self) -> Tensor"""
    return evaluate_if_float64(lambda x: x * (180 / math.pi), self)
