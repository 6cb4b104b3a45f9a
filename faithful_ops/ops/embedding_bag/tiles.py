"""Reducing ragged bags in a bounded number of dense tiles."""

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from faithful_ops.ops.building.control_flow import loop, subgraph
from faithful_ops.ops.building.graph import BOOL, INT64, Size, arange, const, cut, ints, op, reshape, scalar, size

# A tile of this many values stays in cache between the Gather and the reduction.
TILE_VALUES = 2**18
# Larger inputs get larger tiles, so that the number of tiles is bounded.
TILES_PER_INPUT = 16


@dataclass(frozen=True)
class Bags:
    """Bag b holds `ids[starts[b] : starts[b] + lengths[b]]`. All three are 1-D INT64."""

    ids: ir.Value
    starts: ir.Value
    lengths: ir.Value


@dataclass(frozen=True)
class Tile:
    starts: ir.Value
    """[bags, 1]"""
    lengths: ir.Value
    """[bags, 1]"""
    width: ir.Value
    """[1]: the longest length, and at least 1."""


def reduce_in_tiles(
    name: str, bags: Bags, dim: Size, reduce: Callable[[Tile], ir.Value], dtype: ir.DataType
) -> ir.Value:
    """[bags, dim], from `reduce` run on groups of bags of similar length.

    Bags go longest first, and a tile takes as many as fit its budget when padded to the first.
    So either a tile is half full or the length halves after it: padding and passes stay bounded.
    """
    # One more, empty bag spares TopK and the Loop the case of no bags at all.
    lengths, starts = (op.Concat(x, const([0]), axis=0) for x in (bags.lengths, bags.starts))
    count = size(lengths, 0)
    lengths, order = op.TopK(lengths, count, axis=0)
    starts = op.GatherElements(starts, order)
    # With a budget of `count` or more, copying the finished rows on each pass costs no more than the rows.
    budget = op.Max(
        op.Div(const([TILE_VALUES]), op.Max(ints(dim), const([1]))),
        op.Div(size(bags.ids, 0), const([TILES_PER_INPUT])),
        count,
    )

    def one_tile(_step: ir.Value, _more: ir.Value, finished: ir.Value) -> list[ir.Value]:
        first = size(finished, 0)
        width = op.Max(op.Gather(lengths, first), const([1]))
        last = op.Add(first, op.Max(op.Div(budget, width), const([1])))
        columns = (op.Unsqueeze(cut(x, 0, first, last), [1]) for x in (starts, lengths))
        more = op.Less(scalar(last), scalar(count))
        finished = op.Concat(finished, reduce(Tile(next(columns), next(columns), width)), axis=0)
        more.dtype, more.shape, finished.dtype = BOOL, ir.Shape([]), dtype
        return [more, finished]

    body = subgraph(
        name,
        one_tile,
        ir.val(f"{name}_step", INT64, []),
        ir.val(f"{name}_more", BOOL, []),
        ir.val(f"{name}_finished", dtype, [None, None]),
    )
    nothing = op.ConstantOfShape(ints(0, dim), value=ir.tensor([0], dtype))
    (by_length,) = loop(scalar(count), [nothing], body)
    place = op.ScatterElements(order, order, arange(count))
    return op.Gather(by_length, cut(place, 0, 0, -1))


def take(values: ir.Value, positions: ir.Value) -> ir.Value:
    """`values[positions]` for 1-D values. Gather is seven times slower when each item is one number."""
    return reshape(op.GatherElements(values, op.Reshape(positions, [-1])), op.Shape(positions))
