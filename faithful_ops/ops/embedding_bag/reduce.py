"""The sums and maxima of bags."""

import math

import onnx_ir as ir

from faithful_ops.ops.building.control_flow import choose
from faithful_ops.ops.building.graph import INT64, Size, arange, cast, const, cut, ints, op, reshape, scalar, size
from faithful_ops.ops.embedding_bag.table import Table
from faithful_ops.ops.embedding_bag.tiles import Bags, Tile, reduce_in_tiles, take

SUM, MEAN, MAX = range(3)
NO_PADDING = -1
# Longer bags are summed in runs of this length, and then the runs are summed, which keeps the error small.
RUN = 256


def _any_nonfinite(x: ir.Value) -> ir.Value:
    """True if x holds a NaN or an infinity, and at times when its sum overflows."""
    total = op.ReduceSum(x, keepdims=0)
    return op.IsNaN(op.Sub(total, total))


def filler_row(padding_idx: int) -> int:
    """The row that unused slots point at. Not the padding row, which is the likeliest to hold NaN."""
    return -1 if padding_idx == 0 else 0


def masked_sum(name: str, table: Table, ids: ir.Value, used: ir.Value, scale: ir.Value, filler: int) -> ir.Value:
    """Sum `scale * table[ids]` over the last axis. Slots not `used` hold row `filler`, with scale zero."""
    dtype = table.compute_type
    scale = op.Unsqueeze(scale, [-2])

    def cleared() -> ir.Value:
        return op.MatMul(scale, op.Where(op.Unsqueeze(used, [-1]), table.rows(ids), const(0, dtype)))

    # 0 * inf is NaN, so a filler row that is not finite must be cleared, which is slow.
    # For a constant table the runtime settles this when it loads the model.
    poisoned = _any_nonfinite(table.rows(const([filler])))
    return op.Squeeze(choose(name, poisoned, cleared, lambda: op.MatMul(scale, table.rows(ids)), dtype), [-2])


def bag_sums(table: Table, bags: Bags, weights: ir.Value | None, filler: int) -> ir.Value:
    dtype, dim = table.compute_type, size(table.weight, 1)
    spare = scalar(size(bags.ids, 0))
    ids = op.Concat(bags.ids, const([filler]), axis=0)
    if weights is not None:
        weights = op.Concat(weights, const([0], dtype), axis=0)

    def sum_tile(tile: Tile) -> ir.Value:
        runs = op.Div(op.Add(tile.width, const([RUN - 1])), const([RUN]))
        run = op.Div(op.Add(tile.width, op.Sub(runs, const([1]))), runs)
        slots = reshape(arange(op.Mul(runs, run)), runs, 1, run)
        used = op.Less(slots, tile.lengths)
        positions = op.Where(used, op.Add(slots, tile.starts), spare)
        scale = cast(used, dtype) if weights is None else take(weights, positions)
        partial = masked_sum("bag_sum_rows", table, take(ids, positions), used, scale, filler)
        # A MatMul, since ReduceSum over the first axis is several times slower.
        ones = op.Expand(const(1, dtype), ints(1, runs))
        return reshape(op.MatMul(ones, op.Reshape(partial, [0, -1])), size(tile.starts, 0), dim)

    return reduce_in_tiles("bag_sum", bags, dim, sum_tile, dtype)


def _ids_repeating_the_last(ids: ir.Value, tile: Tile) -> ir.Value:
    """[bags, width]. A repeated row changes no maximum. An empty bag gets some valid row."""
    last = op.Add(tile.starts, op.Max(op.Sub(tile.lengths, const(1)), const(0)))
    return take(ids, op.Min(op.Add(tile.starts, arange(tile.width)), last))


def _without_nan(rows: ir.Value, dtype: ir.DataType) -> ir.Value:
    return op.Where(op.IsNaN(rows), const(-math.inf, dtype), rows)


def row_maxima(name: str, rows: ir.Value, dtype: ir.DataType) -> ir.Value:
    """The maximum over axis 1 by eager's strict `>`: a NaN stays if it comes first, and is passed over later."""

    def with_nan() -> ir.Value:
        first = op.Gather(rows, const(0), axis=1)
        return op.Where(op.IsNaN(first), first, op.ReduceMax(_without_nan(rows, dtype), [1], keepdims=0))

    return choose(name, _any_nonfinite(rows), with_nan, lambda: op.ReduceMax(rows, [1], keepdims=0), dtype)


def _zero_where_empty(x: ir.Value, bags: Bags, dtype: ir.DataType, dim: Size) -> ir.Value:
    """By a Gather of whole rows: Where is ten times slower."""
    padded = op.Concat(x, op.Expand(const(0, dtype), ints(1, dim)), axis=0)
    return op.Gather(padded, op.Where(op.Equal(bags.lengths, const(0)), const(-1), arange(size(x, 0))))


def bag_maxima(table: Table, bags: Bags) -> ir.Value:
    dtype, dim = table.compute_type, size(table.weight, 1)
    ids = op.Concat(bags.ids, const([0]), axis=0)

    def max_tile(tile: Tile) -> ir.Value:
        return row_maxima("bag_max_rows", table.rows(_ids_repeating_the_last(ids, tile)), dtype)

    return _zero_where_empty(reduce_in_tiles("bag_max", bags, dim, max_tile, dtype), bags, dtype, dim)


def bag_argmaxima(table: Table, bags: Bags) -> ir.Value:
    """[bags, dim]: the table row that each maximum came from."""
    dtype, dim = table.compute_type, size(table.weight, 1)
    ids = op.Concat(bags.ids, const([0]), axis=0)

    def argmax_tile(tile: Tile) -> ir.Value:
        tile_ids = _ids_repeating_the_last(ids, tile)
        rows = table.rows(tile_ids)
        slot = op.ArgMax(_without_nan(rows, dtype), axis=1, keepdims=0)
        slot = op.Where(op.IsNaN(op.Squeeze(cut(rows, 1, 0, 1), [1])), const(0), slot)
        return op.GatherElements(tile_ids, slot, axis=1)

    return _zero_where_empty(reduce_in_tiles("bag_argmax", bags, dim, argmax_tile, INT64), bags, INT64, dim)
