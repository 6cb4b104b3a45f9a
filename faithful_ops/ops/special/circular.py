"""Sines and cosines that keep their digits near their zeros, which a runtime's float64 Sin need not."""

import math

import onnx_ir as ir

from faithful_ops.onnx.graph import DOUBLE
from faithful_ops.onnx.terms import Term, evaluate
from faithful_ops.ops.entries import lacks, missing_kernel
from faithful_ops.ops.special.coefficients import HALF_PI

_MOST_QUARTERS = 2.0**30
"""Up to this many quarter turns, their product with each 23-bit piece of pi / 2 is exact."""


def sine_and_cosine(x: Term) -> tuple[Term, Term]:
    if x.dtype != DOUBLE:
        return x.apply("Sin"), x.apply("Cos")
    quarters, rest = (x * (2 / math.pi)).apply("Round"), x
    for piece in HALF_PI:
        rest = rest - quarters * piece
    sine = rest.apply("Sin")
    cosine = (1 - sine * sine).apply("Sqrt")
    # A turn by -2 to 2 quarters has a sine and a cosine of -1, 0 or 1, so these sums are exact.
    turn = quarters - 4 * (quarters / 4).apply("Round")
    across, along = turn * (2 - abs(turn)), 1 - abs(turn)
    is_far, half = abs(quarters) > _MOST_QUARTERS, (x / 2).apply("Sin")
    return (
        (sine * along + cosine * across).unless(is_far, x.apply("Sin")),
        (cosine * along - sine * across).unless(is_far, 1 - 2 * half * half),
    )


def half_turns(x: Term) -> tuple[Term, Term]:
    """sin(pi x) and cos(pi x), up to one sign for both. The reduction is exact."""
    rest = x - x.apply("Round")
    return (rest * math.pi).apply("Sin"), ((0.5 - abs(rest)) * math.pi).apply("Sin")


@missing_kernel(
    "tan",
    fixes="in float64 it does not load",
    bound="8 ULP below 1e9; beyond, the sine and the cosine are each within 1e-15",
    when=lacks("Tan"),
)
def aten_tan(self: ir.Value) -> ir.Value:
    """tan(Tensor self) -> Tensor"""

    def formula(x: Term) -> Term:
        sine, cosine = sine_and_cosine(x)
        return x.unless(abs(x) > 1e-9, sine / cosine)

    return evaluate(formula, self)
