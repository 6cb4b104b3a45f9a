"""The logarithm of a determinant, computed without the determinant itself, which could overflow."""

import math

import onnx_ir as ir

from faithful_ops.catalogue import kernel
from faithful_ops.ops.building.control_flow import repeat
from faithful_ops.ops.building.graph import DOUBLE, arange, const, op, rank_of, scalar, shape_of, size
from faithful_ops.ops.building.real import Real, evaluate


def _eliminate_column(turn: ir.Value, matrix: ir.Value) -> ir.Value:
    """One step of Gaussian elimination. The largest pivot's row comes to row `turn`, and the other takes its place."""
    row_numbers = op.Unsqueeze(arange(op.Shape(matrix, start=-1)), [1])
    is_current, is_below = op.Equal(row_numbers, turn), op.Greater(row_numbers, turn)
    at_turn, zero = op.Unsqueeze(turn, [0]), const(0, DOUBLE)
    candidates = op.Where(op.Less(row_numbers, turn), const(-1, DOUBLE), op.Abs(op.Gather(matrix, at_turn, axis=-1)))
    chosen = op.ArgMax(candidates, axis=-2)
    is_chosen = op.Equal(row_numbers, chosen)
    pivot_row = op.ReduceSum(op.Where(is_chosen, matrix, zero), [-2])
    # Negating the row that moves down keeps the determinant's sign.
    matrix = op.Where(is_current, pivot_row, op.Where(is_chosen, op.Neg(op.Gather(matrix, at_turn, axis=-2)), matrix))
    pivot = op.Gather(pivot_row, at_turn, axis=-1)
    factors = op.Div(op.Gather(matrix, at_turn, axis=-1), op.Where(op.Equal(pivot, zero), const(1, DOUBLE), pivot))
    return op.Sub(matrix, op.Mul(op.Where(is_below, factors, zero), pivot_row))


@kernel(
    "aten::logdet",
    family="math",
    fixes="the determinant overflows or underflows before its logarithm is taken",
    bound="that of Gaussian elimination with partial pivoting, in float64",
)
def aten_logdet(self: ir.Value) -> ir.Value:
    """logdet(Tensor self) -> Tensor"""
    if 0 in shape_of(self):
        return op.Expand(op.CastLike(const(0, DOUBLE), self), op.Shape(self, end=-2))

    def formula(x: Real) -> Real:
        order = size(self, rank_of(self) - 1)
        triangle = repeat("logdet", scalar(order), _eliminate_column, x.value, DOUBLE)
        on_diagonal = op.Equal(op.Unsqueeze(arange(order), [1]), arange(order))
        pivots = Real(op.ReduceSum(op.Where(on_diagonal, triangle, x.term(0)), [-1], keepdims=0), DOUBLE)
        sign = Real(op.ReduceProd(pivots.apply("Sign").value, [-1], keepdims=0), DOUBLE)
        return Real(op.ReduceSum(abs(pivots).apply("Log").value, [-1], keepdims=0), DOUBLE).unless(sign < 0, math.nan)

    return evaluate(formula, self, in_float64=True)
