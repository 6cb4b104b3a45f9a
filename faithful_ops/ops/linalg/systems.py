"""Inverses, linear systems and LU factors."""

import functools
from dataclasses import replace

import onnx_ir as ir
import torch
from torch import Tensor

from faithful_ops.onnx.context import context
from faithful_ops.onnx.graph import opmath
from faithful_ops.onnx.sizes import Size, smaller
from faithful_ops.ops.linalg.arguments import Arguments, Tensors, acting_on, checked, linalg_kernel, stored
from faithful_ops.ops.linalg.construction import first_true, identity, numbers_along, triangle
from faithful_ops.ops.linalg.elimination import eliminate, order_after, solve_eliminated, solve_system
from faithful_ops.ops.linalg.loops import State, is_one_panel
from faithful_ops.ops.linalg.matrices import Matrices
from faithful_ops.ops.linalg.small_systems import solve_in_place, suits
from faithful_ops.registry import decomposition


def _if_regular(x: Matrices, diagonal: Matrices, check_errors: bool) -> Matrices:
    return checked(x, diagonal.is_zero(), "linalg: the matrix is singular") if check_errors else x


def _info(diagonal: Matrices) -> ir.Value:
    return stored(first_true(diagonal.is_zero()))


def _solved(a: Matrices, b: Matrices, size: Size, columns: Size) -> State:
    """x with a @ x = b, and the diagonal of U."""

    def by_factors() -> State:
        x, factors = solve_system(a, b, size)
        return x, factors.diagonal

    if isinstance(size, int) and suits(a, size):
        return solve_in_place(a, b, size, columns, by_factors)
    return by_factors()


@linalg_kernel("aten::linalg_inv_ex", with_complex=True)
def aten_linalg_inv_ex(A: ir.Value, check_errors: bool = False) -> tuple[ir.Value, ir.Value]:
    """linalg_inv_ex(Tensor A, *, bool check_errors=False) -> (Tensor inverse, Tensor info)"""
    a = Arguments()(A)
    matrices, n = a.load(), a.rows
    inverse, diagonal = _solved(matrices, identity(matrices, n, n).spread(), n, n)
    return stored(_if_regular(inverse, diagonal, check_errors), n, n), _info(diagonal)


@linalg_kernel("aten::_linalg_solve_ex", with_complex=True)
def aten__linalg_solve_ex(
    A: ir.Value, B: ir.Value, left: bool = True, check_errors: bool = False
) -> tuple[ir.Value, ...]:
    """_linalg_solve_ex(Tensor A, Tensor B, *, bool left=True, bool check_errors=False) -> (result, LU, pivots, info)"""
    read = Arguments()
    a, vectors = read(A), read(B, axes=1)
    n, dtype = a.rows, a.dtype
    # Whether B holds vectors depends on its sizes, and tracing has decided that.
    ranks = [x.ndim for x in context().traced_results()[:1]]
    is_vectors = not vectors.sizes or ranks == [len(a.sizes) + 1]
    b = replace(vectors, rows=vectors.columns, columns=1) if is_vectors else read(B)
    if not isinstance(n, int):  # Nothing bounds the order, and the condition number grows with it.
        a, b = a.widest(), b.widest()
    matrices = a.load()
    if left and a.sizes == b.sizes and not is_one_panel(n):
        x, factors = solve_system(matrices, b.load(matrices.batch), n)
    else:
        factors = eliminate(matrices, n, n)
        solve = functools.partial(solve_eliminated, size=n, transposed=not left)
        x = acting_on(solve, [factors.lu, factors.order], b, left)
    diagonal = factors.diagonal
    if left and a.sizes == b.sizes and suits(matrices, n) and not {1, 2} & set(context().results_read):
        x, diagonal = _solved(matrices, b.load(matrices.batch), n, b.columns)
    x = _if_regular(x, diagonal, check_errors).to(opmath(dtype))
    result = stored(x, b.rows) if is_vectors else stored(x, b.rows, b.columns)
    return result, stored(factors.lu.to(x.dtype), n, n), stored(factors.pivots, n), _info(diagonal)


@linalg_kernel("aten::linalg_lu_factor_ex")
def aten_linalg_lu_factor_ex(A: ir.Value, pivot: bool = True, check_errors: bool = False) -> tuple[ir.Value, ...]:
    """linalg_lu_factor_ex(Tensor A, *, bool pivot=True, bool check_errors=False) -> (LU, pivots, info)"""
    a = Arguments()(A)
    factors = eliminate(a.load(), a.rows, a.columns, pivot)
    lu, pivots = (_if_regular(x, factors.diagonal, check_errors) for x in (factors.lu, factors.pivots))
    return stored(lu, a.rows, a.columns), stored(pivots, smaller(a.rows, a.columns)), _info(factors.diagonal)


def _unpacked(lu: Matrices, order: Matrices, a: Tensors, with_order: bool, with_data: bool) -> tuple[ir.Value, ...]:
    """P, L and U. Those that were not asked for are empty."""
    rows, columns, count = a.rows, a.columns, smaller(a.rows, a.columns)
    permutation = identity(lu, rows, rows).spread().rows_in_order(order).T.as_complex_as(lu)
    lower = triangle(lu[:, :count], rows, count, upper=False, strict=True) + identity(lu, rows, count)
    upper = triangle(lu[:count], count, columns, upper=True)
    p = stored(permutation, rows, rows) if with_order else a.nothing()
    if not with_data:
        return p, a.nothing(), a.nothing()
    return p, stored(lower, rows, count), stored(upper, count, columns)


@linalg_kernel("aten::linalg_lu")
def aten_linalg_lu(A: ir.Value, pivot: bool = True) -> tuple[ir.Value, ...]:
    """linalg_lu(Tensor A, *, bool pivot=True) -> (Tensor P, Tensor L, Tensor U)"""
    a = Arguments()(A)
    factors = eliminate(a.load(), a.rows, a.columns, pivot)
    return _unpacked(factors.lu, factors.order, a, with_order=pivot, with_data=True)


@linalg_kernel("aten::lu_unpack", bound="exact")
def aten_lu_unpack(
    LU_data: ir.Value, LU_pivots: ir.Value, unpack_data: bool = True, unpack_pivots: bool = True
) -> tuple[ir.Value, ...]:
    """lu_unpack(Tensor LU_data, Tensor LU_pivots, bool unpack_data=True, bool unpack_pivots=True) -> (P, L, U)"""
    read = Arguments()
    a = read(LU_data)
    lu = a.load()
    order = numbers_along(lu.batch, a.rows).spread()
    if unpack_pivots:
        pivots = read(LU_pivots, axes=1, real=True)
        order = order_after(pivots.load(lu.batch), a.rows, pivots.columns)
    return _unpacked(lu, order, a, unpack_pivots, unpack_data)


@linalg_kernel("aten::linalg_lu_solve")
def aten_linalg_lu_solve(
    LU: ir.Value, pivots: ir.Value, B: ir.Value, left: bool = True, adjoint: bool = False
) -> ir.Value:
    """linalg_lu_solve(Tensor LU, Tensor pivots, Tensor B, *, bool left=True, bool adjoint=False) -> Tensor"""
    read = Arguments()
    a, b = read(LU), read(B)
    lu = a.load()
    order = order_after(read(pivots, axes=1, real=True).load(lu.batch), a.rows, a.rows)
    solve = functools.partial(solve_eliminated, size=a.rows, transposed=left == adjoint)
    return stored(acting_on(solve, [lu.conj if adjoint else lu, order], b, left), b.rows, b.columns)


@decomposition(
    "aten::linalg_lu_solve",
    family="linalg",
    fixes="torch traces the result as a lazy conjugate, which cannot be seen as a pair",
    bound="that of the system with the unknown on the right",
    inputs=("complex",),
    when=lambda call: not call.left,
)
def lu_solve_by_adjoints(LU: Tensor, pivots: Tensor, B: Tensor, *, left: bool = True, adjoint: bool = False) -> Tensor:
    return torch.linalg.lu_solve(LU, pivots, B.mH, adjoint=not adjoint).mH
