"""Scans and determinants that stay in log space, where the stock translations leave it and overflow."""

import math
from collections.abc import Callable, Sequence

import onnx_ir as ir

from faithful_ops.kernels.catalogue import kernel
from faithful_ops.kernels.graph import (
    BOOL,
    DOUBLE,
    INT64,
    Size,
    arange,
    const,
    cut,
    ints,
    op,
    rank_of,
    scalar,
    shape_of,
    size,
    subgraph,
)
from faithful_ops.kernels.math.exponentials import stable_logaddexp
from faithful_ops.kernels.math.real import Real, evaluate


def _repeat(name: str, count: ir.Value, step: Callable[[ir.Value, ir.Value], ir.Value], state: ir.Value) -> ir.Value:
    """A Loop: `state = step(turn, state)`, on one float64 tensor."""

    def body(turn: ir.Value, go_on: ir.Value, carried: ir.Value) -> Sequence[ir.Value]:
        results = op.And(go_on, go_on), step(turn, carried)
        results[0].dtype, results[1].dtype = BOOL, DOUBLE
        return results

    inputs = ir.val(f"{name}_turn", INT64, []), ir.val(f"{name}_go_on", BOOL, []), ir.val(f"{name}_state", DOUBLE)
    result = op.Loop(count, const(True, BOOL), state, body=subgraph(name, body, *inputs))
    # torch's tracer repeats the first two inputs in front of the variadic ones.
    result.producer().replace_input_with(2, state)
    result.producer().resize_inputs(3)
    return result


def _add_earlier(x: ir.Value, axis: int, distance: Size) -> ir.Value:
    """Each item takes in the one `distance` before it. Doubling that from 1 gives every prefix its total."""
    later, earlier = cut(x, axis, distance), cut(x, axis, 0, op.Neg(ints(distance)))
    return op.Concat(
        cut(x, axis, 0, distance), stable_logaddexp(Real(later, DOUBLE), Real(earlier, DOUBLE)).value, axis=axis
    )


@kernel(
    "aten::logcumsumexp",
    family="math",
    fixes="all prefixes are scaled by the largest item of the whole axis, so the early ones underflow to -inf",
    bound="log2(n) roundings in float64, at the size of the largest term",
)
def aten_logcumsumexp(self: ir.Value, dim: int) -> ir.Value:
    """logcumsumexp(Tensor self, int dim) -> Tensor"""
    if not rank_of(self):
        return self
    axis = dim % rank_of(self)
    length = size(self, axis)

    def scan(x: Real) -> Real:
        total = x.value
        if isinstance(length, int):
            for turn in range(max(length - 1, 0).bit_length()):
                total = _add_earlier(total, axis, 2**turn)
            return Real(total, DOUBLE)
        distances = const([2**turn for turn in range(62)])
        turns = op.ReduceSum(op.Cast(op.Less(distances, length), to=INT64), keepdims=0)
        total = _repeat("logcumsumexp", turns, lambda turn, x: _add_earlier(x, axis, op.Gather(distances, turn)), total)
        return Real(total, DOUBLE)

    return evaluate(scan, self, in_float64=True)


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
        triangle = _repeat("logdet", scalar(order), _eliminate_column, x.value)
        on_diagonal = op.Equal(op.Unsqueeze(arange(order), [1]), arange(order))
        pivots = Real(op.ReduceSum(op.Where(on_diagonal, triangle, x.term(0)), [-1], keepdims=0), DOUBLE)
        sign = Real(op.ReduceProd(pivots.apply("Sign").value, [-1], keepdims=0), DOUBLE)
        return Real(op.ReduceSum(abs(pivots).apply("Log").value, [-1], keepdims=0), DOUBLE).unless(sign < 0, math.nan)

    return evaluate(formula, self, in_float64=True)
