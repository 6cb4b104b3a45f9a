"""Bessel functions of orders 0 and 1, and Airy's function. Each has one formula near 0 and another far from it."""

import math

import onnx_ir as ir

from faithful_ops.onnx.context import context
from faithful_ops.onnx.terms import Term
from faithful_ops.ops.special.circular import sine_and_cosine
from faithful_ops.ops.special.coefficients import (
    AIRY_DECAY,
    AIRY_NEAR,
    AIRY_P,
    AIRY_Q,
    I0_FAR,
    I1_FAR,
    J0_NEAR,
    J1_NEAR,
    K0_FAR,
    K0_NEAR,
    K1_FAR,
    K1_NEAR,
    P0_FAR,
    P1_FAR,
    Q0_FAR,
    Q1_FAR,
    Y0_NEAR,
    Y1_NEAR,
)
from faithful_ops.ops.special.fits import precisely, special, tolerance

_OF_THE_WAVE = "8 ULP of the result or of the wave's height, whichever is larger"


def _order() -> int:
    """The digit in the op's name."""
    return int("1" in context().op.name())


def _series_of_i(order: int, x: Term, reach: float) -> Term:
    """Taylor's series for I, up to `reach`. All its terms are positive."""
    quarter = x * x / 4
    count = next(
        k for k in range(3, 99) if (reach / 2) ** (2 * k) / math.factorial(k) ** 2 < tolerance() * math.cosh(reach) / 9
    )
    # In a nested form, since the coefficients themselves would underflow in float32.
    total = quarter / (count * (count + order)) + 1
    for k in reversed(range(1, count)):
        total = total * quarter / (k * (k + order)) + 1
    return total * x / 2 if order else total


@special("i0 special_i0e special_i1 special_i1e special_modified_bessel_i0 special_modified_bessel_i1", bound="8 ULP")
def aten_bessel_i(self: ir.Value) -> ir.Value:
    """i0(Tensor self) -> Tensor"""
    order, is_scaled = _order(), context().op.name().endswith("e")
    fit = (I0_FAR, I1_FAR)[order]

    def formula(x: Term) -> Term:
        size = abs(x)
        near, far = _series_of_i(order, x, 1 / fit.high), fit(1 / size) / size.apply("Sqrt")
        if is_scaled:
            near = near * (-size).apply("Exp")
        else:
            # In two factors, since exp(x) overflows before the result does.
            growth = (size / 2).apply("Exp")
            far = far * growth * growth
        return near.unless(size > 1 / fit.high, far * x.apply("Sign") if order else far)

    return precisely(formula, self)


@special(" ".join(f"special_{scaled}modified_bessel_k{n}" for scaled in ("", "scaled_") for n in (0, 1)), bound="8 ULP")
def aten_bessel_k(self: ir.Value) -> ir.Value:
    """special_modified_bessel_k0(Tensor self) -> Tensor"""
    order, is_scaled = _order(), "scaled" in context().op.name()

    def formula(x: Term) -> Term:
        singular = (x.apply("Log") - math.log(2)) * _series_of_i(order, x, 1)
        near = K1_NEAR(x * x) / x + singular if order else K0_NEAR(x * x) - singular
        inverse_root = 1 / x.apply("Sqrt")
        far = (K0_FAR, K1_FAR)[order](inverse_root) * inverse_root
        near, far = (near * x.apply("Exp"), far) if is_scaled else (near, far * (-x).apply("Exp"))
        return near.unless(x > 1, far).unless(x.equals(0), math.inf)

    return precisely(formula, self)


def _waves(order: int, x: Term) -> tuple[Term, Term]:
    """J and Y from 4 up. The phase is shifted by sums of a sine and a cosine, since x - pi / 4 would be rounded."""
    inverse, (sine, cosine) = 1 / x, sine_and_cosine(x)
    p, q = (P0_FAR, P1_FAR)[order](inverse), (Q0_FAR, Q1_FAR)[order](inverse) * inverse
    re, im = (sine - cosine, -(sine + cosine)) if order else (sine + cosine, sine - cosine)
    height = 1 / math.sqrt(math.pi) / x.apply("Sqrt")
    return (p * re - q * im) * height, (p * im + q * re) * height


def _j_near_zero(order: int, x: Term) -> Term:
    return J1_NEAR(x * x) * x if order else J0_NEAR(x * x)


@special("special_bessel_j0 special_bessel_j1", bound=_OF_THE_WAVE)
def aten_bessel_j(self: ir.Value) -> ir.Value:
    """special_bessel_j0(Tensor self) -> Tensor"""
    order = _order()

    def formula(x: Term) -> Term:
        far = _waves(order, abs(x))[0]
        return _j_near_zero(order, x).unless(abs(x) > 4, far * x.apply("Sign") if order else far)

    return precisely(formula, self)


@special("special_bessel_y0 special_bessel_y1", bound=_OF_THE_WAVE)
def aten_bessel_y(self: ir.Value) -> ir.Value:
    """special_bessel_y0(Tensor self) -> Tensor"""
    order = _order()

    def formula(x: Term) -> Term:
        singular = 2 / math.pi * x.apply("Log") * _j_near_zero(order, x)
        near = singular + (Y1_NEAR(x * x) * x - 2 / math.pi / x if order else Y0_NEAR(x * x))
        return near.unless(x > 4, _waves(order, x)[1]).unless(x.equals(0), -math.inf)

    return precisely(formula, self)


@special("special_spherical_bessel_j0", bound=_OF_THE_WAVE)
def aten_spherical_bessel_j0(x: ir.Value) -> ir.Value:
    """special_spherical_bessel_j0(Tensor x) -> Tensor"""
    return precisely(
        lambda x: (sine_and_cosine(x)[0] / x).unless(abs(x) < 1e-9, 1).unless(abs(x) > float(x.limits.max), 0), x
    )


@special("special_airy_ai", bound="16 ULP of the result or of the wave's height, times |x|^1.5 if that is above 1")
def aten_airy_ai(x: ir.Value) -> ir.Value:
    """special_airy_ai(Tensor x) -> Tensor"""

    def formula(x: Term) -> Term:
        root = abs(x).apply("Sqrt")
        zeta, height = abs(x) * root / 1.5, 1 / root.apply("Sqrt")
        decay = AIRY_DECAY(height / root) * height * (-zeta).apply("Exp")
        sine, cosine = sine_and_cosine(zeta)
        wave = AIRY_P(1 / zeta) * (sine + cosine) - AIRY_Q(1 / zeta) * (sine - cosine)
        value = AIRY_NEAR(x).unless(x > 1, decay).unless(x < -3, wave * height / math.sqrt(math.tau))
        return value.unless(x > float(x.limits.max), math.nan)  # As in eager.

    return precisely(formula, x)
