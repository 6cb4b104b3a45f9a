"""Exponentials and logarithms, without cancellation near zero and without early overflow."""

import math

import onnx_ir as ir

from faithful_ops.onnx.context import target_suffers
from faithful_ops.onnx.graph import DOUBLE, FLOAT, INT32, has_float64
from faithful_ops.onnx.target import Fault
from faithful_ops.onnx.terms import Term, evaluate
from faithful_ops.ops.entries import math_kernel

_MISSES = "may miss its whole number, and float64 uses a float32 constant"


# (2 atanh(r) - 2 r) / r^3 in powers of r^2, for |r| up to a fifth and up to a third, from mpmath.chebyfit.
_TO_A_FIFTH = (0.6666671337904407, 0.39979017714642795, 0.29955604316057094)
_TO_A_THIRD = (0.6666664033669923, 0.4000756064491169, 0.282366198053017, 0.26851498022882475)
# (x / 2 * coth(x / 2) - 1) / x^2 in powers of x^2, for |x| up to a half, likewise.
_OF_COTH = (0.08333307658928088, -0.0013806666610142453)


def _spliced(near: Term, far: Term, low: float, high: float) -> Term:
    """A rising function: `near` while its value is between the bounds, and else `far`. It is quicker than a Where.

    `near` is of the clipped argument, so it stops at the bounds. It keeps the sign of its zero, and `far` its NaN.
    """
    return near - (far.apply("Clip", low, high) - far)


def _log1p_by_series(x: Term, fit: tuple[float, ...]) -> Term:
    """In float32, as 2 atanh(x / (2 + x)). It needs no Log, which a GPU gets wrong near 1."""
    ratio = x / (x + 2)
    square = ratio * ratio
    return x - ratio * (x - square * square.polynomial(fit))


def _log1p_by_log(x: Term, inner: Term) -> Term:
    """log(1 + x), plus the first-order effect of rounding the sum 1 + inner."""
    rounded = inner + 1
    return (rounded if inner is x else x + 1).apply("Log") + (inner - (rounded - 1)) / rounded


def _is_float32(x: Term) -> bool:
    return x.dtype == FLOAT or not has_float64()


def _has_no_good_log(x: Term) -> bool:
    return _is_float32(x) and target_suffers(Fault.LOG_NEAR_ONE_IS_INEXACT)


def stable_log1p(x: Term) -> Term:
    if _has_no_good_log(x):
        low, high = -0.328125, 0.5
        near = _log1p_by_series(x.apply("Clip", low, high), _TO_A_FIFTH)
        return _spliced(near, (x + 1).apply("Log"), math.log1p(low), math.log1p(high))
    # Outside these bounds the sum is exact or its rounding does not show, and the correction could be 0 / 0.
    return x.unless(abs(x) > 0, _log1p_by_log(x, x.apply("Clip", -0.5, 2.0**20)))


def stable_expm1(x: Term) -> Term:
    if x.dtype == DOUBLE:
        series = x * x.polynomial([1 / math.factorial(k + 1) for k in range(15)])
        return series.unless(abs(x) > 0.5, x.apply("Exp") - 1)
    inner = x.apply("Clip", -0.5, 0.5)
    near = inner / (((inner * inner).polynomial(_OF_COTH) * inner - 0.5) * inner + 1)
    return _spliced(near, x.apply("Exp"), math.exp(-0.5), math.exp(0.5))


def _softplus_of_negative(x: Term) -> Term:
    small = x.apply("Exp")
    # On a CPU the series is quicker than a Log too.
    return _log1p_by_series(small, _TO_A_THIRD) if _has_no_good_log(x) else _log1p_by_log(small, small)


def stable_softplus(x: Term) -> Term:
    """log(1 + exp(x))."""
    return x.apply("Relu") + _softplus_of_negative(-abs(x))


def _larger_and_gap(a: Term, b: Term) -> tuple[Term, Term]:
    """The gap is not positive. It is taken from a finite number, since equal infinities have no difference."""
    larger, most = a.apply("Max", b), float(a.limits.max)
    return larger, (a.apply("Min", b) - larger.apply("Clip", -most, most)).apply("Min", 0)


def stable_logaddexp(a: Term, b: Term) -> Term:
    larger, gap = _larger_and_gap(a, b)
    return larger + _softplus_of_negative(gap)


def _log_to_base(x: Term, base: int) -> Term:
    """The nearest whole power is taken out first, so that an exact power gives a whole number."""
    most = math.floor(1022 / math.log2(base))
    whole = (x.apply("Log") / math.log(base)).apply("Round").apply("Clip", -most, most)
    return whole + (x / x.like(base).apply("Pow", whole)).apply("Log") / math.log(base)


def _log_in_float32(x: Term, base: int) -> Term:
    """The nearest whole power is looked up, so that an exact power gives a whole number."""
    most, plain = math.floor(126 / math.log2(base)), x.apply("Log") / math.log(base)
    whole = Term.of(0, FLOAT).unless(abs(plain) < most + 0.5, plain.apply("Round"))
    powers = x.like([float(base) ** k for k in range(-most, most + 1)])
    return plain.unless(x.equals(powers.apply("Gather", (whole + most).to(INT32))), whole)


def _logarithm(x: ir.Value, base: int) -> ir.Value:
    if x.dtype == DOUBLE:
        return evaluate(lambda x: _log_to_base(x, base), x)
    if not has_float64():
        return evaluate(lambda x: _log_in_float32(x, base), x)
    return evaluate(lambda x: x.apply("Log") * (1 / math.log(base)), x, in_float64=True)


@math_kernel("log1p", fixes="log(1 + x) is 0 for a tiny x", bound="4 ULP")
def aten_log1p(self: ir.Value) -> ir.Value:
    """log1p(Tensor self) -> Tensor"""
    return evaluate(stable_log1p, self)


@math_kernel("expm1 special_expm1", fixes="exp(x) - 1 is 0 for a tiny x", bound="4 ULP")
def aten_expm1(self: ir.Value) -> ir.Value:
    """expm1(Tensor self) -> Tensor"""
    return evaluate(stable_expm1, self)


@math_kernel("log2", fixes=f"a power of 2 {_MISSES}", bound="4 ULP, and exact at powers of 2")
def aten_log2(self: ir.Value) -> ir.Value:
    """log2(Tensor self) -> Tensor"""
    return _logarithm(self, 2)


@math_kernel("log10", fixes=f"a power of 10 {_MISSES}", bound="4 ULP, and exact at powers of 10")
def aten_log10(self: ir.Value) -> ir.Value:
    """log10(Tensor self) -> Tensor"""
    return _logarithm(self, 10)


@math_kernel("log_sigmoid", fixes="it is -inf far below zero, and 0 far above", bound="4 ULP")
def aten_log_sigmoid(self: ir.Value) -> ir.Value:
    """log_sigmoid(Tensor self) -> Tensor"""
    return evaluate(lambda x: x.apply("Min", 0) - _softplus_of_negative(-abs(x)), self)


_OF_THE_TERMS = "4 ULP of the result or of (1 + d) base^-d, whichever is larger, where d is the operands' distance"


@math_kernel("logaddexp", fixes="the exponentials overflow and underflow", bound=_OF_THE_TERMS)
def aten_logaddexp(self: ir.Value, other: ir.Value) -> ir.Value:
    """logaddexp(Tensor self, Tensor other) -> Tensor"""
    return evaluate(stable_logaddexp, self, other)


@math_kernel("logaddexp2", fixes="the powers overflow and underflow", bound=_OF_THE_TERMS)
def aten_logaddexp2(self: ir.Value, other: ir.Value) -> ir.Value:
    """logaddexp2(Tensor self, Tensor other) -> Tensor"""

    def formula(a: Term, b: Term) -> Term:
        larger, gap = _larger_and_gap(a, b)
        if a.dtype == DOUBLE:
            return larger + stable_log1p(a.like(2).apply("Pow", gap)) / math.log(2)
        return larger + _softplus_of_negative(gap * math.log(2)) * (1 / math.log(2))

    return evaluate(formula, self, other)


def _between_crossed_bounds(x: Term, low: Term) -> Term:
    return x.unless(x > 1 - low, 1 - low).unless(x < low, low)


@math_kernel("logit", fixes="it cancels near 0.5, and `eps` turns NaN into a number", bound="4 ULP")
def aten_logit(self: ir.Value, eps: float | None = None) -> ir.Value:
    """logit(Tensor self, float? eps=None) -> Tensor"""

    def formula(x: Term) -> Term:
        if eps is not None and eps >= 0:
            low = x.like(eps)
            x = x.apply("Min", 1 - low).apply("Max", low) if eps <= 0.5 else _between_crossed_bounds(x, low)
        if x.dtype == FLOAT:
            # Near a half it is 2 atanh(2 x - 1).
            half = x.apply("Clip", 0.375, 0.625) - 0.5
            fit = [4, *(c * 2 ** (2 * k + 3) for k, c in enumerate(_TO_A_THIRD))]
            far, edge = (x / (1 - x)).apply("Log"), math.log(5 / 3)
            return _spliced(half * (half * half).polynomial(fit), far, -edge, edge)
        return (x / (1 - x)).apply("Log").unless(abs(x - 0.5) < 0.25, stable_log1p((2 * x - 1) / (1 - x)))

    return evaluate(formula, self)


@math_kernel("xlogy.Tensor xlogy.Scalar_Self xlogy.Scalar_Other", fixes="xlogy(0, NaN) is 0", bound="4 ULP")
def aten_xlogy(self: ir.Value | float, other: ir.Value | float) -> ir.Value:
    """xlogy.Tensor(Tensor self, Tensor other) -> Tensor"""

    def formula(x: Term, y: Term) -> Term:
        return (x * y.apply("Log")).unless(x.equals(0) & y.equals(y), 0)

    return evaluate(formula, self, other, in_float64=True)
