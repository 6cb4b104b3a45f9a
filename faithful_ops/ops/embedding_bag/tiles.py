"""Ragged bags, padded to rectangles that a plain reduction can take.

The table is read by one Gather in the main graph, because a quantiser shrinks no table that a branch or a Loop reads.
Many rows do not stay in cache, so they are passed over only once more: some bags at a time are copied into a tile
that does stay in cache, and are reduced there.
"""

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from faithful_ops.onnx.control_flow import iterate, stack
from faithful_ops.onnx.graph import BOOL, INT64, cast, const, op, typed
from faithful_ops.onnx.sizes import Size, arange, cut, ints, reshape, scalar, shares, size
from faithful_ops.ops.embedding_bag.bags import NO_PADDING, Bags, Request, reduced
from faithful_ops.ops.embedding_bag.table import INDEX_RULE, without_negatives

ZERO_ROW = 0
"""The position of the row of zeros. It comes first, so that a product with 0 or 1 can send a slot there."""
_TILE_ITEMS = 2**18
"""So many float32 items fit in a core's second-level cache."""
_TILES_WORTH_A_LOOP = 5
_SLOTS_PER_BAG = 16
"""Sorting a bag, and putting its result back in order, takes as long as so many slots of padding."""
_SLOTS_PER_WIDE_ROW = 3
"""Sorted bags read their rows out of order. A row of at least _WIDE items then takes as long as so many slots."""
_WIDE = 32


@dataclass(frozen=True)
class Gathered:
    """The indices of a request without its padding, their rows and weights, and at the start of each a zero."""

    request: Request
    ids: ir.Value
    rows: ir.Value
    weights: Callable[[], ir.Value] | None
    bags: Callable[[], Bags]
    """These two are called inside branches, so that a small input pays only for what its own branch needs."""

    def has_bad_index(self) -> ir.Value:
        return op.GreaterOrEqual(reduced(op.ReduceMax, self.ids, 0), self.request.table.height)

    def tile_rows(self) -> Size:
        dim = self.request.dim
        if isinstance(dim, int):
            return max(_TILE_ITEMS // max(dim, 1), 1)
        return op.Max(op.Div(const([_TILE_ITEMS]), op.Max(dim, const([1]))), const([1]))

    def fits_in_cache(self, count: Size, width: ir.Value) -> ir.Value:
        """Whether so many bags, padded to `width`, are best taken as one tile."""
        most = op.Mul(ints(self.tile_rows()), const([_TILES_WORTH_A_LOOP]))
        return op.LessOrEqual(op.Mul(ints(count), width), most)

    def are_even(self, bags: Bags, width: ir.Value) -> ir.Value:
        """Whether it is quicker to pad all the bags to `width` than to sort them by length."""
        dim, slots = self.request.dim, op.Sub(width, const([_SLOTS_PER_BAG]))
        per_row = 1 if isinstance(dim, int) and dim < _WIDE else _SLOTS_PER_WIDE_ROW
        return op.LessOrEqual(op.Mul(size(bags.lengths, 0), slots), op.Mul(size(self.rows, 0), const([per_row])))

    def bags_per_tile(self, bags: Bags, width: ir.Value, least: int) -> ir.Value:
        """The share of each of some equal tiles, if all the bags are padded to `width`."""
        # About half of such a tile is padding, so twice the slots are needed to pay for a pass of the Loop.
        slots = op.Mul(ints(self.tile_rows()), const([2]))
        count, fitting = ints(size(bags.lengths, 0)), op.Max(op.Div(slots, width), const([least]))
        return shares(count, op.Max(op.Div(count, fitting), const([1])))


def _with_first_row_cleared(request: Request, ids: ir.Value, count: str | int) -> ir.Value:
    """Where a Concat would copy all the rows, a runtime can do this scatter in place, if it sees their number."""
    rows, dtype = request.table.rows(ids, INDEX_RULE), request.table.compute_type
    rows.dtype, rows.shape = dtype, ir.Shape([count, request.dim if isinstance(request.dim, int) else None])
    place, zeros = (op.Expand(x, ints(1, request.dim)) for x in (const(ZERO_ROW), const(0, dtype)))
    return op.ScatterElements(rows, place, zeros)


def gather(request: Request, name: str) -> Gathered:
    """`name` is that of the indices, and goes into the name of the number of rows."""
    # One more index makes a place for the row of zeros.
    ids = without_negatives(typed(op.Concat(const([0]), cast(request.ids, INT64), axis=0), INT64))

    def all_weights() -> ir.Value:
        return op.Concat(const([0], request.table.compute_type), request.weights, axis=0)

    if request.padding_idx == NO_PADDING:
        count = request.total + 1 if isinstance(request.total, int) else f"rows_of_{name}"
        rows, weights = _with_first_row_cleared(request, ids, count), None if request.weights is None else all_weights
        return Gathered(request, ids, rows, weights, lambda: request.bags(first=1))

    is_used = op.Not(op.Equal(cast(request.ids, INT64), const(request.padding_idx)))
    kept = op.Concat(const([True], BOOL), is_used, axis=0)
    ids = op.Compress(ids, kept, axis=0)
    rows = _with_first_row_cleared(request, ids, f"rows_of_{name}_without_{request.padding_idx}")

    def kept_bags() -> Bags:
        bags, kept_before = request.bags(), op.CumSum(cast(kept, INT64), const(0))
        starts, ends = (op.GatherElements(kept_before, x) for x in (bags.starts, op.Add(bags.starts, bags.lengths)))
        return Bags(starts, op.Sub(ends, starts))

    weights = None if request.weights is None else lambda: op.Compress(all_weights(), kept, axis=0)
    return Gathered(request, ids, rows, weights, kept_bags)


def in_order(
    gathered: Gathered, bags: Bags, each: ir.Value, layout: ir.Value, reduce: Callable[[Bags], ir.Value]
) -> ir.Value:
    """[bags, dim], from `reduce` of `each` neighbouring bags at a time. Their values come shaped as `layout`.

    There must be at least one bag. Empty ones fill up the last tile.
    """
    count = ints(size(bags.lengths, 0))
    tiles = shares(count, each)
    padded = op.Mul(tiles, each)
    empty = op.Expand(const([0]), op.Sub(padded, count))
    tiled = Bags(*(op.Concat(x, empty, axis=0) for x in (bags.starts, bags.lengths))).shaped(ints(tiles, each))

    def one_tile(turn: ir.Value) -> ir.Value:
        # The layout is given here, and not once outside, because a Gather by `turn` keeps spare axes on OpenCV.
        return reduce(Bags(op.Gather(tiled.starts, turn), op.Gather(tiled.lengths, turn)).shaped(layout))

    stacked = stack("bag_neighbours", scalar(tiles), one_tile, gathered.request.table.compute_type)
    return cut(reshape(stacked, padded, gathered.request.dim), 0, 0, count)


def by_length(gathered: Gathered, bags: Bags, reduce: Callable[[Bags, ir.Value], ir.Value]) -> ir.Value:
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
