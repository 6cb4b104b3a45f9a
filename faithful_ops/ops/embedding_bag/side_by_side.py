"""The bags of several tables as one set of ragged bags, so that a model has one kernel and not one for each table.

Each table keeps its own Gather. The indices and the offsets are joined and checked together, and so are the rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from faithful_ops.onnx.checks import require, require_zero
from faithful_ops.onnx.control_flow import choose_all
from faithful_ops.onnx.graph import BOOL, INT32, INT64, cast, const, dtype_of, narrow_to, op
from faithful_ops.onnx.sizes import Size, arange, cut, ints, minus, pad_end, scalar, size
from faithful_ops.ops.embedding_bag.bags import MAX, MEAN, NO_PADDING, OFFSETS_RULE, Bags, divided, parted
from faithful_ops.ops.embedding_bag.fetching import block_rows, exceeds
from faithful_ops.ops.embedding_bag.maxima import bag_maxima
from faithful_ops.ops.embedding_bag.sums import several_bags
from faithful_ops.ops.embedding_bag.table import INDEX_RULE, Table, table_for
from faithful_ops.ops.embedding_bag.tiles import Gathered, Reader, among_kept, through
from faithful_ops.registry import kernel, own_op


@dataclass(frozen=True)
class Member:
    """One table's call."""

    ids: ir.Value
    offsets: ir.Value
    weights: ir.Value | None
    include_last_offset: bool


def joined(parts: Sequence[ir.Value]) -> ir.Value:
    return op.Concat(*parts, axis=0) if parts[1:] else parts[0]


def _starts(counts: ir.Value) -> ir.Value:
    return op.CumSum(counts, const(0), exclusive=1)


def _owners(starts: ir.Value, total: ir.Value, tables: int) -> ir.Value:
    """The table of each of `total` joined items, if those of table t begin at `starts[t]`."""
    marks = op.Expand(const([0]), op.Add(total, const([1])))
    marks = op.ScatterElements(marks, starts, const([0] + [1] * (tables - 1)), reduction="add")
    return cut(op.Cast(op.CumSum(marks, const(0)), to=INT32), 0, 0, -1)


class Batch:
    """The calls of some tables. Their indices are joined behind one more, whose position reads a row of zeros."""

    def __init__(self, members: Sequence[Member], dtype: ir.DataType) -> None:
        self.members, self.dtype = members, dtype
        self.sizes = [size(member.ids, 0) for member in members]
        self.counts, self.bag_counts = ints(*self.sizes), ints(*(size(member.offsets, 0) for member in members))
        fixed = [n for n in self.sizes if isinstance(n, int)]
        self.fixed_total = sum(fixed) if len(fixed) == len(members) else None
        self.offsets = joined([cast(member.offsets, INT64) for member in members])
        self.firsts, self.total = _starts(self.counts), op.ReduceSum(self.counts)
        self._first_bags = _starts(self.bag_counts)
        self._owners = _owners(self._first_bags, op.Shape(self.offsets), len(members)) if members[1:] else None

    def per_bag(self, by_table: ir.Value) -> ir.Value:
        return by_table if self._owners is None else op.GatherElements(by_table, self._owners)

    def bags(self, checked: ir.Value) -> Bags:
        """`checked` is the zero of the check on the indices. The indices past a last offset make one more bag."""
        starts = op.Add(self.offsets, self.per_bag(self.firsts))
        ends = cut(op.Concat(starts, self.total, axis=0), 0, 1)
        if self._owners is not None:  # The next table may have indices and no bag.
            ends = op.Min(ends, self.per_bag(op.Add(self.firsts, self.counts)))
        lengths = op.Sub(ends, starts)
        leading = op.GatherElements(op.Concat(self.offsets, const([0]), axis=0), self._first_bags)
        disorder = op.ReduceMax(op.Concat(op.Neg(lengths), op.Abs(leading), axis=0))
        return Bags(op.Add(starts, require_zero(op.Add(disorder, checked), OFFSETS_RULE, 1)), lengths)

    def weights(self) -> ir.Value | None:
        if all(member.weights is None for member in self.members):
            return None
        parts = (
            op.Expand(const([1], self.dtype), ints(count)) if x.weights is None else cast(x.weights, self.dtype)
            for x, count in zip(self.members, self.sizes, strict=True)
        )
        return op.Concat(const([0], self.dtype), *parts, axis=0)

    def gathered(self, dim: int, slots: ir.Value, read: Reader, bags: Bags, weights: ir.Value | None) -> Gathered:
        reader = through(slots, read)
        lazily = None if weights is None else lambda: weights
        count = size(self.offsets, 0)
        return Gathered(dim, self.dtype, count, self.fixed_total, slots, reader, lambda: reader, lazily, lambda: bags)

    def by_table(self, results: ir.Value) -> list[ir.Value]:
        parts = parted(results, self.bag_counts, len(self.members))
        return [cut(y, 0, 0, -1) if x.include_last_offset else y for x, y in zip(self.members, parts, strict=True)]


def within(ids: ir.Value, height: Size, least: int = 0) -> ir.Value:
    return op.Clip(ids, const(least), scalar(minus(height, 1)))


def _fetch(batch: Batch, tables: Sequence[Table], ids: Sequence[ir.Value], all_ids: ir.Value, dim: int) -> Any:
    """The indices that each table's Gather takes, and for each position its place among all the rows."""
    heights = [size(table.weight, 0) for table in tables]

    def in_order() -> ir.Value:
        return arange(op.Add(batch.total, const([1])))

    fit = all(
        isinstance(n, int) and isinstance(most, int) and n <= most for n, most in zip(batch.sizes, heights, strict=True)
    )
    if fit or (is_large := exceeds(batch.fixed_total, block_rows(dim), lambda: scalar(batch.total))) is None:
        return ids, in_order()

    def whole_where_shorter() -> list[ir.Value]:
        is_whole, counts = op.Greater(batch.counts, ints(*heights)), op.Min(batch.counts, ints(*heights))
        owners, narrow = _owners(batch.firsts, batch.total, len(tables)), op.Cast(all_ids, to=INT32)
        shifts = op.Cast(op.Sub(_starts(counts), op.Where(is_whole, const(0), batch.firsts)), to=INT32)
        positions = op.Range(const(0, INT32), op.Cast(scalar(batch.total), to=INT32), const(1, INT32))
        places = op.Add(
            op.Where(op.GatherElements(is_whole, owners), narrow, positions), op.GatherElements(shifts, owners)
        )
        fetched = op.ScatterElements(op.Expand(const([0]), op.ReduceSum(counts)), places, all_ids)
        slots = op.Add(op.Concat(const([-1], INT32), places, axis=0), const(1, INT32))
        return [fetched, counts, op.Cast(slots, to=INT64)]

    def as_they_come() -> list[ir.Value]:
        return [op.Identity(all_ids), op.Identity(batch.counts), in_order()]

    is_large = op.And(is_large, op.Greater(op.ReduceMax(op.Sub(batch.counts, ints(*heights)), keepdims=0), const(0)))
    fetched, counts, slots = choose_all("bag_fetch", is_large, whole_where_shorter, as_they_come, INT64)
    return parted(fetched, counts, len(tables)), slots


def _one_by_one(
    tables: list[Tensor], indices: list[Tensor], offsets: list[Tensor], weights: list[Any], *options: list[int]
) -> list[Tensor]:
    calls = zip(tables, indices, offsets, weights, *options, strict=True)
    return [
        torch.embedding_bag(
            table, i.long(), o.long(), False, mode, False, w, bool(last), None if padding < 0 else padding
        )[0]
        for table, i, o, w, last, mode, padding in calls
    ]


@own_op(
    "bags(Tensor[] tables, Tensor[] indices, Tensor[] offsets, Tensor?[] weights, int[] lasts, int[] modes, "
    "int[] paddings) -> Tensor[]",
    eager=_one_by_one,
)
def _traced_bags(
    tables: list[Tensor], _: Any, offsets: list[Tensor], __: Any, lasts: list[int], *___: Any
) -> list[Tensor]:
    """All or none of the modes are max, and the tables have one type."""
    calls = zip(tables, offsets, lasts, strict=True)
    return [table.new_empty((o.shape[0] - last, table.shape[1])) for table, o, last in calls]


@kernel(
    "faithful_ops::bags",
    family="embedding_bag",
    fixes="a kernel for each of many tables is slow to export, to load and to run",
    bound="that of each bag alone",
    takes_half=True,
)
def bags_side_by_side(
    tables: Sequence[ir.Value],
    indices: Sequence[ir.Value],
    offsets: Sequence[ir.Value],
    weights: Sequence[ir.Value | None],
    lasts: Sequence[int],
    modes: Sequence[int],
    paddings: Sequence[int],
) -> list[ir.Value]:
    """bags(Tensor[] tables, Tensor[] indices, Tensor[] offsets, Tensor?[] weights, int[] lasts, ...) -> Tensor[]"""
    sources, given = list(map(table_for, tables, indices)), [cast(x, INT64) for x in indices]
    dims, dtype = [int(str(table.dim)) for table in sources], sources[0].compute_type
    batch, dim = Batch(list(map(Member, indices, offsets, weights, map(bool, lasts))), dtype), max(dims)
    ids = [within(x, size(table.weight, 0)) for x, table in zip(given, sources, strict=True)]
    bags = batch.bags(require(op.Equal(all_ids := joined(ids), joined(given)), INDEX_RULE))
    fetched, slots = _fetch(batch, sources, ids, all_ids, dim)
    parts = (pad_end(table.rows(x), 1, dim - own) for table, x, own in zip(sources, fetched, dims, strict=True))
    rows, factors = op.Concat(const([[0] * dim], dtype), *parts, axis=0), batch.weights()
    if any(padding != NO_PADDING for padding in paddings):
        skipped = (op.Equal(x, const(padding)) for x, padding in zip(ids, paddings, strict=True))
        kept = op.Not(op.Concat(const([False], BOOL), *skipped, axis=0))
        bags, slots = (
            among_kept(Bags(op.Sub(bags.starts, const(1)), bags.lengths), kept),
            op.Compress(slots, kept, axis=0),
        )
        factors = factors and op.Compress(factors, kept, axis=0)
    gathered = batch.gathered(dim, slots, lambda places: op.Gather(rows, places), bags, factors)
    results = bag_maxima(gathered) if modes[0] == MAX else several_bags(gathered, bags)
    if MEAN in modes:
        results = divided(results, op.Mul(bags.lengths, batch.per_bag(const([mode == MEAN for mode in modes]))), dtype)
    by_table = batch.by_table(narrow_to(results, dtype_of(tables[0])))
    return [y if own == dim else cut(y, 1, 0, own) for y, own in zip(by_table, dims, strict=True)]
