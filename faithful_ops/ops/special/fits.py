"""Polynomial fits, and the precision in which the special functions are evaluated."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from faithful_ops.onnx.graph import DOUBLE, eager_type, has_float64
from faithful_ops.onnx.terms import Term, evaluate
from faithful_ops.ops.entries import missing_kernel
from faithful_ops.registry import Function


def special(ops: str, bound: str) -> Callable[[Function], Function]:
    """Enter a kernel for these ATen overloads. `bound` is for float64 results; see docs/accuracy.md."""
    return missing_kernel(ops, bound=f"1 ULP in float32; in float64, {bound}")


def precisely(formula: Callable[..., Term], *operands: ir.Value | float) -> ir.Value:
    return evaluate(formula, *operands, in_float64=has_float64())


def tolerance() -> float:
    """The share of a result that a series may leave out."""
    return 2.0**-57 if eager_type() in (DOUBLE, None) else 2.0**-31


@dataclass(frozen=True)
class Fit:
    """A Chebyshev series on a range. Cutting it short gives nearly the best polynomial of a lower degree."""

    low: float
    high: float
    terms: tuple[float, ...]

    def __call__(self, x: Term) -> Term:
        sizes = np.abs(self.terms)
        count = np.flatnonzero(sizes > tolerance() * sizes.max())[-1] + 1
        radius = (self.high - self.low) / 2
        # Horner's rule takes fewer nodes than Clenshaw's, and the terms fall fast enough for it.
        powers = np.polynomial.chebyshev.cheb2poly(self.terms[:count]).tolist()
        return ((x - (self.low + radius)) / radius).polynomial(powers)
