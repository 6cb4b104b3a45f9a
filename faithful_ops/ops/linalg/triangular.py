"""Triangular systems, by substitution."""

import onnx_ir as ir

from faithful_ops.onnx.sizes import Size
from faithful_ops.ops.linalg.arguments import Arguments, acting_on, linalg_kernel, stored
from faithful_ops.ops.linalg.construction import any_true, identity, joined, triangle
from faithful_ops.ops.linalg.loops import PANEL, State, if_needed, in_panels, in_steps, is_one_panel, next_and_rest
from faithful_ops.ops.linalg.matrices import Matrices

TRIANGLE_ORDER = 6
"""With no pivoting there are fewer nodes for each entry, so larger matrices can be taken entry by entry."""
_NEWTON_STEPS = (PANEL - 1).bit_length() - 1


def _substitute_rows(t: Matrices, b: Matrices, order: Size, upper: bool, unit: bool) -> Matrices:
    one, rest = next_and_rest(1, forwards=not upper)

    def step(_: Size, t: Matrices, b: Matrices, done: Matrices) -> State:
        x = b[one] if unit else b[one] / t[one, one]
        return t[rest, rest], b[rest] - t[rest, one] * x, joined(0, x, done) if upper else joined(0, done, x)

    b = b.as_complex_as(t)
    return in_steps("substitute", order, step, t, b, b.blank())[-1]


def substitute_panel(t: Matrices, b: Matrices, order: Size, upper: bool, unit: bool = False) -> Matrices:
    """`substitute` for at most PANEL rows, by a few matrix products in place of a step for each row.

    A product with t's inverse is not backward stable by itself. So it is refined once, and kept only if
    each entry's residual is as small as substitution's would be. If not, the rows are substituted after all.
    """
    eye = identity(t, order, order)
    t = triangle(t, order, order, upper, strict=unit)
    t = t + eye if unit else t
    # The inverse's first two diagonals. Each of Newton's steps doubles the number that are right.
    twice, diagonal = eye * 2, t.diagonal(order, order)
    inverse = twice - t if unit else (twice - t / diagonal) / diagonal.T
    for _ in range(_NEWTON_STEPS):
        inverse = inverse @ (twice - t @ inverse)
    x = inverse @ b
    x = x + inverse @ (b - t @ x)
    excess = (b - t @ x).larger_part() - (t.magnitude() * (8 * t.eps)) @ x.magnitude()
    is_poor = any_true(~(excess.magnitude() + excess).sum(0, 1).is_zero())
    return if_needed("redo", is_poor, lambda: [_substitute_rows(t, b, order, upper, unit)], x)[0]


def substitute(t: Matrices, b: Matrices, order: Size, upper: bool, unit: bool = False) -> Matrices:
    """x with t @ x = b. Only one triangle of t is read, and with `unit` the diagonal counts as ones."""
    if is_one_panel(order):
        return _substitute_rows(t, b, order, upper, unit)
    some, rest = next_and_rest(PANEL, forwards=not upper)

    def step(_: Size, t: Matrices, b: Matrices, done: Matrices) -> State:
        corner = t[some, some]
        x = substitute_panel(corner, b[some], corner.size(0), upper, unit)
        return t[rest, rest], b[rest] - t[rest, some] @ x, joined(0, x, done) if upper else joined(0, done, x)

    b = b.as_complex_as(t)
    return in_panels("triangle", order, step, t, b, b.blank())[-1]


@linalg_kernel("aten::linalg_solve_triangular")
def aten_linalg_solve_triangular(
    self: ir.Value, B: ir.Value, upper: bool, left: bool = True, unitriangular: bool = False
) -> ir.Value:
    """linalg_solve_triangular(Tensor self, Tensor B, *, bool upper, bool left=True, bool unitriangular=False)"""
    read = Arguments()
    a, b = read(self), read(B)
    t = a.load(entrywise=TRIANGLE_ORDER)
    t = t if left else t.T
    x = acting_on(lambda t, b: substitute(t, b, a.rows, upper == left, unitriangular), [t], b, left)
    return stored(x, b.rows, b.columns)


@linalg_kernel("aten::triangular_solve")
def aten_triangular_solve(
    self: ir.Value, A: ir.Value, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> tuple[ir.Value, ir.Value]:
    """triangular_solve(Tensor self, Tensor A, bool upper=True, bool transpose=False, bool unitriangular=False)"""
    read = Arguments()
    a, b = read(A), read(self)
    t = a.load(entrywise=TRIANGLE_ORDER)
    t = t.T if transpose else t
    x = acting_on(lambda t, b: substitute(t, b, a.rows, upper != transpose, unitriangular), [t], b)
    return stored(x, b.rows, b.columns), stored(a.load(x.batch), a.rows, a.rows)
