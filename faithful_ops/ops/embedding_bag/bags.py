"""What a call of embedding_bag asks for, and where each of its bags lies among the gathered rows."""

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from faithful_ops.onnx.checks import require_zero
from faithful_ops.onnx.graph import INT64, cast, const, node_of, op
from faithful_ops.onnx.marks import NEVER_EMPTY
from faithful_ops.onnx.sizes import Size, cut, ints
from faithful_ops.ops.embedding_bag.table import Table

SUM, MEAN, MAX = range(3)
NO_PADDING = -1
RUN = 256
"""The most rows that are added one after another. A longer bag is summed in stages, which keeps its error small."""

OFFSETS_RULE = "embedding_bag: offsets must start at 0, never fall, and stay within indices"


@dataclass(frozen=True)
class Bags:
    """Bag b holds the rows from `starts[b]` to `starts[b] + lengths[b]`."""

    starts: ir.Value
    lengths: ir.Value

    def shaped(self, shape: ir.Value) -> "Bags":
        return Bags(op.Reshape(self.starts, shape), op.Reshape(self.lengths, shape))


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
        return self.table.dim

    def lengths_and_disorder(self) -> tuple[ir.Value, ir.Value]:
        """The length that each offset starts, and [1]: a number that is 0 unless the offsets break their rule."""
        offsets = cast(self.offsets, INT64)
        lengths = op.Sub(cut(op.Concat(offsets, ints(self.total), axis=0), 0, 1), offsets)
        return lengths, op.ReduceMax(op.Concat(op.Neg(lengths), op.Abs(cut(offsets, 0, 0, 1)), const([0]), axis=0))

    def bags(self, first: int = 0) -> Bags:
        """The bags, if the first index has the position `first`. Bad offsets fail a run before it has the starts."""
        lengths, disorder = self.lengths_and_disorder()
        starts = op.Add(cast(self.offsets, INT64), require_zero(disorder, OFFSETS_RULE, first))
        return (
            Bags(cut(starts, 0, 0, -1), cut(lengths, 0, 0, -1)) if self.include_last_offset else Bags(starts, lengths)
        )


def longest(lengths: ir.Value, least: int = 0) -> ir.Value:
    """[1]: the greatest of the lengths, and at least `least`."""
    return op.ReduceMax(op.Concat(lengths, const([least]), axis=0))


def parted(x: ir.Value, sizes: ir.Value, count: int) -> list[ir.Value]:
    if count == 1:
        return [x]
    # The exporter learns the number of results from an attribute that ONNX forbids beside the sizes.
    parts = op.Split(x, sizes, num_outputs=count)
    del node_of(parts[0]).attributes["num_outputs"]
    return list(parts)


def divided(sums: ir.Value, counts: ir.Value, dtype: ir.DataType) -> ir.Value:
    """Each bag's mean. That of an empty bag is 0."""
    return op.Div(sums, op.Unsqueeze(op.Max(op.Cast(counts, to=dtype), const(1, dtype)), [1]))


def reduced(reduce: Callable[..., ir.Value], x: ir.Value, axis: int) -> ir.Value:
    """x without an axis that has at least one item. Saying so spares a Squeeze, which at a branch's end is a copy."""
    result = reduce(x, [axis], keepdims=0)
    node_of(result).meta[NEVER_EMPTY] = True
    return result
