"""Ragged bags, padded to rectangles that a plain reduction can take.

The table is read by one Gather in the main graph, because a quantiser shrinks no table that a branch or a Loop reads.
Many rows do not stay in cache, so they are passed over only once more: bags of like length are copied into a tile
that does stay in cache, and are reduced there.
"""

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from faithful_ops.ops.building.control_flow import iterate
from faithful_ops.ops.building.graph import BOOL, INT64, Size, arange, cast, const, cut, ints, op, reshape, size
from faithful_ops.ops.embedding_bag.bags import NO_PADDING, Bags, Request

ZERO_ROW = -1
"""The position of the row of zeros."""
_TILE_ITEMS = 2**18
"""So many float32 items fit in a core's second-level cache."""
_TILES_WORTH_SORTING = 5
"""Sorting the bags, and putting the results back in order, takes as long as reducing a few tiles."""


@dataclass(frozen=True)
class Gathered:
    """The rows of a request without its padding, their weights, and at the end of each a zero."""

    request: Request
    rows: ir.Value
    weights: Callable[[], ir.Value] | None
    bags: Callable[[], Bags]
    """These two are called inside branches, so that a small input pays only for what its own branch needs."""

    def tile_rows(self) -> Size:
        dim = self.request.dim
        if isinstance(dim, int):
            return max(_TILE_ITEMS // max(dim, 1), 1)
        return op.Max(op.Div(const([_TILE_ITEMS]), op.Max(dim, const([1]))), const([1]))

    def fits_in_cache(self, bags: Bags, width: ir.Value) -> ir.Value:
        """Whether all the bags, padded to `width`, are best taken as one tile."""
        most = op.Mul(ints(self.tile_rows()), const([_TILES_WORTH_SORTING]))
        return op.LessOrEqual(op.Mul(size(bags.lengths, 0), width), most)


def _with_last_row_cleared(request: Request, ids: ir.Value, count: str | int) -> ir.Value:
    """Where a Concat would copy all the rows, a runtime can do this scatter in place, if it sees their number."""
    rows, dtype = request.table.checked_rows(ids), request.table.compute_type
    rows.dtype, rows.shape = dtype, ir.Shape([count, request.dim if isinstance(request.dim, int) else None])
    place, zeros = (op.Expand(x, ints(1, request.dim)) for x in (const(ZERO_ROW), const(0, dtype)))
    return op.ScatterElements(rows, place, zeros)


def gather(request: Request, name: str) -> Gathered:
    """`name` is that of the indices, and goes into the name of the number of rows."""
    # One more index makes room for the row of zeros.
    ids = op.Concat(cast(request.ids, INT64), const([0]), axis=0)
    ids.dtype = INT64

    def all_weights() -> ir.Value:
        return op.Concat(request.weights, const([0], request.table.compute_type), axis=0)

    if request.padding_idx == NO_PADDING:
        count = request.total + 1 if isinstance(request.total, int) else f"rows_of_{name}"
        rows, weights = _with_last_row_cleared(request, ids, count), None if request.weights is None else all_weights
        return Gathered(request, rows, weights, lambda: Bags.between(request.bounds()))

    is_used = op.Not(op.Equal(cast(request.ids, INT64), const(request.padding_idx)))
    kept = op.Concat(is_used, const([True], BOOL), axis=0)
    rows = _with_last_row_cleared(
        request, op.Compress(ids, kept, axis=0), f"rows_of_{name}_without_{request.padding_idx}"
    )

    def kept_bags() -> Bags:
        kept_before = op.CumSum(cast(kept, INT64), const(0), exclusive=1)
        return Bags.between(op.GatherElements(kept_before, request.bounds()))

    weights = None if request.weights is None else lambda: op.Compress(all_weights(), kept, axis=0)
    return Gathered(request, rows, weights, kept_bags)


def by_tiles(gathered: Gathered, bags: Bags, reduce: Callable[[Bags, ir.Value], ir.Value]) -> ir.Value:
    """[bags, dim], from `reduce(some bags, the greatest of their lengths)`. There must be at least one bag.

    The bags are taken longest first, as many at a time as fill a tile. The padding of all tiles together is then no
    more than ln(longest length) tiles.
    """
    count, dim, tile = ints(size(bags.lengths, 0)), gathered.request.dim, ints(gathered.tile_rows())
    lengths, order = op.TopK(bags.lengths, count)
    starts, widths = op.GatherElements(bags.starts, order), op.Max(lengths, const(1))
    # A Loop stacks only results of one shape, so each tile's are padded to as many as a tile of average bags has.
    most = op.Min(op.Add(op.Div(op.Mul(tile, count), op.Add(size(gathered.rows, 0), count)), const([1])), count)
    ends = op.Min(op.Add(arange(count), op.Min(op.Max(op.Div(tile, widths), const(1)), most)), count)

    def one_tile(_: ir.Value, first: ir.Value) -> list[ir.Value]:
        end = op.Gather(ends, first)
        results = reduce(Bags(cut(starts, 0, first, end), cut(lengths, 0, first, end)), op.Gather(widths, first))
        taken = op.Sub(end, first)
        results = op.Pad(results, op.Concat(const([0, 0]), op.Sub(most, taken), const([0]), axis=0))
        results.dtype, taken.dtype = gathered.request.table.compute_type, INT64
        return [op.Squeeze(op.Less(end, count)), end, results, taken]

    # The last end is `count` too. A runtime keeps a Loop off the GPU if all its inputs come from shapes.
    _, stacked, taken = iterate("bag_tile", op.Gather(ends, const(-1)), one_tile, (const([0]), INT64))
    is_result = op.Reshape(op.Less(arange(most), taken), [-1])
    places = op.Compress(arange(size(is_result, 0)), is_result, axis=0)
    return op.Gather(reshape(stacked, size(is_result, 0), dim), op.ScatterElements(places, order, places))
