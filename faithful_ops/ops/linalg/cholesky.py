"""The Cholesky factor, and what is computed from one."""

import functools

import onnx_ir as ir

from faithful_ops.onnx.sizes import Size, times
from faithful_ops.ops.linalg.arguments import Arguments, acting_on, checked, linalg_kernel, stored
from faithful_ops.ops.linalg.construction import filled, first_true, identity, joined, triangle
from faithful_ops.ops.linalg.loops import PANEL, State, in_panels, is_one_panel, row_by_row
from faithful_ops.ops.linalg.matrices import Matrices
from faithful_ops.ops.linalg.triangular import TRIANGLE_ORDER, substitute


def _root_rows(a: Matrices, count: Size, columns: Size) -> Matrices:
    """The first `count` rows of U, from those of the matrix. What lies below the diagonal never reaches them."""

    def step(turn: Size, a: Matrices) -> tuple[State, State]:
        row = a.row(turn)
        root = row.real.column(turn).sqrt()
        row = row / root
        return [a - row[:, :count].H * row], (root, row)

    _, (roots, rows) = row_by_row("root", count, step, [a], [(a.real, 1), (a, columns)])
    return triangle(rows, count, columns, upper=True, strict=True) + identity(a, count, columns) * roots


def _upper_root(a: Matrices, size: Size) -> Matrices:
    """The upper triangular U with U.H @ U = a."""
    if is_one_panel(size):
        return _root_rows(a, size, size)

    def step(turn: Size, a: Matrices, done: Matrices) -> State:
        top = a[:PANEL]
        rows = _root_rows(top, count := top.size(0), top.size(1))
        right, zeros = rows[:, PANEL:], filled(a, 0, count, times(turn, PANEL))
        return a[PANEL:, PANEL:] - right.H @ right, joined(0, done, joined(1, zeros, rows))

    return in_panels("cholesky", size, step, a, a.blank())[1]


@linalg_kernel("aten::linalg_cholesky_ex")
def aten_linalg_cholesky_ex(
    self: ir.Value, upper: bool = False, check_errors: bool = False
) -> tuple[ir.Value, ir.Value]:
    """linalg_cholesky_ex(Tensor self, *, bool upper=False, bool check_errors=False) -> (Tensor L, Tensor info)"""
    a = Arguments()(self)
    matrices = a.load(entrywise=TRIANGLE_ORDER)
    root = _upper_root(matrices if upper else matrices.T, n := a.rows)
    fails = ~(root.real.diagonal(n, n) > 0)
    root = checked(root, fails, "linalg.cholesky: the matrix is not positive-definite") if check_errors else root
    return stored(root if upper else root.T, n, n), stored(first_true(fails))


@linalg_kernel("aten::cholesky")
def aten_cholesky(self: ir.Value, upper: bool = False) -> ir.Value:
    """cholesky(Tensor self, bool upper=False) -> Tensor"""
    return aten_linalg_cholesky_ex(self, upper, check_errors=True)[0]


def _solve_with_root(root: Matrices, b: Matrices, size: Size, upper: bool) -> Matrices:
    first, second = (root.H, root) if upper else (root, root.H)
    return substitute(second, substitute(first, b, size, upper=False), size, upper=True)


@linalg_kernel("aten::cholesky_solve")
def aten_cholesky_solve(self: ir.Value, input2: ir.Value, upper: bool = False) -> ir.Value:
    """cholesky_solve(Tensor self, Tensor input2, bool upper=False) -> Tensor"""
    read = Arguments()
    a, b = read(input2), read(self)
    x = acting_on(functools.partial(_solve_with_root, size=a.rows, upper=upper), [a.load(entrywise=TRIANGLE_ORDER)], b)
    return stored(x, b.rows, b.columns)


@linalg_kernel("aten::cholesky_inverse")
def aten_cholesky_inverse(self: ir.Value, upper: bool = False) -> ir.Value:
    """cholesky_inverse(Tensor self, bool upper=False) -> Tensor"""
    a = Arguments()(self)
    root, n = a.load(), a.rows
    half = substitute(root.H if upper else root, identity(root, n, n).spread(), n, upper=False)
    inverse = half.H @ half
    # One triangle is mirrored, as in eager, so that the result is exactly Hermitian.
    inverse = triangle(inverse, n, n, upper=True, strict=True).H + triangle(inverse, n, n, upper=True)
    fails = root.diagonal(n, n).is_zero()
    return stored(checked(inverse, fails, "cholesky_inverse: the factor is singular"), n, n)
