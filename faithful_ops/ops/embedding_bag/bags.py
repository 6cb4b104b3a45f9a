"""What a call of embedding_bag asks for, and where each of its bags lies among the gathered rows."""

from dataclasses import dataclass

import onnx_ir as ir

from faithful_ops.ops.building.graph import BOOL, INT64, Size, cast, const, cut, ints, op, require_zero, size
from faithful_ops.ops.embedding_bag.table import Table

SUM, MEAN, MAX = range(3)
NO_PADDING = -1
RUN = 256
"""The most rows that are added one after another. A longer bag is summed in stages, which keeps its error small."""

OFFSETS_RULE = "embedding_bag: offsets must start at 0, never fall, and stay within indices"


@dataclass(frozen=True)
class Request:
    """The arguments of one call. `ids`, `offsets` and `weights` are 1-D."""

    table: Table
    ids: ir.Value
    offsets: ir.Value
    weights: ir.Value | None
    mode: int
    padding_idx: int
    include_last_offset: bool
    total: Size
    """The number of indices."""

    @property
    def dim(self) -> Size:
        return size(self.table.weight, 1)

    def bounds(self) -> ir.Value:
        """[bags + 1]: where each bag starts, and where the last one ends. A run fails here on bad offsets."""
        offsets = cast(self.offsets, INT64)
        bounds = op.Concat(offsets, ints(self.total), axis=0)
        falls = op.Sub(offsets, cut(bounds, 0, 1))
        worst = op.ReduceMax(op.Concat(falls, op.Abs(cut(offsets, 0, 0, 1)), const([0]), axis=0))
        return op.Add(offsets if self.include_last_offset else bounds, require_zero(worst, OFFSETS_RULE))


@dataclass(frozen=True)
class Bags:
    """Bag b holds the rows from `starts[b]` to `starts[b] + lengths[b]`."""

    starts: ir.Value
    lengths: ir.Value

    @classmethod
    def between(cls, bounds: ir.Value) -> "Bags":
        starts = cut(bounds, 0, 0, -1)
        return cls(starts, op.Sub(cut(bounds, 0, 1), starts))


def without_padding(request: Request) -> tuple[ir.Value, ir.Value | None, Bags]:
    """The ids that are not padding, their weights, and the bags among them."""
    ids, weights, bounds = cast(request.ids, INT64), request.weights, request.bounds()
    if request.padding_idx == NO_PADDING:
        return ids, weights, Bags.between(bounds)
    kept = op.Not(op.Equal(ids, const(request.padding_idx)))
    kept_before = op.CumSum(op.Concat(const([0]), cast(kept, INT64), axis=0), const(0))
    # One more item, which is dropped again, spares Compress an input of length 0. Some runtimes mishandle that.
    kept = op.Concat(kept, const([False], BOOL), axis=0)
    ids = op.Compress(op.Concat(ids, const([0]), axis=0), kept, axis=0)
    if weights is not None:
        weights = op.Compress(op.Concat(weights, const([0], request.table.compute_type), axis=0), kept, axis=0)
    return ids, weights, Bags.between(op.GatherElements(kept_before, bounds))


def longest(lengths: ir.Value, least: int = 0) -> ir.Value:
    """[1]: the greatest of the lengths, and at least `least`."""
    return op.ReduceMax(op.Concat(lengths, const([least]), axis=0))


def spread(rows: ir.Value, chosen: ir.Value, dim: Size, dtype: ir.DataType) -> ir.Value:
    """[bags, dim]: the rows in turn for the bags that are chosen, and zeros for the others."""
    flags = cast(chosen, INT64)
    return op.Gather(op.Concat(zero_rows(1, dim, dtype), rows, axis=0), op.Mul(op.CumSum(flags, const(0)), flags))


def zero_rows(count: Size, dim: Size, dtype: ir.DataType) -> ir.Value:
    return op.ConstantOfShape(ints(count, dim), value=ir.tensor([0], dtype))


def divided(sums: ir.Value, counts: ir.Value, dtype: ir.DataType) -> ir.Value:
    """Each bag's mean. That of an empty bag is 0."""
    return op.Div(sums, op.Unsqueeze(op.Max(op.Cast(counts, to=dtype), const(1, dtype)), [1]))
