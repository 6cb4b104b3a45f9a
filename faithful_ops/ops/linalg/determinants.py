"""Determinants and their logarithms, from the diagonal that elimination leaves."""

import math

import onnx_ir as ir

from faithful_ops.onnx.context import context
from faithful_ops.onnx.graph import FLOAT, op
from faithful_ops.onnx.sizes import Size, at_most
from faithful_ops.ops.entries import math_kernel
from faithful_ops.ops.linalg.arguments import Arguments, Tensors, linalg_kernel, stored, widest
from faithful_ops.ops.linalg.construction import filled, joined, minus_one_if, polar_form
from faithful_ops.ops.linalg.elimination import Elimination, eliminate
from faithful_ops.ops.linalg.loops import State, in_steps
from faithful_ops.ops.linalg.matrices import Matrices

_OF_ELIMINATION = "that of Gaussian elimination with partial pivoting"
_TINY_ORDER, _MANY = 3, 1024
"""So many matrices of this order are quicker entry by entry than in a Det node."""


def _signed_diagonal(factors: Elimination) -> Matrices:
    """Factors of the determinant: a 1, so that there is at least one, and each pivot, negated if its row moved."""
    diagonal = factors.diagonal
    return joined(1, filled(diagonal, 1, 1, 1), diagonal * minus_one_if(factors.jumps > 0, diagonal))


def _product_of(row: Matrices, size: Size) -> Matrices:
    """The product of the `size + 1` entries."""

    def step(_: Size, total: Matrices, rest: Matrices) -> State:
        return total * rest[:, :1], rest[:, 1:]

    return row.reduce("Prod", 1) if row.im is None else in_steps("multiply", size, step, row[:, :1], row[:, 1:])[0]


def _sign_and_logarithm(factors: Elimination, size: Size) -> tuple[Matrices, Matrices]:
    """These stay in range where the determinant itself would not."""
    moduli, signs = polar_form(_signed_diagonal(factors))
    return _product_of(signs, size), moduli.apply("Log").sum(1)


def _for_autograd(factors: Elimination, a: Tensors) -> tuple[ir.Value, ir.Value]:
    return stored(factors.lu, a.rows, a.rows), stored(factors.pivots, a.rows)


@linalg_kernel("aten::_linalg_det", bound=_OF_ELIMINATION, fixes="few runtimes have Det, and none in float64")
def aten__linalg_det(A: ir.Value) -> tuple[ir.Value, ...]:
    """_linalg_det(Tensor A) -> (Tensor result, Tensor LU, Tensor pivots)"""
    a = Arguments()(A)
    factors = eliminate(a.load(), a.rows, a.rows)
    return stored(_product_of(_signed_diagonal(factors), a.rows)), *_for_autograd(factors, a)


def _det_node_is_quicker(a: Tensors) -> bool:
    if a.is_pair or a.dtype != FLOAT or not context().target.has("Det", FLOAT) or a.rows == 0:
        return False
    count = math.prod(size if isinstance(size, int) else 1 for size in a.sizes)
    return not (at_most(a.rows, _TINY_ORDER) and count >= _MANY)


@linalg_kernel("aten::linalg_det", "aten::det", bound=_OF_ELIMINATION, fixes="few runtimes have Det")
def aten_linalg_det(A: ir.Value) -> ir.Value:
    """linalg_det(Tensor A) -> Tensor"""
    return op.Det(A) if _det_node_is_quicker(Arguments()(A)) else aten__linalg_det(A)[0]


@linalg_kernel("aten::_linalg_slogdet", bound=_OF_ELIMINATION)
def aten__linalg_slogdet(A: ir.Value) -> tuple[ir.Value, ...]:
    """_linalg_slogdet(Tensor A) -> (Tensor sign, Tensor logabsdet, Tensor LU, Tensor pivots)"""
    a = Arguments()(A)
    factors = eliminate(a.load(), a.rows, a.rows)
    return *map(stored, _sign_and_logarithm(factors, a.rows)), *_for_autograd(factors, a)


@math_kernel(
    "logdet",
    fixes="the determinant overflows or underflows before its logarithm is taken",
    bound=f"{_OF_ELIMINATION}, in float64 where the target has it",
)
def aten_logdet(self: ir.Value) -> ir.Value:
    """logdet(Tensor self) -> Tensor"""
    a = Arguments()(self)
    sign, logarithm = _sign_and_logarithm(eliminate(widest(a.load()), a.rows, a.rows), a.rows)
    return stored(logarithm.unless(sign < 0, math.nan).to(a.dtype))
