"""Gaussian elimination with partial pivoting, which chooses the pivots that LAPACK's getrf chooses."""

from dataclasses import dataclass

from faithful_ops.ops.building.graph import INT32, INT64, Size, op
from faithful_ops.ops.linalg.batch import minus, plus, smaller, times
from faithful_ops.ops.linalg.matrices import Matrices
from faithful_ops.ops.linalg.pieces import as_entry, diagonal_of, filled, joined, numbers_along, rows_in_order
from faithful_ops.ops.linalg.steps import PANEL, State, in_panels, in_steps, is_one_panel
from faithful_ops.ops.linalg.triangular import substitute, substitute_rows


@dataclass(frozen=True)
class Elimination:
    """Row i of L @ U is row `order[i]` of the matrix."""

    lu: Matrices
    """U, with L's entries below the diagonal."""
    order: Matrices
    jumps: Matrices
    """For each step, how many rows below the diagonal its pivot was."""
    diagonal: Matrices

    @property
    def pivots(self) -> Matrices:
        """As LAPACK gives them: the row that each step swapped with, counted from 1."""
        return (self.jumps + (numbers_along(self.jumps.batch, self.jumps.size(1)) + 1)).to(INT32)


def _eliminate_panel(a: Matrices, rows: Size, count: Size, pivot: bool, is_last: bool = False) -> State:
    """(lu, order, jumps) after `count` steps. If `is_last`, the last of them has one row left, and nothing to do.

    Moving rows is slow, so they stay where they are until the end, and only their numbers are swapped.
    The work is on the transpose, which puts the long axis innermost.
    """
    numbers = numbers_along(a.batch, rows)

    def step(
        _: Size,
        columns: Matrices,
        waiting: Matrices,
        is_used: Matrices,
        done: Matrices,
        used: Matrices,
        jumps: Matrices,
    ) -> State:
        column, columns = columns[:1], columns[1:]
        jump = column.magnitude().take(waiting).argmax(1) if pivot else filled(numbers, 0, 1, 1)
        row, others = waiting.take(jump), waiting[:, 1:]
        is_used = is_used | numbers.equals(row)
        divisor = column.take(row)
        factors = (column / divisor.unless(divisor.is_zero(), 1)).unless(is_used, 0)
        return (
            columns - columns.take(row.spread(columns.size(0))) * factors,
            others.unless(others.equals(row), waiting[:, :1]),
            is_used,
            joined(0, done, factors.unless(is_used, column)),
            joined(1, used, row),
            joined(1, jumps, jump),
        )

    columns, order = a.T, numbers.spread()
    start = columns, order, numbers < 0, columns.blank(), order.blank(1), order.blank(1)
    columns, waiting, _, done, used, jumps = in_steps("eliminate", minus(count, int(is_last)), step, *start)
    order = joined(1, used, waiting)
    jumps = joined(1, jumps, filled(order, 0, 1, 1)) if is_last else jumps
    return rows_in_order(joined(0, done, columns).T, order), order, jumps


def _eliminate_panels(a: Matrices, rows: Size, count: Size, pivot: bool) -> State:
    def step(turn: Size, below: Matrices, waiting: Matrices, done: Matrices, used: Matrices, jumps: Matrices) -> State:
        start = times(turn, PANEL)
        end = smaller(plus(start, PANEL), count)
        width = minus(end, start)
        panel, order, more_jumps = _eliminate_panel(below[:, start:end], minus(rows, start), width, pivot)
        below, waiting = rows_in_order(below, order), waiting.take(order)
        corner, factors = panel[:width], panel[width:]
        right = substitute_rows(corner, below[:width, end:], width, upper=False, unit=True)
        return (
            joined(1, below[width:, :start], factors, below[width:, end:] - factors @ right),
            waiting[:, width:],
            joined(0, done, joined(1, below[:width, :start], corner, right)),
            joined(1, used, waiting[:, :width]),
            joined(1, jumps, more_jumps),
        )

    order = numbers_along(a.batch, rows).spread()
    below, waiting, done, used, jumps = in_panels("lu", count, step, a, order, a.blank(), *[order.blank(1)] * 2)
    return joined(0, done, below), joined(1, used, waiting), jumps


def eliminate(a: Matrices, rows: Size, columns: Size, pivot: bool = True) -> Elimination:
    count = smaller(rows, columns)
    if is_one_panel(count):
        lu, order, jumps = _eliminate_panel(a, rows, count, pivot, is_last=rows == count != 0)
    else:
        lu, order, jumps = _eliminate_panels(a, rows, count, pivot)
    return Elimination(lu, order, jumps, diagonal_of(lu, rows, columns))


def order_after(pivots: Matrices, rows: Size, count: Size) -> Matrices:
    """The order of the rows after the swaps that LAPACK's pivots list."""
    numbers, targets = numbers_along(pivots.batch, rows), pivots.to(INT64) - 1

    def swap(turn: Size, order: Matrices) -> State:
        here = slice(turn, plus(turn, 1))
        moved = order.unless(numbers.equals(targets[:, here]), order[:, here])
        return [moved.unless(numbers.equals(as_entry(pivots.batch, turn)), order.take(targets[:, here]))]

    return in_steps("swap", count, swap, numbers.spread())[0]


def solve_eliminated(lu: Matrices, order: Matrices, b: Matrices, size: Size, transposed: bool = False) -> Matrices:
    """x with a @ x = b, or with a.T @ x = b, given a's factors."""
    if not transposed:
        return substitute(lu, substitute(lu, rows_in_order(b, order), size, upper=False, unit=True), size, upper=True)
    lu, places = lu.T, numbers_along(order.batch, size).spread()
    back = order.holding(op.ScatterElements(order.re, order.re, places.re, axis=order.batch.column_axis))
    return rows_in_order(substitute(lu, substitute(lu, b, size, upper=False), size, upper=True, unit=True), back)
