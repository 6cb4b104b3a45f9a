"""erf, erfc and erfcx. They work in float64, but for the float32 erfc, which starts from a table."""

import math

import onnx_ir as ir

from faithful_ops.onnx.graph import DOUBLE, FLOAT, INT32, eager_type, has_float64
from faithful_ops.onnx.terms import Term, evaluate
from faithful_ops.ops.entries import lacks, math_kernel

# (1 + 2x) erfcx(x) - 1 in powers of (x - 4) / (x + 4), from mpmath.chebyfit.
# fmt: off
_FROM_A_HALF_TO_4E_18 = (
    0.2329951186255525, -0.1396211168405625, 0.01537965210262149, 0.06809705425468951, -0.10103906603641383,
    0.0937328349984903, -0.06633036580952523, 0.0371675155345407, -0.01619773409200716, 0.005031970012230075,
    -0.000757773033187412, -0.00019925693646602577, 0.00015062048007268285, -2.4398126926219842e-05,
    -1.1218420266513659e-05, 5.7065508106405075e-06, 2.867911391673702e-07, -8.193952094668847e-07,
    8.313287964759644e-08, 1.0293058484573893e-07, -2.375708390014323e-08, -9.347150015015463e-09,
    3.578785272009893e-09, -1.0208600570932139e-10,
)
# (x + 1/2) erfcx(x) in powers of (x - 3) / (x + 3), likewise. It is within 7e-9, which is enough for float32.
_FROM_ZERO_ON = (
    0.6265040281757248, -0.06781055002919902, -0.023781078073177038, 0.0648223604576942, -0.059637640684405045,
    0.03415659835978186, -0.011881779851086044, 0.0012533893359299166, 0.0009375301229339865,
    -0.00036704102519667116, -4.62688456320728e-05, 4.003727487388124e-05,
)
# fmt: on
_STEPS, _FIRST, _LAST = 1024, -4.0, 10.125
"""The table has so many steps to a unit. Beyond its ends, a float32 erfc is 2 and 0."""


def _erf_near_zero(x: Term) -> Term:
    """Taylor's series, for |x| up to a half."""
    terms = [2 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(13)]
    return x * (x * x).polynomial(terms)


def _exact_square(x: Term) -> tuple[Term, Term]:
    """x * x and the error of its rounding, which exp would magnify up to 700 times. Past 30, exp is 0 or infinite."""
    x = abs(x).apply("Min", 30)
    high, square = x.to(FLOAT).to(DOUBLE), x * x
    return square, (high * high - square) + (x - high) * (x + high)


def _erfcx_of_positive(x: Term, shrink: Term | None = None) -> Term:
    """With `shrink`, times 1 - shrink, at the cost of no further rounding."""
    bounded = x.apply("Min", 1e18)
    half = ((bounded - 4) / (bounded + 4)).polynomial(_FROM_A_HALF_TO_4E_18) * 0.5
    return (0.5 + (half if shrink is None else half - shrink * (0.5 + half))) / (x + 0.5)


def _erfc_tail(x: Term) -> Term:
    """erfc(|x|), from a half up."""
    square, error = _exact_square(x)
    return (-square).apply("Exp") * _erfcx_of_positive(abs(x), error)


def _erfc_by_table(x: Term) -> Term:
    """The value at the nearest step, less the integral from there to x by the midpoint rule."""
    first, last = int(_FIRST * _STEPS), int(_LAST * _STEPS)
    table = x.like([math.erfc(k / _STEPS) for k in range(first, last + 1)])
    # Unlike Clip, these keep a NaN on every runtime.
    place = x.apply("Max", _FIRST).apply("Min", _LAST) * _STEPS
    nearest = place.apply("Round")
    # A NaN may become any integer. Not every runtime has a Clip for this type.
    index = (nearest - first).to(INT32).apply("Max", 0).apply("Min", last - first)
    # GatherElements takes single items twenty times as fast as Gather.
    start = table.apply("GatherElements", index.along("Reshape", [-1]))
    twice_middle = place + nearest
    height = (twice_middle * twice_middle * (-0.25 / _STEPS**2)).apply("Exp")
    width = (place - nearest) * (2 / math.sqrt(math.pi) / _STEPS)
    return start.apply("Reshape", x.apply("Shape"), allowzero=1) - height * width


def stable_erfc(x: Term) -> Term:
    if x.dtype != DOUBLE:
        return _erfc_by_table(x)
    tail = _erfc_tail(x)
    return tail.unless(x < 0, 2 - tail).unless(abs(x) < 0.5, 1 - _erf_near_zero(x))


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
        growth, tail = square.apply("Exp"), _erfcx_of_positive(abs(x))
        mirrored = tail.unless(x < 0, growth * (2 + 2 * error) - tail)
        return mirrored.unless(abs(x) < 0.5, growth - growth * _erf_near_zero(x))

    def of_float32(x: Term) -> Term:
        size, negative = abs(x), x.apply("Min", 0)
        tail = (1 - 6 / (size + 3)).polynomial(_FROM_ZERO_ON) / (size + 0.5)
        return tail + ((negative * negative).apply("Exp") - tail) * ((x < 0).to(DOUBLE) * 2)

    return evaluate(of_float32 if eager_type() == FLOAT and has_float64() else formula, self, in_float64=True)
