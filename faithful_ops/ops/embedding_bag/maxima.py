"""The maxima of bags, by eager's strict `>`: a NaN stays if it comes first, and is passed over later."""

import math

import onnx_ir as ir

from faithful_ops.onnx.context import target_suffers
from faithful_ops.onnx.control_flow import choose
from faithful_ops.onnx.graph import const, op
from faithful_ops.onnx.sizes import Size, arange, cut, size
from faithful_ops.onnx.target import Fault
from faithful_ops.ops.embedding_bag.bags import Bags, longest, reduced
from faithful_ops.ops.embedding_bag.fetching import in_pieces
from faithful_ops.ops.embedding_bag.tiles import ZERO_ROW, Gathered, Reader, by_length


def any_nonfinite(x: ir.Value) -> ir.Value:
    """True if x holds a NaN or an infinity, and at times when its sum overflows."""
    total = op.ReduceSum(x, keepdims=0)
    return op.IsNaN(op.Sub(total, total))


def without_nan(rows: ir.Value, dtype: ir.DataType) -> ir.Value:
    return op.Where(op.IsNaN(rows), const(-math.inf, dtype), rows)


def dense_maxima(rows: ir.Value, dtype: ir.DataType, source: ir.Value | None = None) -> ir.Value:
    """Over axis 1 of [bags, length, dim]. `source` has the same values, if it is quicker to search for a NaN."""

    def with_nan() -> ir.Value:
        first = op.Gather(rows, const(0), axis=1)
        return op.Where(op.IsNaN(first), first, op.ReduceMax(without_nan(rows, dtype), [1], keepdims=0))

    if target_suffers(Fault.READING_BACK_WAITS):
        return with_nan()
    # Looking for NaN is several times slower than the maximum, so it is done only if there can be one.
    may_have_nan = any_nonfinite(rows if source is None else source)
    return choose("bag_nan", may_have_nan, with_nan, lambda: reduced(op.ReduceMax, rows, 1), dtype)


def maxima_in_pieces(width: ir.Value, total: Size | None, dim: Size, of_slots: Reader, dtype: ir.DataType) -> ir.Value:
    """Each piece starts with the bag's first row, so that only a NaN there wins."""

    def piece(first: ir.Value, count: ir.Value) -> ir.Value:
        return of_slots(op.Concat(const([0]), op.Add(arange(count), first), axis=0))

    return in_pieces(width, total, dim, piece, dtype, op.Max, -math.inf)


def bag_maxima(gathered: Gathered) -> ir.Value:
    """[bags, dim], for ragged bags on a target on which a branch or a Loop is cheap."""
    dtype, bags = gathered.dtype, gathered.bags()

    def of_slots(read: Reader, some: Bags, slots: ir.Value, source: ir.Value | None = None) -> ir.Value:
        # A short bag repeats its last row, which changes no maximum. An empty one has only the row of zeros.
        lasts = op.Where(
            op.Equal(some.lengths, const(0)), const(ZERO_ROW), op.Add(some.starts, op.Sub(some.lengths, const(1)))
        )
        positions = op.Min(op.Add(op.Unsqueeze(some.starts, [1]), slots), op.Unsqueeze(lasts, [1]))
        return dense_maxima(read(positions), dtype, source)

    width = longest(bags.lengths, 1)

    def at_once() -> ir.Value:
        if isinstance(gathered.count, int) and gathered.count > 1:
            return of_slots(gathered.near, bags, arange(width), gathered.rows)
        # Not every runtime takes the maxima of no bags, so there is one more, which is empty.
        more = Bags(*(op.Concat(x, const([0]), axis=0) for x in (bags.starts, bags.lengths)))
        return cut(of_slots(gathered.near, more, arange(width), gathered.rows), 0, 0, -1)

    def in_tiles() -> ir.Value:
        read = gathered.far()

        def of_tile(some: Bags, most: ir.Value) -> ir.Value:
            return maxima_in_pieces(
                most, gathered.total, gathered.dim, lambda slots: of_slots(read, some, slots), dtype
            )

        return by_length(gathered, bags, of_tile)

    return choose("bag_tiles", gathered.fits_in_cache(size(bags.lengths, 0), width), at_once, in_tiles, dtype)
