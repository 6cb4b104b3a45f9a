"""The matrix exponential, by scaling and squaring."""

import math

import onnx_ir as ir

from faithful_ops.onnx.graph import DOUBLE, INT64
from faithful_ops.onnx.sizes import Size
from faithful_ops.onnx.terms import as_term
from faithful_ops.ops.linalg.arguments import Arguments, linalg_kernel, stored, widest
from faithful_ops.ops.linalg.construction import as_entry, identity, polar_form
from faithful_ops.ops.linalg.loops import State, until_done
from faithful_ops.ops.linalg.matrices import Matrices


def _taylor_series(x: Matrices, eye: Matrices, degree: int) -> Matrices:
    """By Paterson and Stockmeyer's rule: Horner's in x^4, whose coefficients are cubics in x."""
    square = x @ x
    powers, fourth = [eye, x, square, square @ x], square @ square
    total = fourth * (1 / math.factorial(degree))
    for first in range(degree - 4, -1, -4):
        for k in (3, 2, 1, 0):
            total = total + powers[k] * (1 / math.factorial(first + k))
        total = total @ fourth if first else total
    return total


@linalg_kernel("aten::linalg_matrix_exp", bound="4 n eps times the larger of 1 and the 1-norm", with_complex=True)
def aten_linalg_matrix_exp(self: ir.Value) -> ir.Value:
    """linalg_matrix_exp(Tensor self) -> Tensor"""
    given = Arguments()(self)
    if (n := given.rows) == 0:
        return self
    a = widest(given.load(entrywise=0))
    # Each squaring doubles the error, so the series is long enough for a norm of 2.
    norm = polar_form(a)[0].sum(0).max(1)
    halvings = (norm.apply("Max", 2).apply("Log") / math.log(2) - 1).apply("Ceil")
    halvings = a.lifted(0).unless(norm < math.inf, halvings)
    x = a * a.lifted(0.5).apply("Pow", halvings)
    power = _taylor_series(x, identity(a, n, n), 24 if given.dtype == DOUBLE else 16)

    def square(turn: Size, power: Matrices) -> tuple[None, State]:
        return None, [power.unless(halvings > as_entry(a.batch, turn).to(a.dtype), power @ power)]

    (power,) = until_done("square", as_term(halvings.re, a.dtype).largest(0).to(INT64).value, square, power)
    return stored(power.to(given.dtype), n, n)
