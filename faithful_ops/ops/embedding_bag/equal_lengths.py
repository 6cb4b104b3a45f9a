"""Bags of one length, as a 2-D input gives: a plain Gather and a reduction, in tiles if there are very many."""

import functools
from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from faithful_ops.onnx.context import target_suffers
from faithful_ops.onnx.control_flow import choose, replaced_if, stack
from faithful_ops.onnx.editing import constant_of
from faithful_ops.onnx.graph import INT32, INT64, cast, const, op, shape_of
from faithful_ops.onnx.patterns import made_by, operand_of
from faithful_ops.onnx.products import chosen_first, product
from faithful_ops.onnx.sizes import Size, arange, at_most, cut, ints, larger, minus, over, reshape, scalar, shares, size
from faithful_ops.onnx.target import Fault
from faithful_ops.ops.embedding_bag.bags import MAX, MEAN, NO_PADDING, RUN, Request, divided
from faithful_ops.ops.embedding_bag.fetching import block_rows, every_row, exceeds, in_pieces, tile_rows
from faithful_ops.ops.embedding_bag.maxima import any_nonfinite, dense_maxima, maxima_in_pieces
from faithful_ops.ops.embedding_bag.table import INDEX_RULE, checking, without_negatives

_CONVERSIONS = ("Cast", "CastLike")
_LEAST_BAGS = 64
"""A tile of short bags has one for each thread, or the order of a ReduceSum could depend on the threads."""


def _same_integer(x: ir.Value | None, dim: int | ir.SymbolicDim) -> bool:
    """Whether x is provably `dim`: the constant itself, or a size read from an axis of that name."""
    if (node := made_by(x, "Constant", "Shape", past=(*_CONVERSIONS, "Squeeze"))) is None:
        return False
    if node.op_type == "Constant":
        return (number := constant_of(node.outputs[0], most=1)) is not None and number.item() == dim
    x, axes = node.inputs[0], slice(node.attributes.get_int("start"), node.attributes.get_int("end"))
    return x is not None and x.shape is not None and list(x.shape[axes]) == [dim]


def equal_length(indices: ir.Value, offsets: ir.Value) -> Size | None:
    """The bags' common length, if these are the flat indices and offsets that a 2-D input turns into."""
    grid, count = operand_of(indices, "Reshape"), made_by(offsets, "Range", past=("Cast",))
    if count is None or grid is None or grid.shape is None or len(grid.shape) != 2:
        return None
    (bags, length), (start, end, step) = grid.shape, count.inputs
    if not (_same_integer(start, 0) and _same_integer(step, length)):
        return None
    if shape_of(offsets)[0] != bags and not _is_product(end, bags, length):
        return None
    # Very long bags go the ragged way, which sums in runs.
    return None if isinstance(length, int) and length > RUN else size(grid, 1)


def _is_product(x: ir.Value | None, a: int | ir.SymbolicDim, b: int | ir.SymbolicDim) -> bool:
    node = made_by(x, "Mul", past=_CONVERSIONS)
    return node is not None and any(all(map(_same_integer, node.inputs, dims)) for dims in ((a, b), (b, a)))


def _weighted_sums(rows: ir.Value, factors: ir.Value, slots: Size, dtype: ir.DataType) -> ir.Value:
    """A Mul takes twice a MatMul's time on the CPU, but keeps its accuracy everywhere."""
    if target_suffers(Fault.READING_BACK_WAITS) or (isinstance(slots, int) and slots <= RUN):
        return op.ReduceSum(op.Mul(rows, op.Unsqueeze(factors, [2])), [1], keepdims=0)
    (sums,) = chosen_first(rows, lambda: [product(op.Unsqueeze(factors, [1]), rows, dtype)], dtype)
    return op.Squeeze(sums, [1])


def _plain_sums(rows: ir.Value, used: ir.Value | None, weights: ir.Value | None, dtype: ir.DataType) -> ir.Value:
    rows = rows if weights is None else op.Mul(rows, op.Unsqueeze(weights, [2]))
    rows = rows if used is None else op.Where(op.Unsqueeze(used, [2]), rows, const(0, dtype))
    return op.ReduceSum(rows, [1], keepdims=0)


def _masks_by_factors(request: Request) -> bool:
    """Where is slow, so a padding slot gets a factor of 0. If its row is not finite, that shows in the result."""
    return not target_suffers(Fault.READING_BACK_WAITS) and not at_most(request.total, RUN)


def _at_once(request: Request, rows: ir.Value, used: ir.Value | None, weights: ir.Value | None) -> ir.Value:
    dtype = request.table.compute_type
    if request.mode == MAX:
        return dense_maxima(rows, dtype)
    if used is None and weights is not None:
        return _weighted_sums(rows, weights, request.total, dtype)
    if used is None or not _masks_by_factors(request):
        return _plain_sums(rows, used, weights, dtype)
    factors = cast(used, dtype) if weights is None else op.Where(used, weights, const(0, dtype))
    sums = _weighted_sums(rows, factors, request.total, dtype)
    redone = functools.partial(_plain_sums, rows, used, weights, dtype)
    return choose("bag_nonfinite", any_nonfinite(sums), redone, lambda: op.Identity(sums), dtype)


def _in_tiles(request: Request, table: ir.Value, grid: tuple[Size, Size], *slots: Any) -> ir.Value:
    """For more indices than the table has rows. `slots` are the indices, which of them are used, and their weights."""
    (count, length), dim, dtype = grid, request.dim, request.table.compute_type
    most = ints(larger(over(tile_rows(dim), larger(length, 1)), _LEAST_BAGS if at_most(length, RUN) else 1))
    each = op.Min(most, ints(count))
    tiles = shares(ints(count), each)

    def of_tile(turn: ir.Value) -> ir.Value:
        # The last tile repeats the last bag, so that all have one shape.
        bags = op.Min(op.Add(op.Mul(turn, each), arange(each)), ints(minus(count, 1)))
        ids, used, weights = (x and op.Gather(x, bags) for x in slots)

        def of_part(part: Callable[[ir.Value], ir.Value]) -> ir.Value:
            rows = checking(op.Gather(table, part(ids)))
            if request.mode == MAX:
                return dense_maxima(rows, dtype)
            return _plain_sums(rows, used and part(used), weights and part(weights), dtype)

        if isinstance(length, int):
            return of_part(lambda x: x)
        if request.mode == MAX:
            return maxima_in_pieces(length, None, dim, lambda at: of_part(lambda x: op.Gather(x, at, axis=1)), dtype)
        return in_pieces(
            length, None, dim, lambda at, n: of_part(lambda x: cut(x, 1, at, op.Add(at, n))), dtype, op.Add, 0
        )

    return cut(reshape(stack("bag_equal", scalar(tiles), of_tile, dtype), op.Mul(tiles, each), dim), 0, 0, count)


def reduce_equal_bags(request: Request, length: Size) -> ir.Value:
    """For max they must hold no padding."""
    grid = size(request.offsets, 0), length
    results = _of_grid(request, grid)
    if not target_suffers(Fault.GATHER_NEVER_FAILS):
        return results
    return op.Sub(results, op.ReduceSum(request.table.spoilers(reshape(request.ids, *grid)), [1]))


def _of_grid(request: Request, grid: tuple[Size, Size]) -> ir.Value:
    dtype = request.table.compute_type
    # Only a comparison needs int32, which every device has.
    narrow = target_suffers(Fault.READING_BACK_WAITS) and request.padding_idx != NO_PADDING
    index_type = INT32 if narrow else INT64
    ids = reshape(cast(request.ids, index_type), *grid)
    weights = None if request.weights is None else reshape(request.weights, *grid)
    table, used = request.table, None
    if request.padding_idx != NO_PADDING:
        used = op.Not(op.Equal(ids, const(request.padding_idx, index_type)))
        if _masks_by_factors(request):
            # The padding row is the likeliest to hold NaN, so such slots read another.
            height = shape_of(table.weight)[0]
            ids = op.Where(used, ids, const(int(request.padding_idx == 0 and isinstance(height, int) and height > 1)))
    is_many = exceeds(request.total, larger(size(table.weight, 0), block_rows(request.dim)), lambda: op.Size(ids))
    if is_many is None:
        results = _at_once(request, table.checked_rows(ids), used, weights)
    else:
        ids = without_negatives(ids)
        (fetched,) = replaced_if(
            "bag_whole", is_many, [ids], lambda: [op.Unsqueeze(every_row(table.height, ids), [1])], INT64
        )
        rows = table.rows(fetched, INDEX_RULE)
        ways = (
            lambda: _in_tiles(request, op.Squeeze(rows, [1]), grid, ids, used, weights),
            lambda: _at_once(request, rows, used, weights),
        )
        results = choose("bag_many", is_many, *ways, dtype)
    if request.mode != MEAN:
        return results
    return divided(results, ints(grid[1]) if used is None else op.ReduceSum(cast(used, dtype), [1], keepdims=0), dtype)
