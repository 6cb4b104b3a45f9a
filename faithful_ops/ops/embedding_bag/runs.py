"""Gathering a ragged input's rows in an order that makes them quick to reduce.

The table is read by one Gather in the main graph, because a quantiser shrinks no table that a branch or a Loop reads.
Many rows do not stay in cache, so they should be passed over only once more. For that, each bag is cut into runs of 8
rows and a rest of fewer, and all the runs are gathered first. One reduction then turns each run into one row.
"""

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from faithful_ops.ops.building.control_flow import choose, iterate
from faithful_ops.ops.building.graph import BOOL, INT64, Size, arange, cast, const, cut, ints, op, reshape, scalar, size
from faithful_ops.ops.embedding_bag.bags import Bags, Request, zero_rows
from faithful_ops.ops.embedding_bag.table import for_branches

SHORT_RUN = 8
IN_CACHE = 8192
"""So many rows stay in cache, and gain nothing from runs."""


@dataclass(frozen=True)
class Pool:
    """Rows to reduce. The items of bag b are `rows[order[starts[b] : starts[b] + lengths[b]]]`.

    Position -1 is a row of zeros.
    """

    rows: ir.Value
    bags: Bags
    order: ir.Value | None = None

    @property
    def name(self) -> str:
        """For the Loop over it. Both kinds of pool can be in one file, and their nodes should not share names."""
        return "bag_pass" if self.order is None else "bag_run_pass"

    def at(self, positions: ir.Value) -> ir.Value:
        if self.order is not None:
            positions = reshape(op.GatherElements(self.order, op.Reshape(positions, [-1])), op.Shape(positions))
        return op.Gather(self.rows, positions)


def _before(counts: ir.Value) -> ir.Value:
    """The sum of the counts before each."""
    return op.CumSum(counts, const(0), exclusive=1)


def _totals_so_far(counts: ir.Value, amounts: ir.Value) -> ir.Value:
    """For each of the `counts[b]` items of each bag b, the sum of `amounts[:b]`."""
    total = op.ReduceSum(counts)
    zeros = op.ConstantOfShape(op.Add(total, const([1])), value=ir.tensor([0], INT64))
    steps = op.ScatterElements(zeros, op.CumSum(counts, const(0)), amounts, reduction="add")
    return op.CumSum(cut(steps, 0, 0, total), const(0))


class _Cutting:
    """The runs of all bags, and the rows of their rests, each numbered from 0."""

    def __init__(self, bags: Bags) -> None:
        self.runs = op.Div(bags.lengths, const(SHORT_RUN))
        self.rests = op.Sub(bags.lengths, op.Mul(self.runs, const(SHORT_RUN)))
        self.rest_rows_before_run = _totals_so_far(self.runs, self.rests)
        # A bag's rest comes after its own runs too.
        later_runs = op.Concat(cut(self.runs, 0, 1), const([0]), axis=0)
        self.runs_before_rest_row = op.Add(_totals_so_far(self.rests, later_runs), cut(self.runs, 0, 0, 1))
        self.run_numbers = arange(size(self.rest_rows_before_run, 0))
        self.rest_numbers = arange(size(self.runs_before_rest_row, 0))

    def positions(self) -> ir.Value:
        """Which index to gather at each place. The first is repeated at the end, to fill the last run."""
        starts = op.Add(op.Mul(self.run_numbers, const(SHORT_RUN)), self.rest_rows_before_run)
        in_runs = op.Reshape(op.Add(op.Unsqueeze(starts, [1]), arange(SHORT_RUN)), [-1])
        in_rests = op.Add(self.rest_numbers, op.Mul(self.runs_before_rest_row, const(SHORT_RUN)))
        filler = op.Expand(const(0), op.Mod(op.Neg(op.Shape(in_rests)), const([SHORT_RUN])))
        return op.Concat(in_runs, in_rests, filler, axis=0)

    def order(self, first_rest_row: ir.Value) -> ir.Value:
        """The rows of a pool that has the runs from 0 on and the rests from `first_rest_row` on, sorted by bag."""
        places = (
            op.Add(self.run_numbers, self.rest_rows_before_run),
            op.Add(self.rest_numbers, self.runs_before_rest_row),
        )
        place = op.Concat(*places, axis=0)
        rows = op.Concat(self.run_numbers, op.Add(self.rest_numbers, first_rest_row), axis=0)
        return op.Concat(op.ScatterElements(place, place, rows), const([-1]), axis=0)


class Gathered:
    """The rows of a request, and their weights. They are in runs if the bags are long enough to gain by it."""

    def __init__(self, request: Request, ids: ir.Value, weights: ir.Value | None, bags: Callable[[], Bags]) -> None:
        """`bags` is called inside branches, so that a small input pays only for what its own branch needs."""
        self.request, self.bags = request, bags
        count, total = size(request.offsets, 0), request.total if ids is request.ids else size(ids, 0)
        self.total = ints(total)
        self._in_runs: ir.Value | bool
        if isinstance(count, int) and isinstance(total, int):
            self._in_runs = total >= SHORT_RUN // 2 * count + IN_CACHE
        else:
            self._in_runs = op.Div(self.total, op.Add(op.Mul(ints(count), const([SHORT_RUN // 2])), const([IN_CACHE])))
        lists = [(cast(ids, INT64), INT64), *([] if weights is None else [(weights, request.table.compute_type)])]

        def rearranged(_: object, *items: ir.Value) -> list[ir.Value]:
            positions = _Cutting(bags()).positions()
            return [const(False, BOOL), *(op.GatherElements(x, positions) for x in items)]

        values = [x for x, _ in lists]
        if self._in_runs is True:
            values = rearranged(None, *values)[1:]
        elif self._in_runs is not False:
            # One pass or none. A Loop that is skipped costs less than an If.
            values = iterate("bag_order", scalar(self._in_runs), rearranged, *lists)
        self.weights = values[1] if weights is not None else None
        self.rows = for_branches(request.table.checked_rows(values[0]), size(values[0], 0), request.dim)

    def weighted(self, start: Size | None = None) -> ir.Value:
        """The rows from `start` on, times their weights."""
        rows = self.rows() if start is None else cut(self.rows(), 0, start)
        if self.weights is None:
            return rows
        return op.Mul(rows, op.Unsqueeze(self.weights if start is None else cut(self.weights, 0, start), [1]))

    def zero_row(self) -> ir.Value:
        return zero_rows(1, self.request.dim, self.request.table.compute_type)

    def pool(self, bags: Bags) -> Pool:
        """For rows that are not in runs."""
        return Pool(op.Concat(self.weighted(), self.zero_row(), axis=0), bags)

    def reduced(
        self, name: str, of_runs: Callable[[ir.Value], ir.Value], of_pool: Callable[[Pool], ir.Value], bags: Bags
    ) -> ir.Value:
        """[bags, dim]. `of_runs` reduces axis 1 of [runs, 8, dim], and `of_pool` does the remainder of the work."""

        def by_runs() -> ir.Value:
            cutting, dim = _Cutting(bags), self.request.dim
            count = op.Div(size(gathered := self.rows(), 0), const([SHORT_RUN]))
            runs = size(cutting.run_numbers, 0)
            # Reducing the rests' rows too, to no purpose, is cheaper than copying the runs out from before them.
            parts = of_runs(reshape(gathered, count, SHORT_RUN, dim))
            rows = op.Concat(parts, self.weighted(op.Mul(runs, const([SHORT_RUN]))), self.zero_row(), axis=0)
            lengths = op.Add(cutting.runs, cutting.rests)
            return of_pool(Pool(rows, Bags(_before(lengths), lengths), cutting.order(count)))

        def directly() -> ir.Value:
            return of_pool(self.pool(bags))

        if isinstance(self._in_runs, bool):
            return by_runs() if self._in_runs else directly()
        return choose(name, op.Cast(self._in_runs, to=BOOL), by_runs, directly, self.request.table.compute_type)
