"""Ragged bags, padded to rectangles that a plain reduction can take.

Many fetched rows do not stay in cache, so they are passed over only once more: some bags at a time are copied into a
tile that does stay in cache, and are reduced there.
"""

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from faithful_ops.onnx.context import branches_are_cheap
from faithful_ops.onnx.control_flow import choose, iterate, stack
from faithful_ops.onnx.graph import BOOL, INT32, INT64, cast, const, op
from faithful_ops.onnx.sizes import Size, arange, cut, ints, larger, plus, reshape, scalar, shares, size
from faithful_ops.ops.embedding_bag.bags import NO_PADDING, Bags, Request
from faithful_ops.ops.embedding_bag.fetching import TILES_WORTH_A_LOOP, block_rows, every_row, may_exceed, tile_rows
from faithful_ops.ops.embedding_bag.table import INDEX_RULE, checking, without_negatives

ZERO_ROW = 0
"""The position of the row of zeros. It comes first, so that a product with 0 or 1 can send a slot there."""
_SLOTS_PER_BAG = 16
"""Sorting a bag, and putting its result back in order, takes as long as so many slots of padding."""
_SLOTS_PER_WIDE_ROW = 3
"""Sorted bags read their rows out of order. A row of at least _WIDE items then takes as long as so many slots."""
_WIDE = 32


Reader = Callable[[ir.Value], ir.Value]
"""Gives the rows at some positions."""


@dataclass(frozen=True)
class Gathered:
    """The indices of some bags without their padding, their rows and weights, and at the start of each a zero."""

    dim: Size
    dtype: ir.DataType
    count: Size
    """The number of offsets."""
    total: Size | None
    """The number of indices, where it is at hand."""
    ids: ir.Value
    near: Reader
    """It serves if all the bags together have no more slots than a block."""
    far: Callable[[], Reader]
    weights: Callable[[], ir.Value] | None
    bags: Callable[[], Bags]
    """These three are called inside branches, so that a small input pays only for what its own branch needs."""
    rows: ir.Value | None = None
    """All that `near` reads, in order."""
    is_near: Callable[[], ir.Value] | None = None
    """Whether `near` serves for any number of slots. None if it is no quicker than `far`."""

    def fits_in_cache(self, count: Size, width: ir.Value) -> ir.Value:
        """Whether so many bags, padded to `width`, are best taken as one tile."""
        most = op.Mul(ints(tile_rows(self.dim)), const([TILES_WORTH_A_LOOP]))
        return op.LessOrEqual(op.Mul(ints(count), width), most)

    def are_even(self, bags: Bags, width: ir.Value) -> ir.Value:
        """Whether it is quicker to pad all the bags to `width` than to sort them by length."""
        slots = op.Sub(width, const([_SLOTS_PER_BAG]))
        per_row = 1 if isinstance(self.dim, int) and self.dim < _WIDE else _SLOTS_PER_WIDE_ROW
        return op.LessOrEqual(op.Mul(size(bags.lengths, 0), slots), op.Mul(ints(size(self.ids, 0)), const([per_row])))

    def bags_per_tile(self, bags: Bags, width: ir.Value, least: int) -> ir.Value:
        """The share of each of some equal tiles, if all the bags are padded to `width`."""
        # About half of such a tile is padding, so twice the slots are needed to pay for a pass of the Loop.
        slots = op.Mul(ints(tile_rows(self.dim)), const([2]))
        count, fitting = ints(size(bags.lengths, 0)), op.Max(op.Div(slots, width), const([least]))
        return shares(count, op.Max(op.Div(count, fitting), const([1])))


def through(places: ir.Value, read: Reader) -> Reader:
    """For rows that do not lie in the order of the positions."""
    # Gather makes a call for each item that it copies, which GatherElements does not.
    return lambda at: read(op.Reshape(op.GatherElements(places, op.Reshape(at, [-1])), op.Shape(at), allowzero=1))


def among_kept(bags: Bags, kept: ir.Value) -> Bags:
    """Bags that count from the first index, as they lie once only the `kept` positions are left."""
    kept_before = op.CumSum(cast(kept, INT64), const(0))
    starts, ends = (op.GatherElements(kept_before, x) for x in (bags.starts, op.Add(bags.starts, bags.lengths)))
    return Bags(starts, op.Sub(ends, starts))


def _with_first_row_cleared(request: Request, ids: ir.Value, count: str | int) -> ir.Value:
    """Where a Concat would copy all the rows, a runtime can do this scatter in place, if it sees their number."""
    rows, dtype = request.table.rows(ids, INDEX_RULE), request.table.compute_type
    rows.dtype, rows.shape = dtype, ir.Shape([count, request.dim if isinstance(request.dim, int) else None])
    place, zeros = (op.Expand(x, ints(1, request.dim)) for x in (const(ZERO_ROW), const(0, dtype)))
    return op.ScatterElements(rows, place, zeros)


def gather(request: Request, name: str) -> Gathered:
    """`name` is that of the indices, and goes into the name of the number of rows."""
    table, has_padding, given = request.table, request.padding_idx != NO_PADDING, cast(request.ids, INT64)
    # One more index makes a place for the row of zeros.
    ids = op.Concat(const([-1 if branches_are_cheap() else 0]), without_negatives(given), axis=0)
    if has_padding:
        kept = op.Concat(const([True], BOOL), op.Not(op.Equal(given, const(request.padding_idx))), axis=0)
        ids = op.Compress(ids, kept, axis=0)
    most = larger(size(table.weight, 0), block_rows(request.dim))
    may_be_many = may_exceed(request.total, most)
    count: str | int = f"rows_of_{name}_in_{table.weight.name}{f'_without_{request.padding_idx}' * has_padding}"
    fetched = ids
    if may_be_many:
        # As `replaced_if`, but a count of passes takes the smallest request one node less than a condition.
        passes = op.Div(op.Size(ids), scalar(plus(most, 1)))
        (fetched,) = iterate(
            "bag_whole", passes, lambda *_: (const(False, BOOL), every_row(table.height, ids, -1)), (ids, INT64)
        )
    elif isinstance(request.total, int) and not has_padding:
        count = request.total + 1
    rows = _with_first_row_cleared(request, fetched, count)

    def near(at: ir.Value) -> ir.Value:
        return op.Gather(rows, at)

    def far() -> Reader:
        if not may_be_many:
            return near
        is_whole = op.Greater(passes, const(0))
        places = choose("bag_places", is_whole, lambda: op.Add(ids, const(1)), lambda: arange(op.Size(ids)), INT64)
        return through(places, lambda at: checking(near(at)))

    def weights() -> ir.Value:
        every = op.Concat(const([0], table.compute_type), request.weights, axis=0)
        return op.Compress(every, kept, axis=0) if has_padding else every

    def bags() -> Bags:
        return among_kept(request.bags(), kept) if has_padding else request.bags(first=1)

    # Any number of indices can follow a last offset, however small the bags are.
    return Gathered(
        request.dim,
        table.compute_type,
        size(request.offsets, 0),
        request.total,
        ids,
        far() if request.include_last_offset else near,
        far,
        None if request.weights is None else weights,
        bags,
        rows,
        (lambda: op.Equal(passes, const(0))) if may_be_many and not request.include_last_offset else None,
    )


def in_order(
    gathered: Gathered, bags: Bags, each: ir.Value, layout: ir.Value, reduce: Callable[[Bags], ir.Value]
) -> ir.Value:
    """[bags, dim], from `reduce` of `each` neighbouring bags at a time. Their values come shaped as `layout`.

    They are int32, and there must be at least one bag. Empty ones fill up the last tile.
    """
    count = ints(size(bags.lengths, 0))
    tiles = shares(count, each)
    padded = op.Mul(tiles, each)
    empty = op.Expand(const([0], INT32), op.Sub(padded, count))
    tiled = Bags(*(op.Concat(x, empty, axis=0) for x in (bags.starts, bags.lengths))).shaped(ints(tiles, each))

    def one_tile(turn: ir.Value) -> ir.Value:
        # The layout is given here, and not once outside, because a Gather by `turn` keeps spare axes on OpenCV.
        return reduce(Bags(op.Gather(tiled.starts, turn), op.Gather(tiled.lengths, turn)).shaped(layout))

    stacked = stack("bag_neighbours", scalar(tiles), one_tile, gathered.dtype)
    return cut(reshape(stacked, padded, gathered.dim), 0, 0, count)


def by_length(gathered: Gathered, bags: Bags, reduce: Callable[[Bags, ir.Value], ir.Value]) -> ir.Value:
    """[bags, dim], from `reduce(some bags, the greatest of their lengths)`. There must be at least one bag.

    The bags are taken longest first, as many at a time as fill a tile. The padding of all tiles together is then no
    more than ln(longest length) tiles.
    """
    count, dim, tile = ints(size(bags.lengths, 0)), gathered.dim, ints(tile_rows(gathered.dim))
    lengths, order = op.TopK(bags.lengths, count)
    starts, widths = op.GatherElements(bags.starts, order), op.Max(lengths, const(1))
    # A Loop stacks only results of one shape, so each tile's are padded to as many as a tile of average bags has.
    most = op.Min(op.Add(op.Div(op.Mul(tile, count), op.Add(ints(size(gathered.ids, 0)), count)), const([1])), count)
    ends = op.Min(op.Add(arange(count), op.Min(op.Max(op.Div(tile, widths), const(1)), most)), count)

    def one_tile(_: ir.Value, first: ir.Value) -> list[ir.Value]:
        end = op.Gather(ends, first)
        results = reduce(Bags(cut(starts, 0, first, end), cut(lengths, 0, first, end)), op.Gather(widths, first))
        taken = op.Sub(end, first)
        results = op.Pad(results, op.Concat(const([0, 0]), op.Sub(most, taken), const([0]), axis=0))
        results.dtype, taken.dtype = gathered.dtype, INT64
        return [op.Squeeze(op.Less(end, count)), end, results, taken]

    # The last end is `count` too. A runtime keeps a Loop off the GPU if all its inputs come from shapes.
    _, stacked, taken = iterate("bag_tile", op.Gather(ends, const(-1)), one_tile, (const([0]), INT64))
    is_result = op.Reshape(op.Less(arange(most), taken), [-1])
    places = op.Compress(arange(size(is_result, 0)), is_result, axis=0)
    return op.Gather(reshape(stacked, size(is_result, 0), dim), op.ScatterElements(places, order, places))
