"""The logarithm of the gamma function, its derivatives, and Hurwitz's zeta function."""

import math

import onnx_ir as ir
from numpy.polynomial import Polynomial

from faithful_ops.onnx.context import RefusedError
from faithful_ops.onnx.graph import const, op
from faithful_ops.onnx.terms import Term, as_term
from faithful_ops.ops.special.circular import half_turns
from faithful_ops.ops.special.coefficients import (
    DIGAMMA_FAR,
    DIGAMMA_NEAR,
    DIGAMMA_ROOT,
    EULER_MACLAURIN,
    LGAMMA_FAR,
    LGAMMA_NEAR,
)
from faithful_ops.ops.special.fits import precisely, special, tolerance

_REFLECTED = "below 0, where it can cancel, of the larger term of the reflection formula"


def _is_pole(x: Term) -> Term:
    return (x < 0) & x.equals(x.apply("Floor"))


def stirling_rest(x: Term) -> Term:
    """lgamma(x) - (x - 1/2) log(x) + x - log(2 pi) / 2, from 3 up."""
    inverse = 1 / x
    return LGAMMA_FAR(inverse * inverse) * inverse


def lgamma_of_next(x: Term) -> Term:
    """lgamma(x + 1) for x from 0 to 2. Its zeros are factors, so it keeps its digits near them."""
    return LGAMMA_NEAR(x + 1) * x * (x - 1)


def _lgamma_of_positive(x: Term) -> Term:
    log, is_small = x.apply("Log"), x < 1
    near = lgamma_of_next((x - 1).unless(is_small, x)) - log.apply("Min", 0)
    return near.unless(x > 3, (x - 0.5) * (log - 1) + (stirling_rest(x) + (math.log(math.tau) - 1) / 2))


@special("lgamma", bound=f"8 ULP; {_REFLECTED}")
def aten_lgamma(self: ir.Value) -> ir.Value:
    """lgamma(Tensor self) -> Tensor"""

    def formula(x: Term) -> Term:
        mirrored = _lgamma_of_positive(abs(x))
        reflected = -abs(half_turns(x)[0] * x / math.pi).apply("Log") - mirrored
        # Close to 0 the two sides agree, and the product above would underflow.
        return mirrored.unless(x < -1e-17, reflected).unless(_is_pole(x) | (x > float(x.limits.max)), math.inf)

    return precisely(formula, self)


def _digamma(x: Term) -> Term:
    y = x.unless(x < 0, 1 - x)
    shift, inverse, (root, root_rest) = (y < 1).to(y.dtype), 1 / y, DIGAMMA_ROOT
    near = DIGAMMA_NEAR(y + shift) * (y + (shift - root) - root_rest) - shift * inverse
    value = near.unless(y > 3, y.apply("Log") - DIGAMMA_FAR(inverse) * inverse)
    sine, cosine = half_turns(x)
    return value.unless(x < 0, value - math.pi * cosine / sine).unless(_is_pole(x), math.nan)


@special("digamma", bound=f"8 ULP; {_REFLECTED}")
def aten_digamma(self: ir.Value) -> ir.Value:
    """digamma(Tensor self) -> Tensor"""
    return precisely(_digamma, self)


def _zeta_of_positive(s: Term, q: Term) -> Term:
    """The first terms of the sum of (q + k)^-s, and Euler and Maclaurin's formula for the others."""
    direct, corrections = (9, 12) if tolerance() < 2**-40 else (5, 6)
    start, minus_s = q + direct, -s
    # For a larger s the corrections would overflow, and the tail that they correct is too small to matter.
    bounded, square = s.apply("Min", 8 * start), start * start
    series = q.like(EULER_MACLAURIN[corrections - 1])
    for k in reversed(range(1, corrections)):
        growth = (bounded + (2 * k - 1)) * (bounded + 2 * k) / square
        series = series * growth + EULER_MACLAURIN[k - 1]
    total = start.apply("Pow", 1 - s) * (1 / (s - 1) + (0.5 + series * bounded / start) / start)
    for k in reversed(range(direct)):
        total = total + (q + k if k else q).apply("Pow", minus_s)
    return total


_MOST_DERIVATIVES = 100


@special("polygamma", bound=f"4 (n + 2) ULP, since a cotangent is raised to the power n + 1; {_REFLECTED}")
def aten_polygamma(n: int, self: ir.Value) -> ir.Value:
    """polygamma(int n, Tensor self) -> Tensor"""

    def formula(x: Term) -> Term:
        # The nth derivative of cot is a polynomial in cot.
        derivative = Polynomial([0.0, math.pi])
        for _ in range(min(n, _MOST_DERIVATIVES)):
            derivative = derivative.deriv() * Polynomial([-math.pi, 0, -math.pi])
        factors = derivative.coef[(n + 1) % 2 :: 2].astype(float).tolist()
        if n > _MOST_DERIVATIVES or max(map(abs, factors)) > float(x.limits.max):
            raise RefusedError(f"n is {n}, and the factors of its formula overflow", "use torch.special.zeta")
        sine, cosine = half_turns(x)
        cotangent = cosine / sine
        poles = (cotangent * cotangent).polynomial(factors)
        value = _zeta_of_positive(Term.of(n + 1, x.dtype), x.unless(x < 0, 1 - x)) * float(math.factorial(n))
        reflected = -value - (poles if n % 2 else poles * cotangent)
        # As in eager, a pole has zeta's sign from either side, and one of the two infinities gives NaN.
        sign, is_pole = (-1) ** (n + 1), _is_pole(x) | x.equals(0)
        value = (value * sign).unless(x < 0, reflected).unless(is_pole, sign * math.inf)
        return value.unless(x.equals(-math.inf if n == 1 else math.inf), math.nan)

    return precisely(formula if n else _digamma, self)


@special("special_zeta special_zeta.other_scalar special_zeta.self_scalar", bound=f"(8 + s) ULP; {_REFLECTED}")
def aten_special_zeta(self: ir.Value | float, other: ir.Value | float) -> ir.Value:
    """special_zeta(Tensor self, Tensor other) -> Tensor"""

    def formula(s: Term, q: Term) -> Term:
        # The terms below 0 are, up to their sign, the difference of two more sums. The three share their nodes.
        above = q - q.apply("Floor").apply("Min", 0)
        starts = (above, q.apply("Ceil") - q, 1 - q)
        shape = op.Shape((s + q).value)
        stacked = op.Concat(*(op.Unsqueeze(op.Expand(abs(x).value, shape), [0]) for x in starts), axis=0)
        sums = _zeta_of_positive(s, as_term(stacked, q.dtype))
        value, first, last = (sums.along("Gather", const(k)) for k in range(3))
        sign = 1 - 2 * (s - 2 * (s / 2).apply("Floor"))
        below = (value + sign * (first - last)).unless(s > s.apply("Floor"), math.nan)
        value = value.unless(q < 0, below).unless(_is_pole(q) | q.equals(0), math.inf)
        return value.unless((s < 1) | q.equals(math.inf), math.nan).unless(s.equals(1), math.inf)

    return precisely(formula, self, other)
