"""erf, erfc and erfcx. All work in float64: a float32 result needs only a shorter polynomial."""

import math

import onnx_ir as ir

from faithful_ops.onnx.graph import DOUBLE, FLOAT
from faithful_ops.onnx.terms import Term, evaluate
from faithful_ops.ops.entries import lacks, math_kernel

# (1 + 2x) erfcx(x) - 1 in powers of (x - 4) / (x + 4), from mpmath.chebyfit.
# fmt: off
_FROM_ZERO_TO_4E_9 = (
    0.2329951186255525, -0.13962108431457343, 0.015379683653270457, 0.06809613205416176, -0.10103995084812757,
    0.09374044379277174, -0.06632325953594628, 0.037139916895707926, -0.016222274556440326, 0.005082809154341805,
    -0.0007163394718890914, -0.0002486322974476492, 0.00011660799658166694,
)
_FROM_A_HALF_TO_4E_18 = (
    0.2329951186255525, -0.1396211168405625, 0.01537965210262149, 0.06809705425468951, -0.10103906603641383,
    0.0937328349984903, -0.06633036580952523, 0.0371675155345407, -0.01619773409200716, 0.005031970012230075,
    -0.000757773033187412, -0.00019925693646602577, 0.00015062048007268285, -2.4398126926219842e-05,
    -1.1218420266513659e-05, 5.7065508106405075e-06, 2.867911391673702e-07, -8.193952094668847e-07,
    8.313287964759644e-08, 1.0293058484573893e-07, -2.375708390014323e-08, -9.347150015015463e-09,
    3.578785272009893e-09, -1.0208600570932139e-10,
)
# fmt: on


def _erf_near_zero(x: Term) -> Term:
    """Taylor's series, for |x| up to a half."""
    terms = [2 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(13)]
    return x * (x * x).polynomial(terms)


def _exact_square(x: Term) -> tuple[Term, Term]:
    """x * x and the error of its rounding, which exp would magnify up to 700 times. Past 30, exp is 0 or infinite."""
    x = abs(x).apply("Min", 30)
    high, square = x.to(FLOAT).to(DOUBLE), x * x
    return square, (high * high - square) + (x - high) * (x + high)


def _erfcx_of_positive(x: Term, fit: tuple[float, ...], shrink: Term | None = None) -> Term:
    """With `shrink`, times 1 - shrink, at the cost of no further rounding."""
    bounded = x.apply("Min", 1e18)
    half = ((bounded - 4) / (bounded + 4)).polynomial(fit) * 0.5
    return (0.5 + (half if shrink is None else half - shrink * (0.5 + half))) / (x + 0.5)


def _erfc_tail(x: Term) -> Term:
    """erfc(|x|), from a half up."""
    square, error = _exact_square(x)
    return (-square).apply("Exp") * _erfcx_of_positive(abs(x), _FROM_A_HALF_TO_4E_18, error)


def stable_erfc(x: Term) -> Term:
    if x.dtype == DOUBLE:
        tail = _erfc_tail(x)
        return tail.unless(x < 0, 2 - tail).unless(abs(x) < 0.5, 1 - _erf_near_zero(x))
    size = abs(x).to(DOUBLE)
    tail = ((-(size * size)).apply("Exp") * _erfcx_of_positive(size, _FROM_ZERO_TO_4E_9)).to(FLOAT)
    return tail.unless(x < 0, 2 - tail)


@math_kernel("erf special_erf", fixes="in float64 it does not load", bound="4 ULP", when=lacks("Erf"))
def aten_erf(self: ir.Value) -> ir.Value:
    """erf(Tensor self) -> Tensor"""
    return evaluate(lambda x: _erf_near_zero(x).unless(abs(x) > 0.5, (1 - _erfc_tail(x)) * x.apply("Sign")), self)


@math_kernel("erfc special_erfc", fixes="1 - erf(x) is 0 from x = 4 on", bound="4 ULP")
def aten_erfc(self: ir.Value) -> ir.Value:
    """erfc(Tensor self) -> Tensor"""
    return evaluate(stable_erfc, self)


@math_kernel("special_erfcx", fixes="it is 0 from x = 4 on, and NaN from 10", bound="4 ULP")
def aten_special_erfcx(self: ir.Value) -> ir.Value:
    """special_erfcx(Tensor self) -> Tensor"""

    def formula(x: Term) -> Term:
        square, error = _exact_square(x)
        growth, tail = square.apply("Exp"), _erfcx_of_positive(abs(x), _FROM_A_HALF_TO_4E_18)
        mirrored = tail.unless(x < 0, growth * (2 + 2 * error) - tail)
        return mirrored.unless(abs(x) < 0.5, growth - growth * _erf_near_zero(x))

    return evaluate(formula, self, in_float64=True)
