"""Ragged bags for a device that is slow to answer the host: each row is scattered onto its bag.

No size here depends on data, and there is no branch or Loop, so the device never has to report back. Positions are
int32, which every such device has. One spare bag at the end takes the rows that belong to none.
"""

import math

import onnx_ir as ir

from faithful_ops.onnx.checks import nan_unless
from faithful_ops.onnx.context import target_suffers
from faithful_ops.onnx.graph import INT32, INT64, cast, const, op
from faithful_ops.onnx.sizes import Size, cut, ints, plus, scalar, size
from faithful_ops.onnx.target import Fault
from faithful_ops.ops.embedding_bag.bags import MEAN, NO_PADDING, RUN, Request, divided
from faithful_ops.ops.embedding_bag.maxima import without_nan


def needs_scatters() -> bool:
    """Tiles count on cheap control flow, and on exact arithmetic with positions."""
    return target_suffers(Fault.READING_BACK_WAITS) or target_suffers(Fault.INTEGERS_THROUGH_FLOAT32)


def _int32(value: int | ir.Value) -> ir.Value:
    return const(value, INT32) if isinstance(value, int) else op.Cast(scalar(value), to=INT32)


def _filled(value: ir.Value, *sizes: Size) -> ir.Value:
    return op.Expand(value, ints(*sizes))


class Scattered:
    def __init__(self, request: Request) -> None:
        self.request, self.dtype = request, request.table.compute_type
        total = request.total
        self.count = plus(size(request.offsets, 0), -request.include_last_offset)
        self.ids, self.positions = cast(request.ids, INT32), op.Range(_int32(0), _int32(total), _int32(1))
        # An index's bag is the number of offsets up to its position, less one.
        # In any other type than int64, a GPU's CumSum takes quadratic time.
        offsets = op.Clip(cast(request.offsets, INT64), const(0), scalar(total))
        ones = _filled(const(1), size(request.offsets, 0))
        marks = op.ScatterElements(_filled(const(0), plus(total, 1)), offsets, ones, reduction="add")
        self.offset2bag = op.Cast(op.Sub(cut(op.CumSum(marks, const(0)), 0, 0, -1), const(1)), to=INT32)
        self.owners = self.offset2bag
        if request.padding_idx != NO_PADDING:
            self.owners = op.Where(op.Equal(self.ids, _int32(request.padding_idx)), _int32(self.count), self.owners)

    def _onto(self, places: Size, start: ir.Value, index: ir.Value, rows: ir.Value, reduction: str) -> ir.Value:
        """[places, dim]: row i is combined into place `index[i]`."""
        index = op.Expand(op.Unsqueeze(index, [1]), ints(1, self.request.dim))
        return op.ScatterElements(_filled(start, places, self.request.dim), index, rows, reduction=reduction)

    def _per_bag(self, start: ir.Value, items: ir.Value, reduction: str) -> ir.Value:
        return op.ScatterElements(_filled(start, plus(self.count, 1)), self.owners, items, reduction=reduction)

    def _real_bags(self, x: ir.Value) -> ir.Value:
        return op.Gather(x, op.Range(_int32(0), _int32(self.count), _int32(1)))

    def counts(self) -> ir.Value:
        return self._real_bags(self._per_bag(_int32(0), _filled(_int32(1), self.request.total), "add"))

    def spoiled(self, results: ir.Value) -> ir.Value:
        """The results, with NaN for a bag that has an index outside the table, and for all if the offsets are bad."""
        request = self.request
        start = nan_unless(op.Equal(request.lengths_and_disorder()[1], const(0)), self.dtype)
        spoilers = self._real_bags(self._per_bag(start, request.table.spoilers(request.ids), "add"))
        return op.Sub(results, op.Unsqueeze(spoilers, [1]))

    def sums(self) -> ir.Value:
        request, zero, owners = self.request, const(0, self.dtype), self.owners
        rows, total = request.table.rows(self.ids), request.total
        if request.weights is not None:
            rows = op.Mul(rows, op.Unsqueeze(request.weights, [1]))
        if not isinstance(total, int) or total > RUN:
            # Runs first. A new one starts with each bag and at every RUN-th position, so this sum numbers them.
            runs = op.Add(self.offset2bag, op.Div(self.positions, _int32(RUN)))
            last = op.Add(ints(plus(self.count, 1)), op.Div(ints(total), const([RUN])))
            if request.padding_idx != NO_PADDING:
                runs = op.Where(op.Equal(owners, self.offset2bag), runs, _int32(last))
            rows = self._onto(plus(last, 1), zero, runs, rows, "add")
            owners = op.ScatterElements(_filled(_int32(self.count), plus(last, 1)), runs, owners)
        sums = self._real_bags(self._onto(plus(self.count, 1), zero, owners, rows, "add"))
        return divided(sums, self.counts(), self.dtype) if request.mode == MEAN else sums

    def maxima(self, of_empty: int) -> tuple[ir.Value, ir.Value]:
        """The maxima, and the table row that each came from. As in eager, a NaN wins only in a bag's first row."""
        places, past_the_end = plus(self.count, 1), _int32(self.request.total)
        # An empty bag's first row is one that is added at the end.
        ids = op.Concat(self.ids, const([0], INT32), axis=0)
        first = self._real_bags(self._per_bag(past_the_end, self.positions, "min"))
        first_rows = self.request.table.rows(op.Gather(ids, first))
        rows = without_nan(self.request.table.rows(self.ids), self.dtype)
        largest = self._onto(places, const(-math.inf, self.dtype), self.owners, rows, "max")
        values = op.Where(op.IsNaN(first_rows), first_rows, self._real_bags(largest))
        first = op.Unsqueeze(first, [1])
        is_empty = op.Equal(first, past_the_end)

        winners = op.Equal(rows, op.Gather(largest, self.owners))
        at = op.Where(winners, op.Unsqueeze(self.positions, [1]), past_the_end)
        at = op.Where(
            op.IsNaN(first_rows), first, self._real_bags(self._onto(places, past_the_end, self.owners, at, "min"))
        )
        sources = op.Where(is_empty, _int32(of_empty), op.Gather(ids, at))
        return op.Where(is_empty, const(0, self.dtype), values), sources
