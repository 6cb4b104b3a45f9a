"""A float's exponent, and its neighbours. ONNX cannot read a float's bits, so both come from a logarithm."""

import math

import onnx_ir as ir
import torch

from faithful_ops.onnx.graph import INT32, INT64, TORCH_TYPES, cast, dtype_of, eager_type, opmath
from faithful_ops.onnx.terms import Term, evaluate
from faithful_ops.ops.entries import missing_kernel


def _split(x: Term) -> tuple[Term, Term]:
    """The largest power of 2 that is not above |x|, and its exponent. For 0, infinity and NaN they are those of 1."""
    lowest, highest = x.limits.minexp - x.limits.nmant, x.limits.maxexp - 1
    powers = x.like([2.0**k for k in range(lowest, highest + 1)])

    def power(exponent: Term) -> Term:
        return powers.apply("Gather", (exponent - lowest).to(INT64))

    size = x.like(1).unless(x.is_regular(), abs(x))
    # The nearest exponent is right or one too large, however the logarithm is rounded.
    nearest = (size.apply("Log") / math.log(2)).apply("Round").apply("Clip", lowest, highest)
    exponent = nearest - (power(nearest) > size).to(x.dtype)
    return power(exponent), exponent


@missing_kernel("frexp.Tensor", bound="exact")
def aten_frexp(self: ir.Value) -> tuple[ir.Value, ir.Value]:
    """frexp.Tensor(Tensor self) -> (Tensor mantissa, Tensor exponent)"""
    x = Term.of(self, opmath(dtype_of(self)))
    power, exponent = _split(x)
    exponent = x.like(0).unless(x.is_regular(), exponent + 1)
    return (x / power / 2).to(dtype_of(self)).value, cast(exponent.value, INT32)


@missing_kernel("nextafter", bound="exact")
def aten_nextafter(self: ir.Value, other: ir.Value) -> ir.Value:
    """nextafter(Tensor self, Tensor other) -> Tensor"""
    limits = torch.finfo(TORCH_TYPES[eager_type() or dtype_of(self)])

    def formula(x: Term, goal: Term) -> Term:
        outward = ((x > 0) & (goal > x)) | ((x < 0) & (goal < x))
        power = _split(x)[0]
        # Below a power of 2 the numbers lie twice as close, until they are subnormal.
        power = (power / 2).unless(outward | (abs(x) > power), power).unless(x.equals(0), 0)
        gap = power.apply("Max", limits.tiny) * limits.eps
        size = abs(x) + gap * (2 * (outward | x.equals(0)).to(x.dtype) - 1)
        moved = size.unless(abs(x) > limits.max, limits.max) * x.unless(x.equals(0), goal).apply("Sign")
        # A product, since a choice between the two could lose the sign of a zero.
        result = moved.unless(x.equals(goal), 1) * goal.unless((x < goal) | (x > goal), 1)
        return result.unless(x.apply("IsNaN"), math.nan)

    return evaluate(formula, self, other)
