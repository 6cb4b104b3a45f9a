"""The maxima of ragged bags, for a target on which a branch or a Loop is cheap."""

import math
from collections.abc import Callable

import onnx_ir as ir

from faithful_ops.ops.building.control_flow import choose, iterate
from faithful_ops.ops.building.graph import INT64, Size, arange, cast, const, op, scalar, size
from faithful_ops.ops.embedding_bag.bags import Bags, Request, longest, without_padding, zero_rows
from faithful_ops.ops.embedding_bag.runs import IN_CACHE, Gathered, Pool
from faithful_ops.ops.embedding_bag.table import for_branches


def any_nonfinite(x: ir.Value) -> ir.Value:
    """True if x holds a NaN or an infinity, and at times when its sum overflows."""
    total = op.ReduceSum(x, keepdims=0)
    return op.IsNaN(op.Sub(total, total))


def without_nan(rows: ir.Value, dtype: ir.DataType) -> ir.Value:
    return op.Where(op.IsNaN(rows), const(-math.inf, dtype), rows)


def _by_length(
    name: str, bags: Bags, dim: Size, reduce: Callable[[ir.Value], ir.Value], dtype: ir.DataType
) -> ir.Value:
    """[bags, dim], from `reduce(positions)` on groups of bags of like length. An empty bag gives 0.

    Each pass takes the bags that are over a third as long as the longest that is left, or all if they then fit in
    cache. A shorter one repeats its last row, which changes no maximum.
    """

    def one_pass(_: ir.Value, left: ir.Value, most: ir.Value, results: ir.Value) -> list[ir.Value]:
        all_fit = op.Less(op.Mul(most, count), const([IN_CACHE]))
        is_long = op.Greater(left, op.Where(all_fit, const([0]), op.Div(most, const([3]))))
        starts, lengths = (op.Unsqueeze(op.Compress(x, is_long, axis=0), [1]) for x in (bags.starts, left))
        found = reduce(op.Add(starts, op.Min(arange(most), op.Sub(lengths, const(1)))))
        places = op.Where(is_long, op.Add(op.CumSum(cast(is_long, INT64), const(0), exclusive=1), count), numbers)
        results = op.Gather(op.Concat(results, found, axis=0), places)
        left = op.Where(is_long, const(0), left)
        most = op.ReduceMax(left)
        return [op.Squeeze(op.Greater(most, const(0))), left, most, results]

    count = size(bags.lengths, 0)
    most, numbers, nothing = longest(bags.lengths), arange(count), zero_rows(count, dim, dtype)
    return iterate(name, scalar(most), one_pass, (bags.lengths, INT64), (most, INT64), (nothing, dtype))[2]


def bag_maxima(request: Request) -> ir.Value:
    ids, _, bags = without_padding(request)
    dtype, dim, gathered = request.table.compute_type, request.dim, Gathered(request, ids, None, lambda: bags)
    # Looking for NaN is several times slower than the maximum, so it is done only if there can be one.
    may_hold_nan = any_nonfinite(gathered.rows())

    def largest(tile: ir.Value) -> ir.Value:
        def of(x: ir.Value) -> ir.Value:
            return op.ReduceMax(x, [1], keepdims=0)

        return choose("bag_nan", may_hold_nan, lambda: of(without_nan(tile, dtype)), lambda: of(tile), dtype)

    def of_pool(pool: Pool) -> ir.Value:
        return _by_length(pool.name, pool.bags, dim, lambda positions: largest(pool.at(positions)), dtype)

    maxima = gathered.reduced("bag_runs", largest, of_pool, bags)
    # Eager compares by a strict `>`, so a NaN stays if it is in the bag's first row.
    first = request.table.rows(op.GatherElements(op.Concat(ids, const([0]), axis=0), bags.starts))
    first_rows = for_branches(first, size(bags.starts, 0), dim)

    def with_first_nans() -> ir.Value:
        rows, filled = first_rows(), op.Unsqueeze(op.Greater(bags.lengths, const(0)), [1])
        return op.Where(op.And(op.IsNaN(rows), filled), rows, maxima)

    return choose("bag_first", may_hold_nan, with_first_nans, lambda: op.Identity(maxima), dtype)
