"""Circular and hyperbolic functions, for targets that lack them in some type."""

import math

import onnx_ir as ir

from faithful_ops.onnx.graph import DOUBLE
from faithful_ops.onnx.terms import Term, evaluate
from faithful_ops.ops.elementwise.arctangent import arctangent2
from faithful_ops.ops.elementwise.exponentials import stable_log1p
from faithful_ops.ops.entries import is_float64, lacks, math_kernel

_NO_KERNEL = "in float64 it does not load"
_NOT_EVERYWHERE = "in float64 it does not load, and on a GPU it falls back to the CPU"
# sinc(x) in powers of x^2, from mpmath.chebyfit.
_SINC_TO_A_HALF = (1, -1.644933997480158, 0.8117335417460423, -0.190573675314282, 0.024999967743491752)


def _with_sign_of(x: Term, magnitude: Term) -> Term:
    """For an odd function whose slope at zero is 1."""
    return x.unless(abs(x) > 1e-9, magnitude * x.apply("Sign"))


def _halves_of_exp(x: Term) -> tuple[Term, Term, Term]:
    """exp(x) / 2 and exp(-x) / 2, but for a common factor that is 1 until exp is about to overflow."""
    most = 700.0 if x.dtype == DOUBLE else 86.0
    inner = x.apply("Clip", -most, most)
    power = inner.apply("Exp")
    return 0.5 * power, 0.5 / power, abs(x - inner).apply("Exp")


@math_kernel("sinh prims::sinh", fixes=_NOT_EVERYWHERE, bound="4 ULP", when=lacks("Sinh"))
def aten_sinh(self: ir.Value) -> ir.Value:
    """sinh(Tensor self) -> Tensor"""

    def formula(x: Term) -> Term:
        rising, falling, rest = _halves_of_exp(x)
        series = x * (x * x).polynomial([1 / math.factorial(2 * k + 1) for k in range(9 if x.dtype == DOUBLE else 6)])
        return series.unless(abs(x) > 1, (rising - falling) * rest)

    return evaluate(formula, self)


@math_kernel("cosh prims::cosh", fixes=_NOT_EVERYWHERE, bound="4 ULP", when=lacks("Cosh"))
def aten_cosh(self: ir.Value) -> ir.Value:
    """cosh(Tensor self) -> Tensor"""

    def formula(x: Term) -> Term:
        rising, falling, rest = _halves_of_exp(abs(x))
        return (rising + falling) * rest

    return evaluate(formula, self)


@math_kernel("hypot", fixes="it does not export", bound="4 ULP")
def aten_hypot(self: ir.Value, other: ir.Value) -> ir.Value:
    """hypot(Tensor self, Tensor other) -> Tensor"""

    def formula(a: Term, b: Term) -> Term:
        a, b, largest = abs(a), abs(b), float(a.limits.max)
        scale = a.apply("Max", b).apply("Clip", float(a.limits.tiny), largest)
        x, y = a / scale, b / scale
        # An infinite side wins over a NaN.
        return ((x * x + y * y).apply("Sqrt") * scale).unless((a > largest) | (b > largest), math.inf)

    return evaluate(formula, self, other)


@math_kernel(
    "sinc special_sinc",
    fixes="pi is a float32, and pi * x is rounded before its sine is taken",
    bound="4 ULP",
)
def aten_sinc(self: ir.Value) -> ir.Value:
    """sinc(Tensor self) -> Tensor"""

    def formula(x: Term) -> Term:
        # The function is even, and 1 to the last bit below this size.
        size = abs(x).apply("Max", 1e-9)
        # Both steps are exact: into [-1, 1] by the period, then into [-1/2, 1/2] by symmetry.
        turn = size - 2 * (size * 0.5).apply("Round")
        folded = 2 * turn.apply("Clip", -0.5, 0.5) - turn
        if x.dtype == DOUBLE:
            return ((folded * math.pi).apply("Sin") / math.pi / size).unless(abs(x) < 1e-9, 1)
        return folded * (folded * folded).polynomial(_SINC_TO_A_HALF) / size

    return evaluate(formula, self)


def _cosine_of_asin(x: Term) -> Term:
    return ((1 - x) * (1 + x)).apply("Sqrt")


@math_kernel("atan", fixes=_NO_KERNEL, bound="4 ULP", when=lacks("Atan"))
def aten_atan(self: ir.Value) -> ir.Value:
    """atan(Tensor self) -> Tensor"""
    return evaluate(lambda x: arctangent2(x, x.like(1)), self)


@math_kernel("asin", fixes=_NO_KERNEL, bound="4 ULP", when=lacks("Asin"))
def aten_asin(self: ir.Value) -> ir.Value:
    """asin(Tensor self) -> Tensor"""
    return evaluate(lambda x: arctangent2(x, _cosine_of_asin(x)), self)


@math_kernel("acos", fixes=_NO_KERNEL, bound="4 ULP", when=lacks("Acos"))
def aten_acos(self: ir.Value) -> ir.Value:
    """acos(Tensor self) -> Tensor"""
    return evaluate(lambda x: arctangent2(_cosine_of_asin(x), x), self)


def _log_of_twice_if_large(x: Term, otherwise: Term) -> Term:
    """What asinh and acosh come to, long before x * x overflows."""
    return otherwise.unless(x > 1e9, x.apply("Log") + math.log(2))


@math_kernel("asinh", fixes=_NO_KERNEL, bound="4 ULP", when=lacks("Asinh"))
def aten_asinh(self: ir.Value) -> ir.Value:
    """asinh(Tensor self) -> Tensor"""

    def formula(x: Term) -> Term:
        size, square = abs(x), x * x
        moderate = stable_log1p(size + square / (1 + (1 + square).apply("Sqrt")))
        return _with_sign_of(x, _log_of_twice_if_large(size, moderate))

    return evaluate(formula, self)


@math_kernel("acosh", fixes=_NO_KERNEL, bound="4 ULP", when=lacks("Acosh"))
def aten_acosh(self: ir.Value) -> ir.Value:
    """acosh(Tensor self) -> Tensor"""

    def formula(x: Term) -> Term:
        excess = x - 1
        moderate = stable_log1p(excess + (excess * (x + 1)).apply("Sqrt"))
        return _log_of_twice_if_large(x, moderate).unless(x < 1, math.nan)

    return evaluate(formula, self)


@math_kernel("atanh", fixes=_NO_KERNEL, bound="4 ULP", when=lacks("Atanh"))
def aten_atanh(self: ir.Value) -> ir.Value:
    """atanh(Tensor self) -> Tensor"""

    def formula(x: Term) -> Term:
        size = abs(x)
        return _with_sign_of(x, 0.5 * stable_log1p(2 * (size / (1 - size)))).unless(size > 1, math.nan)

    return evaluate(formula, self)


@math_kernel("deg2rad", fixes="float64 uses a float32 constant", bound="eager's bits", when=is_float64)
def aten_deg2rad(self: ir.Value) -> ir.Value:
    """deg2rad(Tensor self) -> Tensor"""
    return evaluate(lambda x: x * (math.pi / 180), self)


@math_kernel("rad2deg", fixes="float64 uses a float32 constant", bound="eager's bits", when=is_float64)
def aten_rad2deg(self: ir.Value) -> ir.Value:
    """rad2deg(Tensor self) -> Tensor"""
    return evaluate(lambda x: x * (180 / math.pi), self)
