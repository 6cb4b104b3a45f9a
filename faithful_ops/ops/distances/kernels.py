"""Distances between every row of one matrix and every row of another."""

import math

import onnx_ir as ir
import torch

from faithful_ops.onnx.context import context
from faithful_ops.onnx.control_flow import choose, repeat
from faithful_ops.onnx.graph import const, dtype_of, op, transposed
from faithful_ops.onnx.products import chosen_first, product
from faithful_ops.onnx.sizes import Size, cut, ints, scalar, size
from faithful_ops.onnx.terms import Term, as_term
from faithful_ops.ops.entries import missing_kernel
from faithful_ops.registry import own_op

_AT_ONCE = 2**18
"""How many differences may be in memory together, unless the result itself has more items."""
_FEW_ROWS = 25
"""With more rows than this on either side, eager takes a Euclidean distance from a matrix product."""
_ALWAYS_BY_PRODUCT, NEVER_BY_PRODUCT = 1, 2
"""Values of `compute_mode`."""


@own_op(
    "distances(Tensor x1, Tensor x2, float p, int? compute_mode) -> Tensor",
    eager=lambda *args: torch.ops.aten._cdist_forward(*args),
)
def _traced_distances(x1: torch.Tensor, x2: torch.Tensor, p: float, compute_mode: int | None) -> torch.Tensor:
    return x1.new_empty((*torch.broadcast_shapes(x1.shape[:-2], x2.shape[:-2]), x1.shape[-2], x2.shape[-2]))


def _by_product(x1: ir.Value, x2: ir.Value) -> ir.Value:
    """|a|^2 - 2ab + |b|^2, all three terms in one product."""
    dtype = dtype_of(x1)

    def squares_and_ones(x: ir.Value, axis: int) -> tuple[ir.Value, ir.Value]:
        squares = op.ReduceSum(op.Mul(x, x), [axis])
        return squares, op.Expand(const(1, dtype), op.Shape(squares))

    columns = transposed(x2)
    left = op.Concat(op.Mul(x1, const(-2, dtype)), *squares_and_ones(x1, -1), axis=-1)
    right = op.Concat(columns, *squares_and_ones(columns, -2)[::-1], axis=-2)
    (squares,) = chosen_first(left, lambda: [product(left, right, dtype)], dtype)
    return op.Sqrt(op.Max(squares, const(0, dtype)))


def _total_of_powers(a: ir.Value, b: ir.Value, p: float, dtype: ir.DataType) -> Term:
    """Over the features, which are on the third axis from the end. For an infinite p it is the largest."""
    gap = as_term(a, dtype).along("Sub", b)
    if p == math.inf:
        # As in eager, a NaN is passed over.
        return abs(gap).unless(gap.apply("IsNaN"), 0).along("ReduceMax", [-3], keepdims=0).apply("Max", 0)
    if p == 0:
        terms = abs(gap).apply("Ceil").apply("Min", 1)
    else:
        terms = gap * gap if p == 2 else abs(gap) if p == 1 else abs(gap).apply("Pow", p)
    return terms.along("ReduceSum", [-3], keepdims=0)


def _by_differences(x1: ir.Value, x2: ir.Value, p: float) -> ir.Value:
    """A few features at a time, so that the memory stays near the result's."""
    dtype, features = dtype_of(x1), size(x1, -1)
    a, b = op.Unsqueeze(transposed(x1), [-1]), op.Unsqueeze(transposed(x2), [-2])

    def total_of(start: Size, end: Size) -> Term:
        return _total_of_powers(cut(a, -3, start, end), cut(b, -3, start, end), p, dtype)

    pairs = next((result.numel() for result in context().traced_results()), None)
    if isinstance(features, int) and isinstance(pairs, int) and pairs * features <= _AT_ONCE:
        total = _total_of_powers(a, b, p, dtype)
    else:
        # Each side's rows, with its batch, bound the number of pairs from above.
        rows = [op.Size(cut(x, -3, 0, 1)) for x in (a, b)]
        step = op.Max(op.Div(const([_AT_ONCE]), op.Max(op.Mul(*rows), const(1))), const(1))
        step = step if not isinstance(pairs, int) else const([max(_AT_ONCE // max(pairs, 1), 1)])

        def take_in(turn: ir.Value, so_far: ir.Value) -> ir.Value:
            start = op.Mul(op.Add(turn, const(1)), step)
            return total_of(start, op.Add(start, step)).along("Max" if p == math.inf else "Add", so_far).value

        passes = scalar(op.Div(op.Max(op.Sub(ints(features), const(1)), const(0)), step))
        total = as_term(repeat("distances", passes, take_in, total_of(0, step).value, dtype), dtype)
    return (total if p in (0, 1, math.inf) else total.apply("Sqrt") if p == 2 else total.apply("Pow", 1 / p)).value


@missing_kernel(
    "_cdist_forward faithful_ops::distances",
    fixes="only a Euclidean distance between more than 25 rows exports, and it loses digits on fewer",
    bound="that of the sum over the features, by the formula that eager uses at each size",
)
def aten__cdist_forward(x1: ir.Value, x2: ir.Value, p: float, compute_mode: int | None = None) -> ir.Value:
    """_cdist_forward(Tensor x1, Tensor x2, float p, int? compute_mode) -> Tensor"""
    counts = size(x1, -2), size(x2, -2)
    if p != 2 or compute_mode == NEVER_BY_PRODUCT:
        return _by_differences(x1, x2, p)
    if compute_mode == _ALWAYS_BY_PRODUCT or any(isinstance(n, int) and n > _FEW_ROWS for n in counts):
        return _by_product(x1, x2)
    if all(isinstance(n, int) for n in counts):
        return _by_differences(x1, x2, p)
    many = op.Greater(scalar(op.Max(*map(ints, counts))), const(_FEW_ROWS))
    return choose("cdist", many, lambda: _by_product(x1, x2), lambda: _by_differences(x1, x2, p), dtype_of(x1))
